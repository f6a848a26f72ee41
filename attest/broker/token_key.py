"""The key that signs result tokens: P-256, or RSA for services that take nothing else."""

import hashlib
from typing import Literal, cast

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import RSAAlgorithm

from attest.broker.store.access import publish_token_key, signing_algorithm
from attest.broker.store.encryption import MasterKeys, private_bytes, private_key
from attest.broker.store.schema import Queries, mark_changed, put_setting, setting
from attest.wire.encoding import b64url, canonical_json
from attest.wire.keys import CURVE, to_jwk

Algorithm = Literal["ES256", "RS256"]

TOKEN_LIFETIME = 300
RSA_BITS = 2048
_CLOCK_SKEW = 60


class TokenKey:
    """The key that is in use."""

    def __init__(self, db: Queries, master: MasterKeys) -> None:
        self._id = setting(db, "token-key")
        self.algorithm = cast(Algorithm, signing_algorithm(db, self._id))
        self._key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
        stored = master.get(db, "key/token")
        if self.algorithm == "RS256":
            # Validation is slow and is for others' keys. The master key authenticates this one.
            key = serialization.load_der_private_key(
                stored, None, unsafe_skip_rsa_key_validation=True
            )
            self._key = cast(rsa.RSAPrivateKey, key)
        else:
            self._key = private_key(stored)

    def sign(self, claims: bytes) -> str:
        """A JWT of these claims, which are JSON."""
        return jwt.api_jws.encode(claims, self._key, self.algorithm, {"kid": self._id})


def new_token_key(
    db: Queries,
    master: MasterKeys,
    now: float,
    algorithm: Algorithm = "ES256",
    *,
    overlap: bool = True,
) -> str:
    """Sign with a new key. With `overlap`, the old one is published until its tokens expire."""
    stored, jwk = _new_rsa_key() if algorithm == "RS256" else _new_p256_key()
    key_id = b64url(hashlib.sha256(canonical_json(jwk)).digest())  # RFC 7638
    published = {**jwk, "kid": key_id, "alg": algorithm, "use": "sig"}
    publish_token_key(db, published, now, TOKEN_LIFETIME + _CLOCK_SKEW if overlap else 0)
    master.put(db, "key/token", stored)
    put_setting(db, "token-key", key_id)
    mark_changed(db)
    return key_id


def _new_p256_key() -> tuple[bytes, dict[str, str]]:
    key = ec.generate_private_key(CURVE)
    return private_bytes(key), to_jwk(key.public_key())


def _new_rsa_key() -> tuple[bytes, dict[str, str]]:
    key = rsa.generate_private_key(65537, RSA_BITS)
    jwk = RSAAlgorithm.to_jwk(key.public_key(), as_dict=True)
    stored = key.private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return stored, {name: jwk[name] for name in ("kty", "n", "e")}
