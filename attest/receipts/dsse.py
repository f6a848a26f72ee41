"""DSSE 1.0 envelopes, signed with ECDSA on P-256 and SHA-256, in DER as in-toto's tools expect."""

import hashlib
from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire.encoding import b64, unb64

MAX_SIGNATURES = 16

_ECDSA = ec.ECDSA(hashes.SHA256())
_FROM_URL = str.maketrans("-_", "+/")


class _Signature(msgspec.Struct, frozen=True):
    sig: str
    keyid: str = ""  # a hint that nothing signs, and that we never act on


class Envelope(msgspec.Struct, frozen=True, rename="camel"):
    """A payload and its signatures, in base64."""

    payload_type: str
    payload: str
    signatures: Annotated[list[_Signature], msgspec.Meta(max_length=MAX_SIGNATURES)]

    @classmethod
    def sign(cls, payload_type: str, payload: bytes, key: ec.EllipticCurvePrivateKey) -> "Envelope":
        signature = key.sign(_signed_bytes(payload_type, payload), _ECDSA)
        hint = _key_id(key.public_key())
        return cls(payload_type, b64(payload), [_Signature(b64(signature), hint)])

    def verified_payload(self, key: ec.EllipticCurvePublicKey) -> bytes | None:
        """None unless `key` made one of the signatures. Raises ValueError for bad base64."""
        payload = _decode(self.payload)
        signed = _signed_bytes(self.payload_type, payload)
        for signature in self.signatures:
            try:
                key.verify(_decode(signature.sig), signed, _ECDSA)
            except InvalidSignature:
                continue
            return payload
        return None


def _signed_bytes(payload_type: str, payload: bytes) -> bytes:
    """The pre-authentication encoding."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def _decode(text: str) -> bytes:
    """Either alphabet, as DSSE demands. Spare bits must be zero, so that no change is silent."""
    bare = text.rstrip("=").translate(_FROM_URL)
    data = unb64(bare + "=" * (-len(bare) % 4))
    if b64(data).rstrip("=") != bare:
        raise ValueError("its base64 is not canonical")
    return data


def _key_id(key: ec.EllipticCurvePublicKey) -> str:
    spki = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(spki).hexdigest()
