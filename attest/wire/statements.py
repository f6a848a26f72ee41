"""Signed statements: compact ES256 JWS whose `typ` says what each may be used for.

Any JOSE library reads them. The guest and the runner use this module in place of PyJWT, which
alone takes longer to import than a whole attestation takes to run.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils

from attest.wire.encoding import b64url, canonical_json, unb64url

LEASE = "enclave-lease+jwt"
POSSESSION = "enclave-possession+jwt"
CLOSED = "enclave-closed+jwt"  # the broker's countersignature of a run

_ES256 = ec.ECDSA(hashes.SHA256())


def sign(kind: str, claims: Mapping[str, object], key: ec.EllipticCurvePrivateKey) -> str:
    """A compact JWS of `claims`, with `kind` as its `typ`."""
    signed = f"{_header(kind)}.{b64url(canonical_json(claims))}"
    r, s = utils.decode_dss_signature(key.sign(signed.encode(), _ES256))
    return f"{signed}.{b64url(r.to_bytes(32) + s.to_bytes(32))}"


def verify(kind: str, statement: str, key: ec.EllipticCurvePublicKey) -> dict[str, Any]:
    """Return the claims, or raise ValueError. Times are the caller's to judge."""
    parts = statement.split(".")
    # Comparing the whole header leaves the sender no say in the algorithm.
    if len(parts) != 3 or parts[0] != _header(kind):
        raise ValueError(f"this is not a statement of type {kind}")
    raw = unb64url(parts[2])
    if len(raw) != 64:
        raise ValueError("the statement's signature is not 64 bytes")
    signature = utils.encode_dss_signature(int.from_bytes(raw[:32]), int.from_bytes(raw[32:]))
    try:
        key.verify(signature, f"{parts[0]}.{parts[1]}".encode(), _ES256)
    except InvalidSignature:
        raise ValueError("the statement was altered, or signed by another key") from None
    claims: dict[str, Any] = json.loads(unb64url(parts[1]))
    return claims


@functools.cache
def _header(kind: str) -> str:
    return b64url(canonical_json({"alg": "ES256", "typ": kind}))
