"""Intel's collateral: where it comes from, and carrying it across an air gap."""

import msgspec

from attest.broker.admin.base import AdminBase, changes, changes_store, reads
from attest.broker.leases.notices import Notice, current_notices
from attest.broker.store.platforms import SOURCE_LABEL, CollateralTable
from attest.broker.store.schema import Queries, mark_changed
from attest.collateral import CollateralCache, Held, read_archive
from attest.collateral.cache import Source
from attest.errors import BadInput
from attest.sgx import Family


class CollateralAdmin(AdminBase):
    """Intel's collateral, and the broker's warnings."""

    @changes_store
    def set_collateral_source(self, db: Queries, source: Source) -> None:
        """Fetch from this service from now on. Raises BadInput if its address is unusable."""
        table = CollateralTable(self.core.store, "sgx")
        CollateralCache.for_source(table, self.core.sgx_root, source, None)
        self.core.master.put(db, SOURCE_LABEL, msgspec.json.encode(source))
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
