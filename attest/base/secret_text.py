"""Removes what editors and shells add to a secret. One rule serves every source of secrets."""

import codecs
import re

from attest.base.text import decode
from attest.errors import BadInput
from attest.wire.kbs import MAX_SECRET_BYTES

MAX_SAVED_BYTES = 2 * MAX_SECRET_BYTES + 8  # the longest line in UTF-16, with its mark and end

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_UNMARKED_UTF16 = re.compile(rb"(?:[\t\n\r -~]\0){4,}|(?:\0[\t\n\r -~]){4,}")
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def secret_from_saved(saved: bytes, what: str, *, raw: bool = False) -> bytes:
    """The value that the agent is to get. `what` names it in errors, as in "The secret 'key'".

    One line of text becomes UTF-8 with no byte-order mark and no line end. Any other UTF-16 is
    refused. Binary data and text of several lines stay as they are, as does everything if `raw`.
    """
    value = saved if raw or len(saved) > MAX_SAVED_BYTES else _without_additions(saved, what)
    if not value:
        raise BadInput(f"{what} is empty.", "Check the file or the command that gave it.")
    if len(value) > MAX_SECRET_BYTES:
        raise BadInput(
            f"{what} is larger than {MAX_SECRET_BYTES:,} bytes.",
            "Release a key, and pass the data encrypted under it.",
        )
    return value


def _without_additions(saved: bytes, what: str) -> bytes:
    text = _text(saved)
    if text is not None:
        line, _, rest = text.lstrip("\ufeff").replace("\r", "\n").partition("\n")
        if not rest.strip():
            return line.encode()
    if (text is not None and saved.startswith(_UTF16_MARKS)) or _UNMARKED_UTF16.fullmatch(saved):
        raise BadInput(
            f"{what} is text saved as UTF-16, which few programs can read.",
            "Save it as UTF-8. If the agent does expect UTF-16, use `secret set --raw`.",
        )
    return saved


def _text(saved: bytes) -> str | None:
    try:
        text = decode(saved)
    except UnicodeDecodeError:
        return None
    # One random key in 32,768 starts with a UTF-16 mark, and most of those decode.
    by_chance = (
        saved.startswith(_UTF16_MARKS)
        and not text.endswith("\r\n")
        and 2 * sum(map(str.isascii, text)) < len(text)
    )
    return None if by_chance or _CONTROL.search(text) else text
