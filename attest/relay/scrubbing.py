"""Takes the key out of a response. No I/O."""

import base64
import re
import string
from functools import lru_cache

from attest.errors import Refused
from attest.relay.screening import HOP_BY_HOP, Headers

_DROPPED = HOP_BY_HOP | {
    "set-cookie",  # a session would be a second credential, and one that the agent can read
    *("alt-svc", "upgrade", "accept-ranges"),  # offers that the relay does not honour
}
_USUAL = (string.ascii_letters + string.digits + "-_.~+/=%\\&#;").encode()
_PRINTABLE = bytes(range(0x21, 0x7F))
_SHORTEST_ENCODED = 8  # a shorter stretch of base64 would match by chance
_LONGEST_ESCAPE = 8  # bytes for one mark
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
_CHARSET = re.compile(r'charset\*?\s*=\s*"?([^\s";,]*)')
_LIKE_ASCII = re.compile(
    r"utf-?8|(us-)?ascii|binary|latin-?1|iso-?8859-\d+|(windows-|cp)125\d|koi8-[ru]"
    "|gb(k|2312|18030)|big5|shift_jis|euc-(jp|kr)"
)


class Scrubber:
    """Masks the key with as many asterisks, so that lengths hold. One serves one response."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._landmark = max(re.split(b"[^a-z0-9]", key.lower().encode()), key=len)
        self._encoded = _in_base64(key)
        self._longest = _LONGEST_ESCAPE * len(key)
        self._alphabet = _PRINTABLE if key.encode().translate(None, _USUAL) else _USUAL
        self._held = b""

    def headers(self, status: int, headers: Headers) -> Headers:
        """Those that go on, or a refusal if the body could hide the key."""
        kept = []
        for name, value in headers:
            lower = name.lower()
            if status in (101, 206) or _disguises(lower, value.lower()):
                raise Refused(
                    "unscrubbable-response",
                    "The response is compressed, partial, or in a form that cannot be checked.",
                    "The upstream must honour Accept-Encoding: identity.",
                )
            if lower not in _DROPPED and self._key.lower() not in lower:
                kept.append((name, self._mask(value.encode(errors="replace")).decode()))
        return kept

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        """Return all but an unfinished word, so that a line or an event is never held back.

        Holding back only what begins the key would be less, and would give the key away: an agent
        that can have its guess echoed would learn from the delay whether the guess was right.
        """
        data = self._mask(self._held + data)
        tail = b"" if last else data[max(0, len(data) - self._longest + 1) :]
        self._held = tail[len(tail.rstrip(self._alphabet)) :]
        return data[: len(data) - len(self._held)]

    def _mask(self, data: bytes) -> bytes:
        if self._landmark in data.lower():  # no escape touches it, and few chunks have it
            data = _quoted(self._key).sub(lambda found: b"*" * len(found[0]), data)
        for form in self._encoded:
            data = data.replace(form, b"*" * len(form))
        return data


@lru_cache(maxsize=64)
def _quoted(key: str) -> re.Pattern[bytes]:
    """The key in either case, with each mark as it is or escaped for JSON, a URL or HTML."""
    pattern = "".join(each if each.isalnum() else _spellings(each) for each in key)
    return re.compile(pattern.encode(), re.IGNORECASE)


def _spellings(mark: str) -> str:
    """Also escaped twice, as an error is when it passes through two servers."""
    code = f"{ord(mark):02x}"
    entities = "|".join([f"#0?{ord(mark)}", f"#x{code}", *_ENTITIES.get(mark, "").split()])
    escapes = rf"\\{{1,2}}(?:u00|x){code}|%(?:25)?{code}|&(?:{entities});"
    return rf"(?:{escapes}|\\{{0,3}}{re.escape(mark)})"


@lru_cache(maxsize=64)
def _in_base64(key: str) -> list[bytes]:
    forms = set()
    for offset in range(3):
        # Less the characters at either end that also depend on the key's neighbours.
        whole = slice(-(-offset * 4 // 3), (offset + len(key)) * 4 // 3)
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            if len(form := encode(bytes(offset) + key.encode())[whole]) >= _SHORTEST_ENCODED:
                forms.add(form)
    return sorted(forms, key=len, reverse=True)


def _disguises(name: str, value: str) -> bool:
    if name == "content-type":
        return not all(map(_LIKE_ASCII.fullmatch, _CHARSET.findall(value)))
    plain = {"content-encoding": ("", "identity"), "transfer-encoding": ("chunked",)}
    return name in plain and value not in plain[name]
