"""Takes the key out of a response. No I/O."""

import base64
import json
import re
import string
from functools import lru_cache
from urllib.parse import quote

from attest.errors import Refused
from attest.relay.screening import HOP_BY_HOP, Headers

_DROPPED = HOP_BY_HOP | {
    "set-cookie",  # a session would be a second credential, and one that the agent can read
    *("alt-svc", "upgrade", "accept-ranges"),  # offers that the relay does not honour
}
_USUAL = (string.ascii_letters + string.digits + "-_.~+/=%\\").encode()
_PRINTABLE = bytes(range(0x21, 0x7F))
_SHORTEST_ENCODED = 8  # a shorter stretch of base64 would match by chance


class Scrubber:
    """Masks the key with as many asterisks, so that lengths hold. One serves one response."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._forms = _forms(key)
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
        tail = b"" if last else data[max(0, len(data) - len(self._forms[0]) + 1) :]
        self._held = tail[len(tail.rstrip(self._alphabet)) :]
        return data[: len(data) - len(self._held)]

    def _mask(self, data: bytes) -> bytes:
        for form in self._forms:
            data = data.replace(form, b"*" * len(form))
        return data


@lru_cache(maxsize=64)
def _forms(key: str) -> list[bytes]:
    """The key as servers commonly quote it: plain, in JSON, in a URL, and within base64."""
    in_json = json.dumps(key)[1:-1]
    texts = {key, in_json, in_json.replace("/", "\\/"), quote(key), quote(key, "")}
    forms = {text.encode() for text in texts}
    for offset in range(3):
        # Less the characters at either end that also depend on the key's neighbours.
        whole = slice(-(-offset * 4 // 3), (offset + len(key)) * 4 // 3)
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            if len(form := encode(bytes(offset) + key.encode())[whole]) >= _SHORTEST_ENCODED:
                forms.add(form)
    return sorted(forms, key=len, reverse=True)


def _disguises(name: str, value: str) -> bool:
    if name == "content-type":
        return bool(re.search(r'charset\s*=\s*"?(utf-?(7|16|32)|ucs|ibm|cp0|ebcdic)', value))
    plain = {"content-encoding": ("", "identity"), "transfer-encoding": ("chunked",)}
    return name in plain and value not in plain[name]
