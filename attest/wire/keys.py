"""P-256 public keys as JSON Web Keys."""

import functools
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire.encoding import b64url, unb64url

CURVE = ec.SECP256R1()
_COORDINATE_BYTES = 32


def to_jwk(key: ec.EllipticCurvePublicKey) -> dict[str, str]:
    """The key's members, as RFC 7638 lists them."""
    point = key.public_numbers()
    return {
        "crv": "P-256",
        "kty": "EC",
        "x": b64url(point.x.to_bytes(_COORDINATE_BYTES)),
        "y": b64url(point.y.to_bytes(_COORDINATE_BYTES)),
    }


def from_jwk(jwk: Mapping[str, str]) -> ec.EllipticCurvePublicKey:
    """Raise ValueError unless this is a point on P-256."""
    if (jwk.get("kty"), jwk.get("crv")) != ("EC", "P-256"):
        raise ValueError("the key is not an EC key on P-256")
    x, y = unb64url(jwk.get("x", "")), unb64url(jwk.get("y", ""))
    if len(x) != _COORDINATE_BYTES or len(y) != _COORDINATE_BYTES:
        raise ValueError("the key's coordinates are not 32 bytes each")
    return _from_point(b"\x04" + x + y)


@functools.lru_cache(maxsize=256)  # a broker meets a guest's key again in its next few requests
def _from_point(point: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(CURVE, point)
