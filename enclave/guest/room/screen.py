"""Looks for secrets in what crosses to or from a room, and makes its output plain text.

It catches slips and stock tricks. No filter can catch an encoding that its writer invents.
Only a whole secret is looked for. To react to a part would confirm a guess, letter by letter.
"""

import base64
import functools
import re
from collections.abc import Iterator, Mapping

SHORTEST_FORM = 8  # letters and digits; anything shorter would match by chance

_FILLER = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
_ESCAPE = re.compile(rb"(?:%|\\x|\\u00)([0-9a-fA-F]{2})|\\[nrt\\]|\x1b\[[0-9;]*[A-Za-z]")
_ROT13 = bytes.maketrans(b"abcdefghijklmnopqrstuvwxyz", b"nopqrstuvwxyzabcdefghijklm")
_UNUSUAL = re.compile("[^\n\t -~\xa0\u2000-\u200a\u202f\u3000]")  # the last are spaces
# Python calls these printable, and they show as nothing: fillers and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164"
    "\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def find_secret(data: bytes, secrets: Mapping[bytes, str]) -> str | None:
    """The name of a secret that `data` holds, plainly or in a common encoding."""
    if not secrets:
        return None
    views = {_squeezed(data), _squeezed(_ESCAPE.sub(_unescaped, data))}
    for value, name in secrets.items():
        if value and (value.strip() or value) in data:
            return name
        if any(form in view for form in _forms(value) for view in views):
            return name
    return None


def plain_text(data: bytes) -> str:
    """Whatever could steer a terminal, or hide words from a person, is spelt out as an escape."""
    return _UNUSUAL.sub(_visible, data.decode(errors="replace").replace("\r\n", "\n"))


def _visible(match: re.Match[str]) -> str:
    shows = match[0].isprintable() and not _BLANK.match(match[0])
    return match[0] if shows else match[0].encode("unicode_escape").decode()


def _unescaped(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 16)]) if match[1] else b""


def _squeezed(data: bytes) -> bytes:
    """This undoes line wrapping, separators, case, UTF-16, and the choice of base64's alphabet."""
    return data.translate(None, _FILLER).lower()


@functools.cache
def _forms(value: bytes) -> list[bytes]:
    value = value.strip()
    plain = _squeezed(value)
    forms = [plain, plain[::-1], plain.translate(_ROT13), *map(_squeezed, _encodings(value))]
    return [form for form in forms if len(form) >= SHORTEST_FORM]


def _encodings(value: bytes) -> Iterator[bytes]:
    """The digits that depend on `value` alone, at each offset that it can have in longer data."""
    for encode, bits, group in (
        (base64.b16encode, 4, 1),
        (base64.b32encode, 5, 5),
        (base64.b64encode, 6, 3),
    ):
        for offset in range(group):
            first, last = -(-8 * offset // bits), 8 * (offset + len(value)) // bits
            yield encode(bytes(offset) + value)[first:last]
