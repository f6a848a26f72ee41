"""Auditing refusals of strangers, without letting strangers fill the disk."""

from collections import Counter, defaultdict

from attest.base.rate_limits import Budget
from attest.broker.core import Core
from attest.broker.store.schema import Queries
from attest.errors import Refused

RECORDS_PER_SECOND = 1
RECORDS_BURST = 200
STRANGER = "anonymous"


class StrangerLog:
    """For callers that have proved nothing. Past its budget, it counts their refusals by code."""

    def __init__(self, core: Core) -> None:
        self._core = core
        # Apart, so that junk cannot hide the refusal of a changed bundle.
        self._budgets = defaultdict[tuple[bool, bool], Budget](
            lambda: Budget(RECORDS_PER_SECOND, RECORDS_BURST)
        )
        self._unrecorded: Counter[str] = Counter()

    def note(self, db: Queries, action: str, peer: str, refusal: Refused) -> None:
        if self.has_room_for(refusal):
            self._core.record(db, STRANGER, action, {"peer": peer}, refusal)

    async def write(self, action: str, peer: str, refusal: Refused) -> None:
        if self.has_room_for(refusal):
            await self._core.store.write(
                lambda db: self._core.record(db, STRANGER, action, {"peer": peer}, refusal)
            )

    async def flush(self) -> None:
        if counts := dict(self._unrecorded):
            summary = Refused("flood", f"{sum(counts.values())} more requests were refused.")
            await self._core.store.write(
                lambda db: self._core.record(db, STRANGER, "summary", {"codes": counts}, summary)
            )
            self._unrecorded -= Counter(counts)

    def has_room_for(self, refusal: Refused, *, genuine: bool = False, known: bool = False) -> bool:
        """If not, the refusal is counted.

        `genuine` callers have shown a quote, and `known` ones a quote of code that a grant names.
        """
        if self._budgets[genuine, known].spend():
            return True
        self._unrecorded[refusal.code] += 1
        return False
