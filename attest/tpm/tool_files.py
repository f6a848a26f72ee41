"""Quotes, signatures and keys in the forms that tpm2-tools writes besides the TPM's own. No I/O."""

import re

from attest.base.inputs import decode_binary, decode_text
from attest.tpm.structures import Reader

_CONTEXT_MAGIC = bytes.fromhex("badcc0de")
_PERSISTENT_HANDLE = b"\x81"
_KEY_RESOURCE = 1
_MAX_CONTEXT_BYTES = 16 * 1024


def read_printed(data: bytes, field: str, what: str) -> bytes:
    """A file's bytes or, if it is what `tpm2_quote` printed, those of one field."""
    text = decode_text(data)  # None for a binary file
    found = text and re.search(rf"^ *{field}: *([0-9a-fA-F]+)\s*$", text, re.MULTILINE)
    return decode_binary(found[1].encode() if found else data, what)


def read_key_file(data: bytes) -> bytes:
    """The TPM2B_PUBLIC in a saved context (`-c`) or handle (`-t`). Any other file is unchanged."""
    if not data.startswith((_CONTEXT_MAGIC, _PERSISTENT_HANDLE)):
        return data
    reader = Reader(data, "malformed-tpm-key", "the saved key", limit=_MAX_CONTEXT_BYTES)
    if data.startswith(_CONTEXT_MAGIC):
        reader.take(4 + 4 + 4 + 4 + 8 + 2 + 4)  # the file's header, and the library's
        reader.sized()  # the key as only its TPM can read it
        reader.take(2)
    reader.take(4)  # the handle
    reader.sized()  # the name
    if reader.number(4) != _KEY_RESOURCE:
        raise reader.malformed("it is not a key's")
    return reader.take(reader.remaining)
