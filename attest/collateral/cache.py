"""The collateral that a verifier holds, and when it asks for more, whoever the vendor is."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, Self, TypeVar, cast

import msgspec

from attest.collateral.archive import AnyCollateral, write_archive
from attest.collateral.service import Service
from attest.errors import BadInput, Problem, Refused, Unavailable
from attest.sgx import Collateral, Family
from attest.sgx.endorsements import Endorsements
from attest.snp import AmdCollateral, AmdFamily
from attest.snp.collateral import AmdEndorsements

REFRESH_EVERY = timedelta(hours=6)  # a revocation should not wait for the month to end
RETRY_AFTER = timedelta(seconds=30)

# Intel publishes each TCB evaluation on its early track, and a year later on its standard one.
Track = Literal["early", "standard"]
AnyFamily = Family | AmdFamily

_C = TypeVar("_C", Collateral, AmdCollateral)
_E = TypeVar("_E", bound=Endorsements | AmdEndorsements)  # the same, once it is authenticated


class Source(msgspec.Struct, frozen=True):
    """A vendor's service. With no URL, a cache has only the collateral that is imported."""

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

    family: AnyFamily
    evaluation: int  # Intel's number for a round of findings, or the number of AMD's CRL
    expires: datetime

    @classmethod
    def of(cls, endorsements: Endorsements | AmdEndorsements) -> "Held":
        return cls(endorsements.family, endorsements.evaluation, endorsements.expires)


class Cache(ABC, Generic[_C, _E]):
    """One vendor's collateral. With no service it uses no network, and has what `add` gave it."""

    _naming_a_service: ClassVar[str]  # a remedy

    def __init__(self, storage: Storage, root: bytes, service: Service | None) -> None:
        self._storage, self._root, self._service = storage, root, service
        self._in_force: dict[AnyFamily, _E] = {}
        self._next_due: dict[AnyFamily, datetime] = {}
        self._failures: dict[AnyFamily, str] = {}  # the cause, if the last fetch failed
        self._storage_lock = asyncio.Lock()
        self._fetch_locks: defaultdict[AnyFamily, asyncio.Lock] = defaultdict(asyncio.Lock)

    @abstractmethod
    def _authenticate(self, collateral: _C) -> _E:
        """Check its signatures up to the root, or raise Refused."""

    @abstractmethod
    def _read(self, archive: bytes) -> list[_C]:
        """This vendor's part of an archive."""

    @abstractmethod
    def _require_worth_fetching(self, quote: Any) -> None:
        """Raise Refused if a stranger could make up families like this one without end."""

    @abstractmethod
    async def _fetch_from(self, service: Any, family: Any, at: datetime) -> Held:
        """Ask the service, and pass its answer to `_add_as`."""

    @abstractmethod
    def _changes(self, offered: _E, stored: dict[str, _E], at: datetime) -> dict[str, _E]:
        """The entries to write, with the family's own last. Raises Refused for a roll-back."""

    def _take_in(self, stored: dict[str, _E]) -> None:
        self._in_force = {each.family: each for each in stored.values()}

    @property
    def has_service(self) -> bool:
        return self._service is not None

    def reloaded(self) -> Self:
        """A cache that reads its storage again, and asks the service no sooner than this one."""
        fresh = copy.copy(self)
        fresh._in_force = {}
        return fresh

    async def get(self, quote: Any, at: datetime) -> _C:
        """Current collateral for the quote's platform. Waits for the service only if none is held.

        Raises Unavailable if the service has never yet supplied any, and otherwise Refused.
        """
        if collateral := self.at_hand(quote, at):
            return collateral
        self._require_worth_fetching(quote)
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
        return cast(_C, held.collateral)

    def at_hand(self, quote: Any, at: datetime) -> _C | None:
        """What `get` would return, if that takes no I/O."""
        held = self._in_force.get(quote.family)
        return cast(_C, held.collateral) if held and held.is_current(at) else None

    async def add(self, collateral: _C, at: datetime) -> Held:
        """Keep collateral that is authentic, current and no step back; else raise Refused."""
        offered = self._authenticate(collateral)
        offered.require_current(at)
        async with self._storage_lock:
            while True:
                seen = await self._entries()
                for key, written in self._changes(offered, self._authenticated(seen), at).items():
                    entry = write_archive([written.collateral])
                    if not await self._storage.put(key, entry, seen):
                        break
                    seen = seen | {key: entry}
                else:
                    self._take_in(self._authenticated(seen))
                    return Held.of(written)

    async def fetch(self, family: AnyFamily, at: datetime) -> Held:
        """Ask the service now, and `add` its answer."""
        if self._service is None:
            raise Unavailable("No collateral service is set.", self._naming_a_service)
        try:
            held = await self._fetch_from(self._service, family, at)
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
        held = map(Held.of, (await self._load()).values())
        return sorted(held, key=lambda each: list(each.family.labels.values()))

    async def current(self, at: datetime) -> list[AnyCollateral]:
        """All that is in date, oldest first: in any other order, `add` would see a roll-back."""
        in_force = sorted((await self._load()).values(), key=lambda each: each.evaluation)
        return [each.collateral for each in in_force if each.is_current(at)]

    async def export(self, at: datetime) -> bytes:
        """All that is current, for `read_archive` and another cache's `add`."""
        return write_archive(await self.current(at))

    async def _add_as(self, family: AnyFamily, collateral: _C, at: datetime) -> Held:
        served = self._authenticate(collateral).family
        if served != family:
            raise Refused("bad-collateral", f"Asked for {family}, the service sent {served}.")
        return await self.add(collateral, at)

    async def _fetch_if_due(self, family: AnyFamily, at: datetime) -> Problem | None:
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

    async def _load(self) -> dict[AnyFamily, _E]:
        async with self._storage_lock:
            self._take_in(self._authenticated(await self._entries()))
            return self._in_force

    async def _entries(self) -> dict[str, bytes]:
        return {key: await self._storage.get(key) or b"" for key in await self._storage.list()}

    def _authenticated(self, entries: dict[str, bytes]) -> dict[str, _E]:
        stored = {}
        for key, archive in entries.items():
            try:
                if len(entry := self._read(archive)) != 1:
                    raise BadInput(f"It holds {len(entry)} editions, not one.")
                stored[key] = self._authenticate(entry[0])
            except Problem as problem:
                # To skip it would be to forget how new it was, and so to allow a roll-back.
                cause = f"The stored collateral {key!r} cannot be used. {problem.cause}"
                raise Unavailable(cause, "Upgrade, or restore the store from a backup.") from None
        return stored


def storage_key(family: AnyFamily) -> str:
    """Where a family's edition in force is kept."""
    return "/".join(family.labels.values())
