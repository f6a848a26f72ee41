"""Takes the key out of a response. No I/O."""

import base64
import re
import string
from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus

from attest.errors import Refused
from attest.relay.screening import HOP_BY_HOP, Headers

_DROPPED = HOP_BY_HOP | {
    "set-cookie",  # a session would be a second credential, and one that the agent can read
    *("alt-svc", "upgrade", "accept-ranges"),  # offers that the relay does not honour
}
_EVENT_STREAM = "application/vnd.amazon.eventstream"
_USUAL = (string.ascii_letters + string.digits + "-_.~+/=%\\&#;").encode()
_PRINTABLE = bytes(range(0x21, 0x7F))
_SHORTEST_ENCODED = 8  # a shorter stretch of base64 would match by chance
_LONGEST_ESCAPE = 8  # bytes for one mark
_DISTINCT = 12  # characters, from which a key does not turn up inside other words by chance
# No letter or digit comes before, unless it ends an escape such as %20 or \n.
_WORD_START = r"(?:(?<![a-z0-9])|(?<=%..)|(?<=%25..)|(?<=\\.)|(?<=\\x..)|(?<=\\u....))"
_CONTEXT = 8  # bytes before a word: the longest escape or prefix
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
_CHARSET = re.compile(r'charset\*?\s*=\s*"?([^\s";,]*)')
_LIKE_ASCII = re.compile(
    r"utf-?8|(us-)?ascii|binary|latin-?1|iso-?8859-\d+|(windows-|cp)125\d|koi8-[ru]"
    "|gb(k|2312|18030)|big5|shift_jis|euc-(jp|kr)"
)


def unless_ordinary(secret: str) -> dict[str, str]:
    """For a secret that this upstream is never sent, and that need not cost a reply if short."""
    return {secret: ""} if len(secret) >= _DISTINCT else {}


class Scrubber:
    """Masks secret values in one response. `values` and `stored` are as in `Authorised`.

    Masking starts afresh at each of AWS's events. So only a response `from_aws` is read as those:
    an agent that could choose its type could have an event end in the middle of the key.
    """

    def __init__(
        self, values: Mapping[str, str], *, stored: bool = False, from_aws: bool = False
    ) -> None:
        self._stored, self._from_aws = stored, from_aws
        self._events: _EventStream | None = None
        # The longest first, or masking one value could hide another that contains it.
        longest_first = sorted(values, key=len, reverse=True)
        self._maskers = [_Masker(value, values[value]) for value in longest_first]

    def headers(self, status: int, headers: Headers) -> Headers:
        """The headers to pass on, or a refusal if the body could hide a secret."""
        is_object = self._stored and status in (200, 206)
        for name, value in headers:
            if self._from_aws and (name.lower(), value.lower()) == ("content-type", _EVENT_STREAM):
                self._events = _EventStream()
            if not is_object and (status in (101, 206) or _disguises(name.lower(), value.lower())):
                raise Refused(
                    "unscrubbable-response",
                    "The response is compressed, partial, or in a form that cannot be checked.",
                    "The upstream must honour Accept-Encoding: identity.",
                )
        headers = [(name, value) for name, value in headers if name.lower() not in _DROPPED]
        for masker in self._maskers:
            headers = masker.headers(status, headers)
        return headers

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        """Return all but an unfinished word, so that a line or an event is never held back.

        Holding back only what begins the key would be less, and would give the key away: an agent
        that can have its guess echoed would learn from the delay whether the guess was right.
        """
        ended = self._events.ended_in(data) if self._events and not last else 0
        whole = self._feed(data[:ended], True) if ended else b""
        return whole + self._feed(data[ended:], last)

    def text(self, message: str) -> str:
        """A whole WebSocket message."""
        return self._feed(message.encode(), True).decode()

    def _feed(self, data: bytes, last: bool) -> bytes:
        for masker in self._maskers:
            data = masker.feed(data, last)
        return data


class _EventStream:
    """Finds the ends of AWS's binary events, whose checksums can look like unfinished words."""

    def __init__(self) -> None:
        self._length = b""  # as much as has come of the four bytes that begin an event
        self._left = 0

    def ended_in(self, data: bytes) -> int:
        """Where the last event to end in this next piece of the stream does so, or else 0."""
        at = ended = 0
        while at < len(data):
            if not self._left:
                wanted = 4 - len(self._length)
                self._length += data[at : at + wanted]
                at += wanted
                if len(self._length) < 4:
                    break
                self._left, self._length = max(int.from_bytes(self._length), 16) - 4, b""
            step = min(self._left, len(data) - at)
            at, self._left = at + step, self._left - step
            ended = ended if self._left else at
        return ended


class _Masker:
    """Replaces one key with as many asterisks, so that lengths hold.

    A short key counts only as a whole word. `prefix` is what stood before it in the request.
    """

    def __init__(self, key: str, prefix: str) -> None:
        self._key, self._prefix = key, prefix.lower().encode()
        self._is_ordinary = len(key) < _DISTINCT and (key.isalpha() or key.isdigit())
        self._is_result = True
        self._longest_run, self._encoded = _longest_run(key), _in_base64(key)
        self._longest = _LONGEST_ESCAPE * len(key)
        self._alphabet = _PRINTABLE if key.encode().translate(None, _USUAL) else _USUAL
        self._alphabet += b" " if " " in key else b""
        self._held = self._passed = b""

    def headers(self, status: int, headers: Headers) -> Headers:
        self._is_result = status < HTTPStatus.BAD_REQUEST
        if not self._is_result and len(self._key) >= _DISTINCT:
            # S3 quotes the request that it expected to be signed, in hex with spaces.
            self._encoded = [*self._encoded, self._key.encode().hex(" ").encode()]
            self._alphabet += b" "
        text = "\n".join(f"{name}\n{value}" for name, value in headers).encode(errors="replace")
        if self._longest_run not in text.lower() and not any(map(text.__contains__, self._encoded)):
            return headers
        return [
            (name, self._mask(value.encode(errors="replace")).decode())
            for name, value in headers
            if not _quoted(self._key).search(name.encode(errors="replace"))
        ]

    def feed(self, data: bytes, last: bool) -> bytes:
        data = self._mask(self._held + data, self._passed, ended=last, strict=self._is_result)
        tail = b"" if last else data[max(0, len(data) - self._longest + 1) :]
        self._held = tail[len(tail.rstrip(self._alphabet)) :]
        data = data[: len(data) - len(self._held)]
        self._passed = (self._passed + data[-_CONTEXT:])[-_CONTEXT:]
        return data

    def _mask(
        self, data: bytes, before: bytes = b"", *, ended: bool = True, strict: bool = False
    ) -> bytes:
        """With `strict`, refuse where masking could falsify ordinary text."""
        if self._longest_run in data.lower():  # no escape touches it, and few chunks have it
            text = bytearray(before + data)
            for found in _quoted(self._key, ended).finditer(before + data, len(before)):
                start, end = found.span()
                lead = text[max(0, start - _CONTEXT) : start].lower()
                is_echo = self._prefix and lead.endswith(self._prefix)
                if strict and self._is_ordinary and not is_echo:
                    raise Refused(
                        "unscrubbable-response",
                        "The response holds the key, a word so short that it may be ordinary text.",
                        f"Use a key of {_DISTINCT} characters or more, even for a stand-in.",
                    )
                text[start:end] = b"*" * (end - start)
            data = bytes(text[len(before) :])
        for form in self._encoded:
            data = data.replace(form, b"*" * len(form))
        return data


@lru_cache(maxsize=64)
def _longest_run(key: str) -> bytes:
    return max(re.split(b"[^a-z0-9]", key.lower().encode()), key=len)


@lru_cache(maxsize=64)
def _quoted(key: str, ended: bool = True) -> re.Pattern[bytes]:
    """The key in either case, with each mark as it is or escaped for JSON, a URL or HTML."""
    pattern = "".join(each if each.isalnum() else _spellings(each) for each in key)
    if len(key) < _DISTINCT:  # unless the text has ended, its last word may yet go on
        pattern = _WORD_START + pattern + ("(?![a-z0-9])" if ended else "(?=[^a-z0-9])")
    return re.compile(pattern.encode(), re.IGNORECASE)


def _spellings(mark: str) -> str:
    """Also escaped twice, as an error is when it passes through two servers."""
    code = f"{ord(mark):02x}"
    entities = "|".join([f"#0?{ord(mark)}", f"#x{code}", *_ENTITIES.get(mark, "").split()])
    escapes = rf"\\{{1,2}}(?:u00|x){code}|%(?:25)?{code}|&(?:{entities});"
    escapes += r"|\+" if mark == " " else ""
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
