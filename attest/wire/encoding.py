"""Base64 and canonical JSON as KBS uses them. Decoders are strict and raise ValueError."""

import binascii
import json

_TO_URL = bytes.maketrans(b"+/", b"-_")
_FROM_URL = bytes.maketrans(b"-_", b"+/")
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def b64(data: bytes) -> str:
    """Standard base64, with padding."""
    return binascii.b2a_base64(data, newline=False).decode()


def unb64(text: str) -> bytes:
    """The bytes of standard base64."""
    return binascii.a2b_base64(text, strict_mode=True)


def b64url(data: bytes) -> str:
    """URL-safe base64 with no padding, as in JOSE."""
    return binascii.b2a_base64(data).translate(_TO_URL, b"=\n").decode()


def unb64url(text: str) -> bytes:
    """The bytes of `b64url`'s text. No other spelling of them is accepted."""
    padded = (text + "=" * (-len(text) % 4)).encode("ascii")
    data = binascii.a2b_base64(padded.translate(_FROM_URL), strict_mode=True)
    if b64url(data) != text:
        raise ValueError("not canonical unpadded base64url")
    return data


def canonical_json(value: object) -> bytes:
    """RFC 8785 for what we hash and sign: ASCII member names, and no floats."""
    return _CANONICAL.encode(value).encode()
