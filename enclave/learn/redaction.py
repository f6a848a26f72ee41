"""Recognises secrets, by their look and by their value, in text that may be recorded. No I/O."""

import base64
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

import msgspec

from enclave.events.report import WITHHELD, one_line
from enclave.guest.fingerprints import PIECE, SHORTEST, letters

_SECRET_NAME = re.compile(
    r"(^|[_-])(\w*(key|token|secret|password|passwd|passphrase|credential)s?"
    r"|pass|pwd|pw|pat|pin|auth|authorization|bearer|cookie|dsn|salt|signature|webhook)($|[_-])",
    re.IGNORECASE,
)
_URL = re.compile(r"([A-Za-z][\w+.-]*://)(?:([^/]*)@)?([^/?#\s]*)(\S*)")
_KEY_PREFIX = re.compile(r"\b(sk|pk|rk|gh[opsur]|github_pat|glpat|xox[a-z]|hf|gsk|xai)[-_]\w")
# Members of a cloud's credential file that only say whose it is, and where it is spent.
_PUBLIC_MEMBER = re.compile(r"type|client_email|universe_domain|Expiration|.*(_ur[il]|project_id)")
_LONGEST_WORD = 24


def is_secret_name(name: str) -> bool:
    """Whether a variable or an option of this name usually holds a secret."""
    return bool(_SECRET_NAME.search(name))


def looks_secret(text: str) -> bool:
    """Whether it holds what may be a key, or a URL with a password or a query."""
    in_urls = any(url[2] or "?" in url[4] for url in _URL.finditer(text))
    return in_urls or bool(_KEY_PREFIX.search(text)) or looks_random(text)


def looks_random(text: str) -> bool:
    """Whether it has a UUID, or a run of letters and digits that is unlike any word."""
    if re.search(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}", text):
        return True
    return any(
        len(run) > _LONGEST_WORD or len(re.findall(r"[0-9]+|[a-z]+|[A-Z][a-z]*", run)) > 5
        for run in re.findall(r"[A-Za-z0-9]{12,}", text)
    )


def json_members(value: bytes) -> dict[str, str]:
    """The members that hold text, if `value` is a flat JSON object, as credential files are."""
    try:
        members = msgspec.json.decode(value, type=dict[str, str | int | None])
    except (msgspec.MsgspecError, UnicodeError):
        return {}
    return {key: text for key, text in members.items() if isinstance(text, str) and text}


class Redactor:
    """Finds any eight consecutive letters and digits of a secret, or the whole of a shorter one.

    It also finds them in hex and base64. `secrets` gives each one's name by its value.
    """

    def __init__(self, secrets: Mapping[bytes, str]) -> None:
        self.whole: dict[bytes, str] = dict(secrets)  # and the parts that are secret by themselves
        self._pieces: dict[str, str] = {}
        values: dict[bytes, str] = {}
        for value, name in secrets.items():
            members = json_members(value).items()
            parts = [text.encode() for key, text in members if not _PUBLIC_MEMBER.fullmatch(key)]
            values |= dict.fromkeys(parts or [value], name)
        self.whole |= values
        for value, name in values.items():
            for part in _secret_parts(value.strip().decode("latin-1")):
                raw = part.encode("latin-1", "replace")
                encoded = (base64.b64encode(raw[skip:]).decode()[:-4] for skip in range(3))
                forms = (raw.hex(), *encoded) if len(raw) >= PIECE else ()
                self._add(part, PIECE, SHORTEST, name)
                for form in forms:
                    self._add(form, 2 * PIECE, PIECE, name)
            if (url := _URL.fullmatch(value.strip().decode("latin-1"))) and url[2]:
                self.whole[url[2].rpartition(":")[2].encode("latin-1")] = name
        self._lengths = set(map(len, self._pieces))

    def _add(self, text: str, longest: int, shortest: int, name: str) -> None:
        kept = _letters(text)
        if (length := min(longest, len(kept))) >= shortest:
            starts = range(len(kept) - length + 1)
            self._pieces |= {kept[start : start + length]: name for start in starts}

    def find(self, text: str) -> str | None:
        """The name of a secret of which `text` holds a part."""
        for kept in {_letters(text), _letters(unquote(text))}:
            for length in self._lengths:
                for start in range(len(kept) - length + 1):
                    if name := self._pieces.get(kept[start : start + length]):
                        return name
        raw = text.encode(errors="surrogateescape")
        held = (
            name for value, name in self.whole.items() if len(value) >= SHORTEST and value in raw
        )
        return next(held, None)

    def shown(self, name: str) -> str:
        """A name that the agent chose, as one line of text with no secret in it."""
        if secret := self.find(name):
            return f"[a name that holds {secret}]"
        return WITHHELD if looks_random(name) and "/" in name else one_line(name)


def _letters(text: str) -> str:
    return "".join(letter for _, letter in letters(text))


def _secret_parts(value: str) -> Iterator[str]:
    """All of it, except a URL's host, user and database, which a manifest may need to name."""
    url = _URL.fullmatch(value)
    if not url:
        yield value
        return
    _, user, host, rest = url.groups()
    if user:
        yield from {(password := user.rpartition(":")[2]), unquote(password)}
        yield rest.partition("?")[2]
    elif rest.strip("/"):
        yield rest
    else:
        yield host
