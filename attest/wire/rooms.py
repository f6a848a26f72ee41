"""What a caller, its clean room and the broker agree on."""

import hashlib
import io
import json
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import jwe, statements
from attest.wire.encoding import canonical_json

VOUCHER = "enclave-room+jwt"
SNIPPET = "enclave-snippet+jwt"
RESULT = "enclave-result+jwt"


def report_data(lease: str, caller: Mapping[str, str], room: Mapping[str, str]) -> bytes:
    """What a room's quote signs. The caller's key is new for each call, and so is its nonce."""
    bound = {VOUCHER: {"lease": lease, "caller": dict(caller), "room": dict(room)}}
    return hashlib.sha512(canonical_json(bound)).digest()


def seal(
    kind: str,
    parts: Mapping[str, bytes],
    sender: ec.EllipticCurvePrivateKey,
    recipient: ec.EllipticCurvePublicKey,
) -> str:
    """A statement of a JWE's digest, a space, and that JWE. Base64 is applied only once."""
    sizes = json.dumps({name: len(part) for name, part in parts.items()}).encode()
    encrypted = json.dumps(jwe.encrypt(b"".join([sizes, b"\n", *parts.values()]), recipient))
    return f"{statements.sign(kind, _digest(encrypted), sender)} {encrypted}"


def unseal(
    kind: str,
    sealed: str,
    sender: ec.EllipticCurvePublicKey,
    recipient: ec.EllipticCurvePrivateKey,
) -> dict[str, bytes]:
    """Raise ValueError unless `sender` sealed this, as a `kind`, for `recipient`."""
    statement, _, encrypted = sealed.partition(" ")
    if statements.verify(kind, statement, sender) != _digest(encrypted):
        raise ValueError("the statement is about another message")
    head, _, body = jwe.decrypt(json.loads(encrypted), recipient).partition(b"\n")
    sizes, content = json.loads(head), io.BytesIO(body)
    if not (
        isinstance(sizes, dict)
        and all(isinstance(size, int) and size >= 0 for size in sizes.values())
        and sum(sizes.values()) == len(body)
    ):
        raise ValueError("the message's parts do not add up")
    return {name: content.read(size) for name, size in sizes.items()}


def _digest(encrypted: str) -> dict[str, str]:
    return {"sha256": hashlib.sha256(encrypted.encode()).hexdigest()}
