"""Intel's collateral, for SGX and TDX: its two tracks, and the editions that graces count from."""

from contextlib import suppress
from datetime import datetime
from typing import Any, Self

import msgspec

from attest.base.net.proxy import Proxy
from attest.collateral.archive import read_archive
from attest.collateral.cache import AnyFamily, Cache, Held, Source, Storage, Track, storage_key
from attest.collateral.editions import newest, refuse_rollback, tcb_levels
from attest.collateral.service import CollateralService
from attest.errors import Problem, Refused
from attest.sgx import INTEL_ROOT, Collateral, Family, UnverifiedQuote
from attest.sgx.endorsements import Endorsements, authenticate

# An edition whose ratings have changed is kept as superseded/FAMILY/TIME, to count graces from.
_SUPERSEDED = "superseded/"


class CollateralCache(Cache[Collateral, Endorsements]):
    """With no `service_url` it uses no network, and has only what `add` gave it."""

    _naming_a_service = "Name Intel's PCS, or a PCCS."

    def __init__(
        self,
        storage: Storage,
        *,
        root: bytes = INTEL_ROOT,
        service_url: str | None = None,
        api_key: str | None = None,
        service_ca: str | None = None,
        proxy: Proxy | None = None,
        track: Track = "early",
    ) -> None:
        options: dict[str, Any] = {"api_key": api_key, "ca": service_ca, "proxy": proxy}
        service = CollateralService(service_url, **options) if service_url else None
        super().__init__(storage, root, service)
        self._track = track
        self._superseded: list[tuple[datetime, Endorsements]] = []  # with when each was replaced

    @classmethod
    def for_source(cls, storage: Storage, root: bytes, source: Source, proxy: Proxy | None) -> Self:
        """A cache with the settings that a broker keeps."""
        url, api_key, ca, track = msgspec.structs.astuple(source)
        service: dict[str, Any] = {"service_url": url, "api_key": api_key, "service_ca": ca}
        return cls(storage, root=root, proxy=proxy, track=track, **service)

    def former(self, quote: UnverifiedQuote) -> list[tuple[datetime, Collateral]]:
        """Its editions that rated otherwise, each with when it was replaced. Call `get` first."""
        return [(at, old.collateral) for at, old in self._superseded if old.family == quote.family]

    def _authenticate(self, collateral: Collateral) -> Endorsements:
        return authenticate(collateral, self._root)

    def _read(self, archive: bytes) -> list[Collateral]:
        return read_archive(archive)

    def _require_worth_fetching(self, quote: UnverifiedQuote) -> None:
        # The FMSPC is an unverified claim: only one that the root certified may cost us I/O.
        quote.pck.authenticate(self._root)

    async def _fetch_from(self, service: CollateralService, family: Family, at: datetime) -> Held:
        if self._track == "early":
            return await self._add_as(family, await service.fetch(family, early=True), at)
        return await self._fetch_standard(service, family, at)

    async def _fetch_standard(
        self, service: CollateralService, family: Family, at: datetime
    ) -> Held:
        """Once an early evaluation is held, the standard track alone has nothing current.

        So keep that one fresh from the early track, but take no later one from there.
        """
        try:
            return await self._add_as(family, await service.fetch(family), at)
        except Refused as refusal:
            if refusal.code == "collateral-rollback":
                with suppress(Problem):
                    early = await service.fetch(family, early=True)
                    known = {held.evaluation for held in await self.held()}
                    if authenticate(early, self._root).evaluation in known:
                        return await self._add_as(family, early, at)
            raise

    def _changes(
        self, offered: Endorsements, stored: dict[str, Endorsements], at: datetime
    ) -> dict[str, Endorsements]:
        latest = _latest(stored)
        refuse_rollback(offered, latest)
        merged = authenticate(newest(offered, latest), self._root)
        # The former editions first, so that no reader finds the new one without them.
        return self._ending(latest, merged, at) | {storage_key(merged.family): merged}

    def _take_in(self, stored: dict[str, Endorsements]) -> None:
        latest = _latest(stored)
        revoked = {serial for each in latest for serial in each.revoked_signers}
        self._in_force = self._merged(latest)
        self._superseded = [
            (datetime.fromisoformat(key.rpartition("/")[2]), old)
            for key, old in stored.items()
            if key.startswith(_SUPERSEDED)
            and revoked.isdisjoint(part.signer.serial_number for part in old.parts)
        ]

    def _ending(
        self, stored: list[Endorsements], new: Endorsements, at: datetime
    ) -> dict[str, Endorsements]:
        """Entries for the editions whose ratings `new` changes. Families share a QE identity."""
        after = self._merged([new, *(each for each in stored if each.family != new.family)])
        return {
            f"{_SUPERSEDED}{storage_key(family)}/{at.isoformat()}": old
            for family, old in self._merged(stored).items()
            if old.is_current(at)
            and family in after
            and tcb_levels(old.collateral) != tcb_levels(after[family].collateral)
        }

    def _merged(self, stored: list[Endorsements]) -> dict[AnyFamily, Endorsements]:
        in_force: dict[AnyFamily, Endorsements] = {}
        for own in stored:
            with suppress(Refused):  # its signer has since been revoked: as good as absent
                in_force[own.family] = authenticate(newest(own, stored), self._root)
        return in_force


def _latest(stored: dict[str, Endorsements]) -> list[Endorsements]:
    return [each for key, each in stored.items() if not key.startswith(_SUPERSEDED)]
