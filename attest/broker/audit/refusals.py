"""Auditing the refusals of unauthenticated callers, without letting them fill the disk."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from attest.base.rate_limits import TokenBucket
from attest.broker.store.schema import Queries, Store
from attest.errors import Refused

RECORDS_PER_SECOND = 1
RECORDS_BURST = 200

# Takes the transaction, the actor, the action, the details and the refusal.
Record = Callable[[Queries, str, str, Mapping[str, object], Refused], None]


class RefusalLog:
    """Records refusals up to a rate limit, and beyond it only counts them by code."""

    def __init__(self, store: Store, record: Record) -> None:
        self._store, self._record = store, record
        # Each kind of caller has its own limit, so that junk cannot hide a changed bundle.
        self._budgets = defaultdict[tuple[bool, bool], TokenBucket](
            lambda: TokenBucket(RECORDS_PER_SECOND, RECORDS_BURST)
        )
        self._unrecorded: Counter[str] = Counter()

    def note(self, db: Queries, action: str, peer: str, refusal: Refused) -> None:
        if self.has_room_for(refusal):
            self._record(db, "anonymous", action, {"peer": peer}, refusal)

    async def write(self, action: str, peer: str, refusal: Refused) -> None:
        if self.has_room_for(refusal):
            await self._write(action, {"peer": peer}, refusal)

    @asynccontextmanager
    async def auditing(self, action: str, peer: str) -> AsyncIterator[None]:
        """Record a refusal that the block raises, and raise it again."""
        try:
            yield
        except Refused as refusal:
            await self.write(action, peer, refusal)
            raise

    async def flush(self) -> None:
        if counts := dict(self._unrecorded):
            summary = Refused("flood", f"{sum(counts.values())} more requests were refused.")
            await self._write("summary", {"codes": counts}, summary)
            self._unrecorded -= Counter(counts)

    def has_room_for(self, refusal: Refused, *, genuine: bool = False, known: bool = False) -> bool:
        """Whether the refusal may have a record. If not, it is counted.

        `genuine` callers have shown a quote, and `known` ones a quote of code that a grant names.
        """
        if self._budgets[genuine, known].spend():
            return True
        self._unrecorded[refusal.code] += 1
        return False

    async def _write(self, action: str, details: Mapping[str, object], refusal: Refused) -> None:
        await self._store.write(lambda db: self._record(db, "anonymous", action, details, refusal))
