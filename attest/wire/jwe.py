"""Secrets encrypted to the guest's key: JWE with ECDH-ES+A256KW and A256GCM (RFC 7518).

Composed from `cryptography` because KBS clients need `epk` in the protected header, where the
JOSE libraries do not put it, and because the guest should carry no more code than this.
"""

import json
import os
from collections.abc import Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes, keywrap
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.concatkdf import ConcatKDFHash

from attest.wire.encoding import b64url, canonical_json, unb64url
from attest.wire.keys import CURVE, from_jwk, to_jwk

ALGORITHM = "ECDH-ES+A256KW"
_CIPHER = "A256GCM"
_TAG_BYTES = 16
# RFC 7518 section 4.6.2: the algorithm, empty PartyUInfo and PartyVInfo, the key's bits.
_KDF_CONTEXT = len(ALGORITHM).to_bytes(4) + ALGORITHM.encode() + bytes(8) + (256).to_bytes(4)


def tee_pubkey(key: ec.EllipticCurvePublicKey) -> dict[str, str]:
    """The guest's key in the form that KBS hashes into both quotes."""
    return {"alg": ALGORITHM, **to_jwk(key)}


def encrypt(plaintext: bytes, recipient: ec.EllipticCurvePublicKey) -> dict[str, str]:
    """A flattened JWE that only `recipient`'s private key opens."""
    ephemeral = ec.generate_private_key(CURVE)
    header = {"alg": ALGORITHM, "enc": _CIPHER, "epk": to_jwk(ephemeral.public_key())}
    protected = b64url(canonical_json(header))
    content_key, iv = os.urandom(32), os.urandom(12)
    sealed = AESGCM(content_key).encrypt(iv, plaintext, protected.encode())
    wrapped = keywrap.aes_key_wrap(_wrapping_key(ephemeral, recipient), content_key)
    return {
        "protected": protected,
        "encrypted_key": b64url(wrapped),
        "iv": b64url(iv),
        "ciphertext": b64url(sealed[:-_TAG_BYTES]),
        "tag": b64url(sealed[-_TAG_BYTES:]),
    }


def decrypt(message: Mapping[str, str], key: ec.EllipticCurvePrivateKey) -> bytes:
    """Raise ValueError unless the message is whole and was encrypted to `key`."""
    try:
        header = json.loads(unb64url(message["protected"]))
        if (header["alg"], header["enc"]) != (ALGORITHM, _CIPHER):
            raise ValueError("the message uses another cipher suite")
        wrapping_key = _wrapping_key(key, from_jwk(header["epk"]))
        content_key = keywrap.aes_key_unwrap(wrapping_key, unb64url(message["encrypted_key"]))
        sealed = unb64url(message["ciphertext"]) + unb64url(message["tag"])
        return AESGCM(content_key).decrypt(
            unb64url(message["iv"]), sealed, message["protected"].encode()
        )
    except (InvalidTag, keywrap.InvalidUnwrap):
        raise ValueError("the message was altered, or encrypted to another key") from None
    except (AttributeError, KeyError, TypeError):
        raise ValueError("the message is not a flattened JWE") from None


def _wrapping_key(ours: ec.EllipticCurvePrivateKey, theirs: ec.EllipticCurvePublicKey) -> bytes:
    return ConcatKDFHash(hashes.SHA256(), 32, _KDF_CONTEXT).derive(ours.exchange(ec.ECDH(), theirs))
