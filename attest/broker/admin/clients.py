"""The services' root, and the clients that may call services."""

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from attest.base.certificates import Credential
from attest.base.documents import DURATION
from attest.broker.admin.base import (
    AdminBase,
    changes_store,
    checked,
    checked_reason,
    reads,
    reads_store,
)
from attest.broker.leases.authority import authority_of
from attest.broker.store import callers
from attest.broker.store.callers import ClientStatus
from attest.broker.store.schema import Queries
from attest.errors import BadInput
from attest.evidence.shapes import NAME
from attest.wire.certification import key_digest
from attest.wire.keys import CURVE, from_jwk, to_jwk

CLIENT_LIFETIME = 365 * 86400.0


class IssuedClient(msgspec.Struct, frozen=True):
    """A client's new certificate."""

    status: ClientStatus
    spiffe_id: str
    certificate: str  # PEM


class ClientFile(msgspec.Struct, frozen=True):
    """A client's new certificate and key, as the one PEM file that curl's --cert reads."""

    issued: IssuedClient
    pem: str

    def __repr__(self) -> str:
        return f"ClientFile({self.issued.spiffe_id!r})"


class ClientAdmin(AdminBase):
    """Callers that are no agents."""

    @reads
    async def services_root(self) -> str:
        """The root to which services' and callers' certificates chain, as PEM."""
        return authority_of(self.core).root_pem

    @changes_store
    def certify_client(
        self, db: Queries, name: str, key: dict[str, str], lifetime: float = CLIENT_LIFETIME
    ) -> IssuedClient:
        """Certify a public key, which is a JWK. The name's earlier certificates stay valid."""
        name, lifetime = checked(NAME, name, "name"), checked(DURATION, lifetime, "lifetime")
        try:
            public_key = from_jwk(key)
        except ValueError as error:
            raise BadInput(f"The client's key cannot be used: {error}.") from None
        authority, now = authority_of(self.core), self.core.clock()
        number, expires = callers.take_number(db, now), int(now + lifetime)
        spiffe_id = authority.spiffe_id("client", name)
        certificate = authority.certify(public_key, spiffe_id, number, now, expires, calls=True)
        callers.add_client(db, status := ClientStatus(number, name, now, expires))
        thumbprint = key_digest(to_jwk(public_key))
        self._record(db, "add-client", name=name, number=number, key=thumbprint, expires=expires)
        return IssuedClient(status, spiffe_id, certificate.public_bytes(Encoding.PEM).decode())

    async def add_client(self, name: str, lifetime: float = CLIENT_LIFETIME) -> ClientFile:
        """`new_client_file`, on the broker's own machine."""
        return await new_client_file(self, name, lifetime)

    @reads_store
    def clients(self, db: Queries) -> list[ClientStatus]:
        """Every client's certificates, with those that have expired or been revoked."""
        return callers.list_clients(db)

    @changes_store
    def revoke_client(
        self, db: Queries, name: str, number: int | None = None, reason: str = ""
    ) -> list[int]:
        """Shut out all of a client's certificates, or one, for good. Return their numbers."""
        name, reason, now = checked(NAME, name, "name"), checked_reason(reason), self.core.clock()
        numbers = [each for each in callers.valid_clients(db, name, now) if number in (None, each)]
        if not numbers:
            which = "" if number is None else " with that number"
            cause = f"The client {name} has no valid certificate{which}."
            raise BadInput(cause, "See `enclave broker client list`.")
        callers.revoke_clients(db, numbers, now)
        self._record(db, "revoke-client", name=name, numbers=numbers, reason=reason)
        return numbers

    @changes_store
    def resume_client(self, db: Queries, name: str) -> list[int]:
        """Admit again a client's certificates that a restore suspended. Return their numbers."""
        name, suspended = checked(NAME, name, "name"), callers.suspended_clients(db)
        numbers = sorted(suspended.intersection(callers.valid_clients(db, name, self.core.clock())))
        if not numbers:
            cause = f"The client {name} has no suspended certificate."
            raise BadInput(cause, "See `enclave broker client list`.")
        callers.resume_clients(db, numbers)
        self._record(db, "resume-client", name=name, numbers=numbers)
        return numbers


async def new_client_file(
    admin: ClientAdmin, name: str, lifetime: float = CLIENT_LIFETIME
) -> ClientFile:
    """Make a key here and have it certified. Even a remote broker sees only its public half."""
    key = ec.generate_private_key(CURVE)
    issued = await admin.certify_client(name, to_jwk(key.public_key()), lifetime)
    certificate = x509.load_pem_x509_certificate(issued.certificate.encode())
    return ClientFile(issued, Credential(certificate, key).to_pem())
