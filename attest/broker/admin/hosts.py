"""Which hosts may enrol, and which have."""

import os

from attest.base.documents import DURATION, number
from attest.broker.admin.base import AdminBase, changes, checked, reads
from attest.broker.core import digest
from attest.broker.leases.records import end_matching
from attest.broker.store.hosts import Host, find_hosts
from attest.broker.store.schema import Queries
from attest.client.joining import JoinToken
from attest.errors import BadInput, Refused
from attest.policy.keys import DIGEST, NAME

JOIN_TOKEN_LIFETIME = 86400.0
MAX_USES = 1_000_000


class HostAdmin(AdminBase):
    @changes
    async def join_token(
        self, *, uses: int = 1, lifetime: float = JOIN_TOKEN_LIFETIME, host: str | None = None
    ) -> JoinToken:
        """A token that enrols up to `uses` TPMs, by the name `host` if that is given."""
        checked(number(1, MAX_USES), uses, "uses")
        expires = self.core.clock() + checked(DURATION, lifetime, "lifetime")
        if host is not None:
            checked(NAME, host, "host")
        token = os.urandom(32).hex()

        def add(db: Queries) -> None:
            stored = digest(token)
            db.run("INSERT INTO join_tokens VALUES (?, ?, ?, ?)", stored, uses, host, expires)
            self._record(db, "join-token", token=stored[:16], uses=uses, host=host, expires=expires)

        await self.core.store.write(add)
        return JoinToken(identity=self.core.identity, token=token, host=host)

    @changes
    async def cancel_join_tokens(self) -> int:
        def cancel(db: Queries) -> int:
            count = db.run("DELETE FROM join_tokens WHERE uses > 0")
            self._record(db, "cancel-join-tokens", count=count)
            return count

        return await self.core.store.write(cancel)

    @reads
    async def hosts(self) -> list[Host]:
        return await self.core.store.read(find_hosts)

    @changes
    async def approve_host(self, name: str, ek: str) -> None:
        """Vouch for the TPM of a pending host. `ek` is what the owner has checked."""
        ek = checked(DIGEST, ek, "ek")

        def approve(db: Queries) -> None:
            if (enrolled := _host(db, name).ek) != ek:
                raise Refused(
                    "ek-mismatch",
                    f"{name} enrolled with the endorsement key {enrolled}, not {ek}.",
                    "Another machine may have used the join token. Remove the host.",
                )
            db.run("UPDATE hosts SET approved = 1 WHERE name = ?", name)
            self._record(db, "approve-host", host=name, ek=ek)

        await self.core.store.write(approve)

    @changes
    async def remove_host(self, name: str) -> None:
        """Forget a host and end its leases. With a join token, it can enrol again."""

        def remove(db: Queries) -> None:
            host = _host(db, name)
            db.run("DELETE FROM hosts WHERE name = ?", name)
            ending = Refused("unenrolled-tpm", f"The owner has removed the host {name}.")
            ended = end_matching(
                db,
                self.core.lease_time(db),
                lambda lease: ending if lease.facts.host == name else None,
            )
            self._record(db, "remove-host", host=name, ek=host.ek, leases=len(ended))

        await self.core.store.write(remove)

    @changes
    async def trust_tpm_vendors(self, roots: list[bytes]) -> dict[str, str]:
        """Accept EK certificates that chain to these, given as DER. Return all that are trusted."""
        subjects = {digest(der): _subject(der) for der in roots}

        def add(db: Queries) -> None:
            for der in roots:
                db.run(
                    "INSERT INTO tpm_roots VALUES (?, ?) ON CONFLICT DO NOTHING", digest(der), der
                )
            self._record(db, "trust-tpm-vendors", roots=subjects)

        await self.core.store.write(add)
        return await self.tpm_vendors()

    @changes
    async def distrust_tpm_vendor(self, fingerprint: str) -> None:
        """Hosts that have already enrolled under it stay."""
        fingerprint = checked(DIGEST, fingerprint, "fingerprint")

        def remove(db: Queries) -> None:
            if not db.run("DELETE FROM tpm_roots WHERE digest = ?", fingerprint):
                raise BadInput("That root is not trusted.", "See `enclave broker hosts trust`.")
            self._record(db, "distrust-tpm-vendor", root=fingerprint)

        await self.core.store.write(remove)

    @reads
    async def tpm_vendors(self) -> dict[str, str]:
        """Each trusted root's subject, by its SHA-256 fingerprint."""
        rows = await self.core.store.read(lambda db: db.all("SELECT * FROM tpm_roots ORDER BY 1"))
        return {fingerprint: _subject(bytes(der)) for fingerprint, der in rows}


def _host(db: Queries, name: str) -> Host:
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
