"""Confirming platforms, and managing the collateral from Intel that rates them."""

from collections import defaultdict
from typing import Literal

import msgspec

from attest.broker.admin.base import (
    AdminBase,
    changes,
    changes_store,
    checked,
    checked_reason,
    reads,
    reads_store,
)
from attest.broker.leases.notices import Notice, current_notices
from attest.broker.store import platforms as tables
from attest.broker.store.hosts import find_hosts
from attest.broker.store.leases import leases_live_after
from attest.broker.store.platforms import Sighting
from attest.broker.store.revocations import list_revocations, require_unrevoked
from attest.broker.store.schema import Queries, mark_changed
from attest.collateral import CollateralCache, Held, read_archive
from attest.collateral.cache import Source
from attest.errors import BadInput
from attest.evidence.shapes import MAX_ITEMS, PPID
from attest.sgx import Family

# "named" is in a grant's `ppids`, "waiting" has shown a quote, and "claimed" is a host's word.
State = Literal["revoked", "confirmed", "named", "waiting", "claimed"]


class PlatformStatus(msgspec.Struct, frozen=True, kw_only=True):
    """All that the broker knows of one platform."""

    ppid: str
    state: State
    why: str  # the owner's remark on confirming it
    quoted: Sighting | None  # by a live lease, or else by the run that waits
    claimed_by: list[str]  # the hosts that enrolled with this PPID


class PlatformAdmin(AdminBase):
    """Which platforms a hardware broker admits, their collateral, and its warnings."""

    @changes_store
    def confirm_platforms(self, db: Queries, ppids: list[str], why: str = "") -> None:
        """Admit these platforms, whether or not they have been seen yet."""
        ppids, why = self._checked_ppids(ppids), checked_reason(why)
        for ppid in ppids:
            require_unrevoked(db, "platform", ppid)
            tables.confirm_platform(db, ppid, why)
        mark_changed(db)
        self._record(db, "confirm-platforms", ppids=ppids, why=why)

    @changes_store
    def remove_platforms(self, db: Queries, ppids: list[str]) -> None:
        """Take a confirmation back, or strike a platform from those that wait."""
        ppids, named = self._checked_ppids(ppids), self._named_platforms(db)
        for ppid in ppids:
            if ppid in named:
                raise BadInput(
                    f"A grant names {ppid} in its `ppids`, and would still admit it.",
                    f"Change the policy, or run `enclave broker revoke --platform {ppid}`.",
                )
            if not tables.forget_platform(db, ppid):
                remedy = "See `enclave broker platforms list`."
                raise BadInput(f"{ppid} is neither confirmed nor waiting.", remedy)
        mark_changed(db)
        self._record(db, "remove-platforms", ppids=ppids)

    def _checked_ppids(self, ppids: list[str]) -> list[str]:
        if self.core.identity.simulated:
            raise BadInput(
                "A simulated broker admits every platform that it has made up.",
                "To narrow that, use `allow --ppid` or `revoke --platform`.",
            )
        if not 0 < len(ppids) <= MAX_ITEMS:
            raise BadInput(f"Name 1 to {MAX_ITEMS:,} platforms at a time.")
        return list(dict.fromkeys(checked(PPID, ppid, "ppid") for ppid in ppids))

    def _named_platforms(self, db: Queries) -> set[str]:
        grants = self.core.settings(db).policy.grants
        return {ppid for grant in grants for ppid in grant.ppids or ()}

    @reads_store
    def platforms(self, db: Queries) -> list[PlatformStatus]:
        """Every platform that the owner, a host or a quote has named."""
        confirmed, quoted = tables.confirmed_platforms(db), tables.waiting_platforms(db)
        for lease in leases_live_after(db, self.core.lease_time(db)):
            if (facts := lease.facts).ppid:
                quoted[facts.ppid] = Sighting(facts.agent, facts.host, lease.renewed)
        claims = defaultdict(list)
        for host in find_hosts(db):
            if host.ppid:
                claims[host.ppid].append(host.name)
        revoked = [each.subject for each in list_revocations(db) if each.kind == "platform"]
        # Each line overrides those above it.
        states: dict[str, State] = {
            **dict.fromkeys(claims, "claimed"),
            **dict.fromkeys(quoted, "waiting"),
            **dict.fromkeys(self._named_platforms(db), "named"),
            **dict.fromkeys(confirmed, "confirmed"),
            **dict.fromkeys(revoked, "revoked"),
        }
        return [
            PlatformStatus(
                ppid=ppid,
                state=state,
                why=confirmed.get(ppid, ""),
                quoted=quoted.get(ppid),
                claimed_by=claims.get(ppid, []),
            )
            for ppid, state in sorted(states.items())
        ]

    @changes_store
    def set_collateral_source(self, db: Queries, source: Source) -> None:
        """Fetch from this service from now on. Raises BadInput if its address is unusable."""
        table = tables.CollateralTable(self.core.store, "sgx")
        CollateralCache.for_source(table, self.core.sgx_root, source, None)
        self.core.master.put(db, tables.SOURCE_LABEL, msgspec.json.encode(source))
        self._announce(db, "set-collateral-source", url=source.url, track=source.track)

    @changes
    async def import_collateral(self, archive: bytes) -> list[Held]:
        """Take an export or a collateral.json. Signatures, dates and roll-back are checked."""
        cache = await self._cache()
        if not (offered := read_archive(archive)):
            raise BadInput("The export holds no collateral.", "Fetch some, and export again.")
        return [await self._added(await cache.add(each, self.core.now())) for each in offered]

    @changes
    async def fetch_collateral(self, families: list[Family]) -> list[Held]:
        """Ask the source now for these families or, if none is named, for all that are held."""
        cache = await self._cache()
        wanted = families or [held.family for held in await cache.held()]
        if not wanted:
            raise BadInput("No collateral is held, so there is none to renew.", "Name an FMSPC.")
        return [await self._added(await cache.fetch(family, self.core.now())) for family in wanted]

    @reads
    async def collateral(self) -> list[Held]:
        """What is held, expired or not."""
        return await (await self._cache()).held()

    @reads
    async def export_collateral(self) -> bytes:
        """All that is current, for another broker's `import_collateral`."""
        archive = await (await self._cache()).export(self.core.now())
        if not read_archive(archive):
            raise BadInput("No collateral is current.", "Run `enclave broker collateral fetch`.")
        return archive

    @reads
    async def warnings(self) -> list[Notice]:
        """What will stop runs unless the owner acts, and when; and keys that have no budget."""
        return await current_notices(self.core)

    async def _cache(self) -> CollateralCache:
        return await self.core.store.read(self.core.collateral)

    async def _added(self, held: Held) -> Held:
        details = {"family": str(held.family), "evaluation": held.evaluation}
        await self.core.store.write(lambda db: self._announce(db, "add-collateral", **details))
        return held

    def _announce(self, db: Queries, action: str, **details: object) -> None:
        mark_changed(db, "collateral-revision")
        self._record(db, action, **details)
