"""A broker's public identity, `identity.json`: what a bundle pins."""

import hashlib
from pathlib import Path

import msgspec

from attest.base.files import read_limited
from attest.errors import BadInput, other_format
from attest.wire.encoding import canonical_json

FORMAT = 1
MAX_BYTES = 64 * 1024


class BrokerIdentity(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The public keys by which guests, hosts and auditors know one broker."""

    format: int = FORMAT
    simulated: bool
    ca: str  # PEM; issues the broker's TLS certificates, so that they rotate with no rebuild
    statement_key: dict[str, str]  # JWK; signs leases
    # JWK; issues the relay's certificates. A broker that has none cannot relay.
    relay_key: dict[str, str] | msgspec.UnsetType = msgspec.UNSET

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the identity, in hex, which evidence and tokens name."""
        return hashlib.sha256(canonical_json(msgspec.to_builtins(self))).hexdigest()

    def to_json(self) -> bytes:
        """The contents of identity.json."""
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @classmethod
    def load(cls, path: Path) -> "BrokerIdentity":
        """Read an identity.json, or raise BadInput."""
        # Imported here: a run reads the identity from its bundle and needs none of this.
        from cryptography import x509

        from attest.wire.keys import from_jwk

        text = read_limited(path, MAX_BYTES, "the broker's identity")
        try:
            document = msgspec.json.decode(text.decode("utf-8-sig"), type=dict[str, object])
            if document.get("format", FORMAT) != FORMAT:
                raise other_format(path, repr(document["format"]), FORMAT)
            identity = msgspec.convert(document, cls)
            x509.load_pem_x509_certificate(identity.ca.encode())
            from_jwk(identity.statement_key)
            if identity.relay_key is not msgspec.UNSET:
                from_jwk(identity.relay_key)
        except (ValueError, RecursionError, msgspec.MsgspecError, x509.InvalidVersion) as error:
            raise BadInput(
                f"{path} is not a broker's identity: {error}.",
                "Use the identity.json that `enclave broker init` wrote.",
            ) from None
        return identity
