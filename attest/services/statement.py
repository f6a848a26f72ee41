"""What the broker says of a service, inside that service's certificate. No I/O.

The statement key signs it. It names the TLS key and the services' root, so a caller who has only
identity.json can judge a certificate, with no request to the broker.
"""

from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from asn1crypto.core import UTF8String
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from attest.base.certificates import Extension
from attest.errors import Refused
from attest.identity import BrokerIdentity
from attest.wire import statements
from attest.wire.certification import key_digest
from attest.wire.keys import from_jwk, to_jwk

SERVICE = "enclave-service+jwt"  # its `typ`
# A random UUID below the arc that Microsoft opens to all. Go cannot parse one below 2.25.
OID = x509.ObjectIdentifier("1.2.840.113556.1.8000.2554.41873.20716.9158.18204.37415.6530941.12088")

_UNREADABLE = (
    *(ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion),
    *(x509.ExtensionNotFound, x509.DuplicateExtension, x509.UnsupportedGeneralNameType),
)


class AttestedService(msgspec.Struct, frozen=True, kw_only=True):
    """What the broker found when the holder of one TLS key last attested."""

    broker: str
    simulated: bool
    agent: str
    spiffe_id: str
    names: tuple[str, ...]
    measurement: str
    tee: str
    claims: dict[str, Any]  # that TEE's own, such as a signer or what a VM booted
    image_keys: tuple[tuple[str, ...], ...]  # one claim of each group names a VM's image
    tcb_status: str
    advisories: tuple[str, ...]
    host: str | None  # the enrolled host whose TPM answered
    attested: int  # seconds since the epoch, like `expires`
    expires: int
    key: str  # the TLS key's digest
    key_holder: Literal["enclave", "runner"]
    root: str  # PEM

    @property
    def agent_can_read_key(self) -> bool:
        """Whether a hijacked agent could take the TLS key. A VM's runner keeps it from the jail."""
        return self.key_holder == "enclave"


def as_extension(service: AttestedService, statement_key: ec.EllipticCurvePrivateKey) -> Extension:
    """The signed statement, in the form in which a certificate carries it."""
    signed = statements.sign(SERVICE, msgspec.to_builtins(service), statement_key)
    return x509.UnrecognizedExtension(OID, UTF8String(signed).dump()), False


def verify_certificate(der: bytes, broker: BrokerIdentity, at: float) -> AttestedService:
    """What this broker says of the server that proved this certificate's key. Raises Refused."""
    try:
        certificate = x509.load_der_x509_certificate(der)
        # 1. The broker's statement key signed what the certificate says of the service.
        carried = certificate.extensions.get_extension_for_oid(OID).value.public_bytes()
        signed = UTF8String.load(carried, strict=True).native
        claims = statements.verify(SERVICE, signed, from_jwk(broker.statement_key))
        service = msgspec.convert(claims, AttestedService)
        # 2. The root that it vouches for issued the certificate, and so wrote its names and usages.
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(service.root.encode()))
        usages = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        key = certificate.public_key()
    except _UNREADABLE:
        raise Refused(
            "not-attested",
            "The server's certificate is not one that this broker gave to an attested agent.",
            "Check the address, and that identity.json is of the broker that the service uses.",
        ) from None
    # 3. The statement is about this very key, and was not lifted from another certificate.
    if not isinstance(key, ec.EllipticCurvePublicKey) or key_digest(to_jwk(key)) != service.key:
        raise Refused("key-mismatch", "The broker's statement is about another TLS key.")
    if (service.broker, service.simulated) != (broker.fingerprint, broker.simulated):
        cause = "The identity is not, in every part, that of the broker that made the statement."
        raise Refused("wrong-broker", cause, "Use an unaltered identity.json.")
    # 4. Policy lets the agent serve, and the lease under which it was certified has not run out.
    if ExtendedKeyUsageOID.SERVER_AUTH not in usages:
        raise Refused("not-a-service", f"The agent {service.agent} is certified only as a caller.")
    if not certificate.not_valid_before_utc.timestamp() <= at < service.expires:
        until = datetime.fromtimestamp(service.expires, UTC)
        raise Refused(
            "certificate-expired",
            f"The certificate is not valid now. It ends at {until:%Y-%m-%d %H:%M:%S} UTC.",
            "The service was revoked, or cannot reach its broker. Or this machine's clock is off.",
        )
    return service
