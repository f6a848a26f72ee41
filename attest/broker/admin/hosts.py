"""Which hosts may enrol, and which have."""

import os

from msgspec.structs import replace

from attest.base.documents import DURATION, number
from attest.broker.admin.base import AdminBase, changes, changes_store, checked, reads, reads_store
from attest.broker.store import hosts
from attest.broker.store.encryption import digest
from attest.broker.store.hosts import Host, find_hosts
from attest.broker.store.leases import end_matching
from attest.broker.store.schema import Queries
from attest.client.joining import JoinToken
from attest.errors import BadInput, Refused
from attest.evidence.shapes import DIGEST, NAME

JOIN_TOKEN_LIFETIME = 86400.0
MAX_USES = 1_000_000


class HostAdmin(AdminBase):
    """Join tokens, enrolled hosts, and the TPM vendors that are trusted."""

    @changes_store
    def join_token(
        self,
        db: Queries,
        *,
        uses: int = 1,
        lifetime: float = JOIN_TOKEN_LIFETIME,
        host: str | None = None,
    ) -> JoinToken:
        """A token that enrols up to `uses` TPMs, by the name `host` if that is given."""
        checked(number(1, MAX_USES), uses, "uses")
        expires = self.core.clock() + checked(DURATION, lifetime, "lifetime")
        if host is not None:
            checked(NAME, host, "host")
        token = os.urandom(32).hex()
        hosts.add_join_token(db, token, uses, host, expires)
        short = digest(token)[:16]
        self._record(db, "join-token", token=short, uses=uses, host=host, expires=expires)
        return JoinToken(identity=self.core.identity, token=token, host=host)

    @changes_store
    def cancel_join_tokens(self, db: Queries) -> int:
        """Void every token that has a use left, and return their number."""
        count = hosts.delete_join_tokens(db)
        self._record(db, "cancel-join-tokens", count=count)
        return count

    @reads_store
    def hosts(self, db: Queries) -> list[Host]:
        """Every enrolled host, approved or not."""
        return find_hosts(db)

    @changes_store
    def approve_host(self, db: Queries, name: str, ek: str) -> None:
        """Vouch for the TPM of a pending host. `ek` is what the owner has checked."""
        ek, host = checked(DIGEST, ek, "ek"), known_host(db, name)
        if host.ek != ek:
            raise Refused(
                "ek-mismatch",
                f"{name} enrolled with the endorsement key {host.ek}, not {ek}.",
                "Another machine may have used the join token. Remove the host.",
            )
        hosts.put_host(db, replace(host, approved=True))
        self._record(db, "approve-host", host=name, ek=ek)

    @changes_store
    def remove_host(self, db: Queries, name: str) -> None:
        """Forget a host and end its leases. With a join token, it can enrol again."""
        host, now = known_host(db, name), self.core.lease_time(db)
        hosts.delete_host(db, name)
        ending = Refused("unenrolled-tpm", f"The owner has removed the host {name}.")
        ended = end_matching(db, now, lambda lease: ending if lease.facts.host == name else None)
        self._record(db, "remove-host", host=name, ek=host.ek, leases=len(ended))

    @changes
    async def trust_tpm_vendors(self, roots: list[bytes]) -> dict[str, str]:
        """Accept EK certificates that chain to these, given as DER. Return all that are trusted."""
        subjects = {digest(der): _subject(der) for der in roots}  # slow, so not in the write

        def add(db: Queries) -> None:
            for der in roots:
                hosts.add_tpm_root(db, der)
            self._record(db, "trust-tpm-vendors", roots=subjects)

        await self.core.store.write(add)
        return await self.tpm_vendors()

    @changes_store
    def distrust_tpm_vendor(self, db: Queries, fingerprint: str) -> None:
        """Stop trusting a root. Hosts that have already enrolled under it stay."""
        fingerprint = checked(DIGEST, fingerprint, "fingerprint")
        if not hosts.delete_tpm_root(db, fingerprint):
            raise BadInput("That root is not trusted.", "See `enclave broker hosts trust`.")
        self._record(db, "distrust-tpm-vendor", root=fingerprint)

    @reads
    async def tpm_vendors(self) -> dict[str, str]:
        """Each trusted root's subject, by its SHA-256 fingerprint."""
        return {digest(der): _subject(der) for der in await self.core.store.read(hosts.tpm_roots)}


def known_host(db: Queries, name: str) -> Host:
    """The host that an admin has named, or BadInput."""
    for host in find_hosts(db, name=checked(NAME, name, "host")):
        return host
    raise BadInput(f"No host has enrolled as {name}.", "See `enclave broker hosts list`.")


def _subject(der: bytes) -> str:
    from attest.tpm.certificate import Certificate  # slow to import

    try:
        certificate = Certificate.parse(der, "the vendor's certificate")
    except Refused as refusal:
        raise BadInput(refusal.cause, refusal.remedy) from None
    if not certificate.is_authority:
        raise BadInput("That certificate is not an authority's.", "Give the vendor's root.")
    return certificate.subject.text
