"""Binary evidence as people save it: raw, hex, base64 or PEM, from any editor or shell."""

import binascii
import re

from attest.base.text import decode
from attest.errors import BadInput

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_HEX = re.compile(r"[0-9a-fA-F]+")
_HEX_DECORATION = re.compile(r"0[xX]|\\x|[:,]")
_PEM = re.compile(r"-----BEGIN ([A-Z0-9 ]{1,40})-----([^-]*)-----END \1-----")
_PEM_START = "-----BEGIN "
_FROM_URL = str.maketrans("-_", "+/", "=")
_SEQUENCE = 0x30
_LONG_LENGTHS = (0x81, 0x82, 0x83)  # no certificate is short enough for DER's short form


def decode_text(data: bytes) -> str | None:
    """The text in a file saved as UTF-8, or as UTF-16 with its mark; None if it is binary."""
    try:
        text = decode(data).rstrip("\0")
    except UnicodeDecodeError:
        return None
    return None if _CONTROL.search(text) or (data.endswith(b"\0") and not text) else text


def decode_binary(data: bytes, what: str) -> bytes:
    """The bytes that `data` holds or spells. `what` names it in errors, as in "the quote"."""
    text = decode_text(data)
    if text is None:
        return data
    if _PEM_START not in text:
        return _from_hex_or_base64(text, what)
    blocks = _pem_blocks(text, what)
    if len(blocks) != 1:
        raise BadInput(f"Found {len(blocks)} PEM blocks in {what}.", "Give a file with just one.")
    return blocks[0][1]


def decode_certificates(data: bytes, what: str) -> list[bytes]:
    """Split a file into one or more DER certificates, whose contents are not looked at."""
    text = decode_text(data)
    if text is not None and _PEM_START not in text:
        data = _from_hex_or_base64(text, what)
        text = decode_text(data)  # Kubernetes, for one, wraps PEM in base64
    if text is None and not data.startswith(bytes([_SEQUENCE])):
        text = data.decode("latin-1")  # remarks around PEM blocks come in any encoding
    if text is None:
        pieces = [data]
    else:
        pieces = [der for label, der in _pem_blocks(text, what) if label.endswith("CERTIFICATE")]
    certificates = [certificate for piece in pieces for certificate in _split_der(piece, what)]
    if not certificates:
        raise BadInput(f"Found no certificate in {what}.", "Give X.509 as PEM or DER.")
    return certificates


def _from_hex_or_base64(text: str, what: str) -> bytes:
    compact = "".join(text.split()).strip("\"'")
    if not compact:
        raise BadInput(f"There is nothing in {what}.", "Check that this is the right file.")
    digits = _HEX_DECORATION.sub("", compact)
    if _HEX.fullmatch(digits):
        if len(digits) % 2:
            raise BadInput(f"The hex in {what} has an odd number of digits.", "Copy it again.")
        return bytes.fromhex(digits)
    try:
        return _from_base64(compact)
    except ValueError:
        raise BadInput(
            f"Cannot read {what}: it is text, but neither hex nor base64.",
            "Give it raw, as hex or as base64, with nothing else in the file.",
        ) from None


def _from_base64(text: str) -> bytes:
    bare = "".join(text.split()).translate(_FROM_URL)
    return binascii.a2b_base64(bare + "=" * (-len(bare) % 4), strict_mode=True)


def _pem_blocks(text: str, what: str) -> list[tuple[str, bytes]]:
    found = _PEM.findall(text)
    try:
        if len(found) != text.count(_PEM_START):
            raise ValueError("a block does not end")
        # A chain copied out of a JSON document keeps its escaped line breaks.
        return [(label, _from_base64(re.sub(r"\\[rn]", "", body))) for label, body in found]
    except ValueError:
        raise BadInput(
            f"A PEM block in {what} is damaged or cut short.", "Copy it again."
        ) from None


def _split_der(data: bytes, what: str) -> list[bytes]:
    """Stop at the first thing that is no certificate: chips pad theirs to the size of a slot."""
    certificates = []
    start = 0
    while start + 1 < len(data) and data[start] == _SEQUENCE and data[start + 1] in _LONG_LENGTHS:
        content = start + 2 + (data[start + 1] & 0x7F)
        end = content + int.from_bytes(data[start + 2 : content])
        if end > len(data):
            raise BadInput(f"A certificate in {what} is cut short.", "Copy it again.")
        certificates.append(data[start:end])
        start = end
    return certificates
