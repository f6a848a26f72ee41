"""The collateral that a verifier holds, and when it asks for more."""

import asyncio
import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, Protocol, Self

import msgspec

from attest.base.net.proxy import Proxy
from attest.collateral.editions import newest, refuse_rollback, tcb_levels
from attest.collateral.service import CollateralService
from attest.errors import Problem, Refused, Unavailable
from attest.sgx import INTEL_ROOT, Collateral, Family, UnverifiedQuote
from attest.sgx.collateral import read_archive, write_archive
from attest.sgx.endorsements import Endorsements, authenticate

REFRESH_EVERY = timedelta(hours=6)  # a revocation should not wait for the month to end
RETRY_AFTER = timedelta(seconds=30)
# An edition whose ratings have changed is kept as superseded/FAMILY/TIME, to count graces from.
_SUPERSEDED = "superseded/"

# Intel publishes each TCB evaluation on its early track, and a year later on its standard one.
Track = Literal["early", "standard"]
_Former = tuple[datetime, Endorsements]  # an edition, and when it was replaced


class Source(msgspec.Struct, frozen=True):
    """Intel's PCS or a PCCS. With no URL, a cache has only the collateral that is imported."""

    url: str | None = None
    api_key: str | None = None
    ca: str | None = None  # PEM
    track: Track = "early"


class Storage(Protocol):
    """A durable map that holds the cache's entries and nothing else."""

    async def get(self, key: str, /) -> bytes | None:
        """The value under `key`, if there is one."""

    async def put(self, key: str, value: bytes, seen: Mapping[str, bytes], /) -> bool:
        """Write only if all entries are still as `seen`, since other processes may share them."""

    async def list(self) -> Iterable[str]:
        """The keys."""


class Held(NamedTuple):
    """A summary of one family's collateral."""

    family: Family
    evaluation: int
    expires: datetime

    @classmethod
    def of(cls, endorsements: Endorsements) -> "Held":
        return cls(endorsements.family, endorsements.evaluation, endorsements.expires)


class CollateralCache:
    """With no `service_url` it uses no network, and has only what `add` gave it."""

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
        self._storage = storage
        self._track = track
        self._root = root
        self._service = (
            CollateralService(service_url, api_key=api_key, ca=service_ca, proxy=proxy)
            if service_url
            else None
        )
        self._in_force: dict[Family, Endorsements] = {}
        self._superseded: list[_Former] = []
        self._next_due: dict[Family, datetime] = {}
        self._failures: dict[Family, str] = {}  # the cause, if the last fetch failed
        self._storage_lock = asyncio.Lock()
        self._fetch_locks: defaultdict[Family, asyncio.Lock] = defaultdict(asyncio.Lock)

    @classmethod
    def for_source(cls, storage: Storage, root: bytes, source: Source, proxy: Proxy | None) -> Self:
        """A cache with the settings that a broker keeps."""
        url, api_key, ca, track = msgspec.structs.astuple(source)
        service: dict[str, Any] = {"service_url": url, "api_key": api_key, "service_ca": ca}
        return cls(storage, root=root, proxy=proxy, track=track, **service)

    def reloaded(self) -> Self:
        """A cache that reads its storage again, and asks the service no sooner than this one."""
        fresh = copy.copy(self)
        fresh._in_force = {}
        return fresh

    async def get(self, quote: UnverifiedQuote, at: datetime) -> Collateral:
        """Current collateral for the quote's platform. Waits for the service only if none is held.

        Raises Unavailable if the service has never yet supplied any, and otherwise Refused.
        """
        if collateral := self.at_hand(quote, at):
            return collateral
        # The FMSPC is an unverified claim: only one that the root certified may cost us I/O.
        quote.pck.authenticate(self._root)
        family = quote.family
        held = (await self._load()).get(family)
        if held is None or not held.is_current(at):
            await self._fetch_if_due(family, at)
            held = (await self._load()).get(family)
        failure = self._failures.get(family, "")
        if held is None:
            missing = f"There is no collateral for {family}."
            if failure:
                raise Unavailable(f"{missing} {failure}", "Mend the service, or import collateral.")
            raise Refused("no-collateral", missing, "Import some, or name a collateral service.")
        try:
            held.require_current(at)
        except Refused as stale:
            raise Refused(stale.code, f"{stale.cause} {failure}".strip(), stale.remedy) from None
        return held.collateral

    def at_hand(self, quote: UnverifiedQuote, at: datetime) -> Collateral | None:
        """What `get` would return, if that takes no I/O."""
        held = self._in_force.get(quote.family)
        return held.collateral if held and held.is_current(at) else None

    def former(self, quote: UnverifiedQuote) -> list[tuple[datetime, Collateral]]:
        """Its editions that rated otherwise, each with when it was replaced. Call `get` first."""
        return [(at, old.collateral) for at, old in self._superseded if old.family == quote.family]

    async def add(self, collateral: Collateral, at: datetime) -> Held:
        """Keep collateral that is authentic, current and no step back; else raise Refused."""
        offered = authenticate(collateral, self._root)
        offered.require_current(at)
        async with self._storage_lock:
            while True:
                seen = await self._entries()
                stored, _ = self._authenticated(seen)
                refuse_rollback(offered, stored)
                merged = authenticate(newest(offered, stored), self._root)
                # The former editions first, so that no reader finds the new one without them.
                writes = self._ending(stored, merged, at) | {"/".join(merged.family): merged}
                for key, endorsements in writes.items():
                    entry = write_archive([endorsements.collateral])
                    if not await self._storage.put(key, entry, seen):
                        break
                    seen = seen | {key: entry}
                else:
                    self._take_in(seen)
                    return Held.of(merged)

    async def fetch(self, family: Family, at: datetime) -> Held:
        """Ask the service now, and `add` its answer."""
        if self._service is None:
            raise Unavailable("No collateral service is set.", "Name Intel's PCS, or a PCCS.")
        try:
            if self._track == "early":
                held = await self._add_as(family, await self._service.fetch(family, early=True), at)
            else:
                held = await self._fetch_standard(self._service, family, at)
        except Problem as problem:
            self._next_due[family], self._failures[family] = at + RETRY_AFTER, problem.cause
            raise
        # Ever more often as expiry nears, in case the service is itself a cache that lags.
        self._next_due[family] = at + max(RETRY_AFTER, min(REFRESH_EVERY, (held.expires - at) / 2))
        self._failures.pop(family, None)
        return held

    async def refresh(self, at: datetime) -> list[Problem]:
        """Fetch what is due, and return what failed. Call it every minute or so."""
        outcomes = [await self._fetch_if_due(family, at) for family in await self._load()]
        return [problem for problem in outcomes if problem]

    async def held(self) -> list[Held]:
        """What is in storage, expired or not."""
        return sorted(map(Held.of, (await self._load()).values()))

    async def export(self, at: datetime) -> bytes:
        """All that is current, for `read_archive` and another cache's `add`."""
        # Oldest first: in any other order, the importer would see a roll-back.
        in_force = sorted((await self._load()).values(), key=lambda each: each.evaluation)
        return write_archive(e.collateral for e in in_force if e.is_current(at))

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

    async def _add_as(self, family: Family, collateral: Collateral, at: datetime) -> Held:
        served = authenticate(collateral, self._root).family
        if served != family:
            raise Refused("bad-collateral", f"Asked for {family}, the service sent {served}.")
        return await self.add(collateral, at)

    async def _fetch_if_due(self, family: Family, at: datetime) -> Problem | None:
        if self._service is None:
            return None
        async with self._fetch_locks[family]:  # so that a crowd waits on one request
            if at < self._next_due.get(family, at):
                return None
            try:
                await self.fetch(family, at)
            except Problem as problem:
                return problem
        return None

    async def _load(self) -> dict[Family, Endorsements]:
        async with self._storage_lock:
            self._take_in(await self._entries())
            return self._in_force

    async def _entries(self) -> dict[str, bytes]:
        return {key: await self._storage.get(key) or b"" for key in await self._storage.list()}

    def _authenticated(self, entries: dict[str, bytes]) -> tuple[list[Endorsements], list[_Former]]:
        stored: list[Endorsements] = []
        superseded: list[_Former] = []
        for key, archive in entries.items():
            try:
                entry = [authenticate(each, self._root) for each in read_archive(archive)]
            except Problem as problem:
                # To skip it would be to forget how new it was, and so to allow a roll-back.
                cause = f"The stored collateral {key!r} cannot be used. {problem.cause}"
                raise Unavailable(cause, "Upgrade, or restore the store from a backup.") from None
            if key.startswith(_SUPERSEDED):
                at = datetime.fromisoformat(key.rpartition("/")[2])
                superseded += [(at, each) for each in entry]
            else:
                stored += entry
        return stored, superseded

    def _take_in(self, entries: dict[str, bytes]) -> None:
        stored, superseded = self._authenticated(entries)
        revoked = {serial for each in stored for serial in each.revoked_signers}
        self._in_force = self._merged(stored)
        self._superseded = [
            (at, old)
            for at, old in superseded
            if revoked.isdisjoint(part.signer.serial_number for part in old.parts)
        ]

    def _ending(
        self, stored: list[Endorsements], new: Endorsements, at: datetime
    ) -> dict[str, Endorsements]:
        """Entries for the editions whose ratings `new` changes. Families share a QE identity."""
        after = self._merged([new, *(each for each in stored if each.family != new.family)])
        return {
            f"{_SUPERSEDED}{'/'.join(family)}/{at.isoformat()}": old
            for family, old in self._merged(stored).items()
            if old.is_current(at)
            and family in after
            and tcb_levels(old.collateral) != tcb_levels(after[family].collateral)
        }

    def _merged(self, stored: list[Endorsements]) -> dict[Family, Endorsements]:
        in_force = {}
        for own in stored:
            with suppress(Refused):  # its signer has since been revoked: as good as absent
                in_force[own.family] = authenticate(newest(own, stored), self._root)
        return in_force
