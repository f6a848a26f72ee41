"""Whether the store takes writes, which every run needs. Reads go on working on a full disk."""

import asyncio
import os
import time

from attest.broker.store.schema import Queries, Store
from attest.broker.store.sqlite import SqliteStore
from attest.errors import Unavailable

FRESH_SECONDS = 2.0  # for which a result stands, so that no flood of checks adds to the writes
TIMEOUT_SECONDS = 5.0
STUCK_SECONDS = 60.0  # well past every time limit of either store

_PROBE_BYTES = 32 * 1024  # more than a release adds


class WriteProbe:
    """Makes one test write at a time, queued like any other. It leaves no row behind."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._attempt: asyncio.Task[Unavailable | None] | None = None
        self._since = 0.0  # when the attempt began or, once it is done, ended

    async def require_writable(self) -> None:
        """Raise Unavailable unless a write has just succeeded."""
        attempt = self._current()
        if not attempt.done():
            await asyncio.wait([attempt], timeout=TIMEOUT_SECONDS)
        if not attempt.done():
            raise Unavailable("The broker's store is too slow.", "Try again.")
        if failure := attempt.result():
            raise Unavailable(failure.cause, failure.remedy)

    def require_moving(self) -> None:
        """Raise Unavailable if writes neither succeed nor fail, which a restart may mend."""
        if not self._current().done() and time.monotonic() - self._since > STUCK_SECONDS:
            raise Unavailable("The broker's writes are stuck.", "Restart it.")

    def _current(self) -> asyncio.Task[Unavailable | None]:
        now = time.monotonic()
        if self._attempt is None or (self._attempt.done() and now - self._since >= FRESH_SECONDS):
            self._attempt, self._since = asyncio.create_task(self._write()), now
        return self._attempt

    async def _write(self) -> Unavailable | None:
        on_sqlite = isinstance(self._store, SqliteStore)
        try:
            await self._store.write(_take_room_in_sqlite if on_sqlite else _take_room_in_postgres)
        except Unavailable as failure:
            return failure
        finally:
            self._since = time.monotonic()
        return None


def _take_room_in_sqlite(db: Queries) -> None:
    """All tables draw on the same free pages and the same log."""
    db.run("INSERT INTO shared VALUES ('probe', ?)", bytes(_PROBE_BYTES))
    db.run("DELETE FROM shared WHERE digest = 'probe'")


def _take_room_in_postgres(db: Queries) -> None:
    """A lasting table may have room of its own on a full disk. This one gives all of its back."""
    db.run("CREATE TEMPORARY TABLE IF NOT EXISTS probe (value BYTEA) ON COMMIT DELETE ROWS")
    db.run("INSERT INTO probe VALUES (?)", os.urandom(_PROBE_BYTES))  # zeros would be compressed
