"""The collateral that a verifier holds, and when it asks for more."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple, Protocol, Self

from attest.collateral.archive import read_archive, write_archive
from attest.collateral.editions import newest, refuse_rollback
from attest.collateral.service import CollateralService
from attest.errors import Problem, Refused, Unavailable
from attest.net.proxy import Proxy
from attest.sgx import INTEL_ROOT, Collateral, Family, UnverifiedQuote
from attest.sgx.endorsements import Endorsements, authenticate

REFRESH_EVERY = timedelta(hours=6)  # a revocation should not wait for the month to end
RETRY_AFTER = timedelta(seconds=30)


class Shelf(Protocol):
    """Durable storage that holds the cache's entries and nothing else."""

    async def get(self, key: str, /) -> bytes | None: ...

    async def put(self, key: str, value: bytes, seen: Mapping[str, bytes], /) -> bool:
        """Only if the whole shelf is still as `seen`, for other processes may share it."""

    async def list(self) -> Iterable[str]:
        """The keys."""


class Held(NamedTuple):
    family: Family
    evaluation: int
    expires: datetime

    @classmethod
    def of(cls, endorsements: Endorsements) -> "Held":
        return cls(endorsements.family, endorsements.evaluation, endorsements.expires)


class _Attempt(NamedTuple):
    next_due: datetime
    failure: str | None


class CollateralCache:
    """With no `service_url` it uses no network, and has only what `add` gave it."""

    def __init__(
        self,
        shelf: Shelf,
        *,
        root: bytes = INTEL_ROOT,
        service_url: str | None = None,
        api_key: str | None = None,
        service_ca: str | None = None,
        proxy: Proxy | None = None,
    ) -> None:
        self._shelf = shelf
        self._root = root
        self._service = (
            CollateralService(service_url, api_key=api_key, ca=service_ca, proxy=proxy)
            if service_url
            else None
        )
        self._in_force: dict[Family, Endorsements] = {}
        self._attempts: dict[Family, _Attempt] = {}
        self._shelf_lock = asyncio.Lock()
        self._fetch_locks: defaultdict[Family, asyncio.Lock] = defaultdict(asyncio.Lock)

    def reloaded(self) -> Self:
        """A cache that will read the shelf again, and asks the service no sooner than this one."""
        fresh = copy.copy(self)
        fresh._in_force = {}
        return fresh

    async def get(self, quote: UnverifiedQuote, at: datetime) -> Collateral:
        """Current collateral for the quote's platform. Waits for the service only if none is held.

        Raises Unavailable if the service has never yet supplied any, and otherwise Refused.
        """
        if collateral := self.at_hand(quote, at):
            return collateral
        # The FMSPC is a stranger's claim: only one that the root certified may cost us I/O.
        quote.pck.authenticate(self._root)
        return (await self._obtain(quote.family, at)).collateral

    def at_hand(self, quote: UnverifiedQuote, at: datetime) -> Collateral | None:
        """What `get` would return, if that takes no I/O."""
        held = self._in_force.get(quote.family)
        return held.collateral if held and held.is_current(at) else None

    async def add(self, collateral: Collateral, at: datetime) -> Held:
        """Keep collateral that is authentic, current and no step back; else raise Refused."""
        offered = authenticate(collateral, self._root)
        offered.require_current(at)
        async with self._shelf_lock:
            while True:
                seen = await self._entries()
                stored = self._authenticated(seen)
                refuse_rollback(offered, stored)
                merged = authenticate(newest(offered, stored), self._root)
                entry = write_archive([merged.collateral])
                if await self._shelf.put("/".join(merged.family), entry, seen):
                    break
            self._put_in_force([merged, *(e for e in stored if e.family != merged.family)])
        return Held.of(merged)

    async def fetch(self, family: Family, at: datetime) -> Held:
        """Ask the service now, and `add` its answer."""
        if self._service is None:
            raise Unavailable("No collateral service is set.", "Name Intel's PCS, or a PCCS.")
        try:
            held = await self._fetch_either_track(self._service, family, at)
        except Problem as problem:
            self._attempts[family] = _Attempt(at + RETRY_AFTER, problem.cause)
            raise
        # Ever more often as expiry nears, in case the service is itself a cache that lags.
        wait = max(RETRY_AFTER, min(REFRESH_EVERY, (held.expires - at) / 2))
        self._attempts[family] = _Attempt(at + wait, None)
        return held

    async def refresh(self, at: datetime) -> list[Problem]:
        """Fetch what is due, and return what failed. Call it every minute or so."""
        failures = []
        for family in await self._load():
            if problem := await self._fetch_if_due(family, at):
                failures.append(problem)
        return failures

    async def held(self) -> list[Held]:
        """What is on the shelf, expired or not."""
        return sorted(map(Held.of, (await self._load()).values()))

    async def export(self, at: datetime) -> bytes:
        """All that is current, for `read_archive` and another cache's `add`."""
        # Oldest first: in any other order, the importer would see a roll-back.
        in_force = sorted((await self._load()).values(), key=lambda each: each.evaluation)
        return write_archive(e.collateral for e in in_force if e.is_current(at))

    async def _fetch_either_track(
        self, service: CollateralService, family: Family, at: datetime
    ) -> Held:
        """Intel publishes an evaluation on its early track long before its standard one.

        Once an early one is held, the standard track alone would leave us with nothing current.
        Moving to a later early one cannot be undone and may shut hosts out: that takes an `add`.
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

    async def _add_as(self, family: Family, collateral: Collateral, at: datetime) -> Held:
        served = authenticate(collateral, self._root).family
        if served != family:
            raise Refused("bad-collateral", f"Asked for {family}, the service sent {served}.")
        return await self.add(collateral, at)

    async def _obtain(self, family: Family, at: datetime) -> Endorsements:
        held = (await self._load()).get(family)
        if held is None or not held.is_current(at):
            await self._fetch_if_due(family, at)
            held = (await self._load()).get(family)
        failure = self._attempts[family].failure if family in self._attempts else None
        if held is None:
            missing = f"There is no collateral for {family}."
            if failure:
                raise Unavailable(f"{missing} {failure}", "Mend the service, or import collateral.")
            raise Refused("no-collateral", missing, "Import some, or name a collateral service.")
        try:
            held.require_current(at)
        except Refused as stale:
            raise Refused(
                stale.code, f"{stale.cause} {failure or ''}".strip(), stale.remedy
            ) from None
        return held

    async def _fetch_if_due(self, family: Family, at: datetime) -> Problem | None:
        if self._service is None:
            return None
        async with self._fetch_locks[family]:  # so that a crowd waits on one request
            if family in self._attempts and at < self._attempts[family].next_due:
                return None
            try:
                await self.fetch(family, at)
            except Problem as problem:
                return problem
        return None

    async def _load(self) -> dict[Family, Endorsements]:
        async with self._shelf_lock:
            self._put_in_force(self._authenticated(await self._entries()))
            return self._in_force

    async def _entries(self) -> dict[str, bytes]:
        return {key: await self._shelf.get(key) or b"" for key in await self._shelf.list()}

    def _authenticated(self, entries: Mapping[str, bytes]) -> list[Endorsements]:
        stored = []
        for key, archive in entries.items():
            try:
                entry = read_archive(archive)
                stored += [authenticate(collateral, self._root) for collateral in entry]
            except Problem as problem:
                # To skip it would be to forget how new it was, and so to allow a roll-back.
                cause = f"The stored collateral {key!r} cannot be used. {problem.cause}"
                raise Unavailable(cause, "Upgrade, or restore the store from a backup.") from None
        return stored

    def _put_in_force(self, stored: list[Endorsements]) -> None:
        in_force = {}
        for own in stored:
            with suppress(Refused):  # its signer has since been revoked: as good as absent
                in_force[own.family] = authenticate(newest(own, stored), self._root)
        self._in_force = in_force
