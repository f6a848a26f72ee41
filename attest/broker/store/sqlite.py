"""The store on SQLite. Writes that arrive together share one commit, and so one fsync.

Statements run on the event loop, where each takes microseconds: a thread that ran them would queue
for the GIL after every one. So does the commit, unless the disk kept the last one waiting.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Self

from attest.broker.store.batches import Batches, Outcome, Work
from attest.broker.store.schema import Queries, Row, T
from attest.errors import Unavailable

_LOCK_WAIT = 10.0  # seconds for which another process may hold the write lock
_LOCK_POLL = 0.002
_MAX_BATCH = 256
_QUICK_COMMIT = 0.002  # seconds for which a commit may hold up the event loop
PRAGMAS = (
    "journal_mode=WAL",
    "synchronous=FULL",
    "secure_delete=ON",
    "temp_store=MEMORY",  # or a large batch's savepoints spill into a new file
    "busy_timeout=0",  # waiting would stall the event loop
)


class Connection(Queries):
    """`Queries` on one SQLite connection."""

    def __init__(self, path: Path | None) -> None:
        """Open an existing file, or else an empty database in memory."""
        self.start_afresh()
        location = f"{path.absolute().as_uri()}?mode=rw" if path else ":memory:"
        self.raw = sqlite3.connect(
            location, timeout=_LOCK_WAIT, isolation_level=None, check_same_thread=False, uri=True
        )

    def begin(self, sql: str = "BEGIN") -> None:
        self.raw.execute(sql)
        self.start_afresh()

    def run(self, sql: str, *parameters: object) -> int:
        return self.raw.execute(sql, parameters).rowcount

    def all(self, sql: str, *parameters: object) -> list[Row]:
        return self.raw.execute(sql, parameters).fetchall()

    def close(self) -> None:
        self.raw.close()


class SqliteStore:
    """A `Store` in one file, which processes on one machine may share."""

    def __init__(self, writer: Connection, reader: Connection) -> None:
        self._writer, self._reader = writer, reader
        self._writes = Batches(self._commit, _MAX_BATCH)
        self._idle = writer  # for reads: its cache of pages outlasts its own commits
        self._disk = ThreadPoolExecutor(1, "broker-commit")
        self._disk_is_quick = True

    @classmethod
    def open(cls, path: Path, *, scratch: bool = False) -> Self:
        """With `scratch`, work on a copy in memory."""
        try:
            if scratch:
                copy = Connection(None)
                with closing(Connection(path)) as source:
                    source.raw.backup(copy.raw)
                return cls(copy, copy)
            writer = Connection(path)
            for pragma in PRAGMAS:
                writer.all(f"PRAGMA {pragma}")
            reader = Connection(path)
            reader.all("PRAGMA user_version")  # opens its log now, and not first under load
            return cls(writer, reader)
        except sqlite3.Error as error:
            raise _failure(error) from None

    def clock(self) -> float:
        return time.time()

    async def read(self, work: Callable[[Queries], T]) -> T:
        db = self._idle
        try:
            db.begin()
            try:
                return work(db)
            finally:
                db.raw.rollback()
        except sqlite3.Error as error:
            raise _failure(error) from None

    async def write(self, work: Callable[[Queries], T]) -> T:
        return await self._writes.submit(work)

    async def aclose(self) -> None:
        await self._writes.finish()
        self._disk.shutdown()
        self._reader.close()
        self._writer.close()

    async def _commit(self, batch: list[Work]) -> list[Outcome]:
        try:
            await self._begin()
            try:
                outcomes = [self._attempt(work) for work in batch]
                self._writer.prepare_commit()
                if self._disk_is_quick or self._writer is self._reader:
                    self._make_durable()
                else:
                    loop = asyncio.get_running_loop()
                    self._idle = self._reader
                    await loop.run_in_executor(self._disk, self._make_durable)
                    self._idle = self._writer
            except Exception:
                self._writer.raw.rollback()
                raise
        except sqlite3.Error as error:
            raise _failure(error) from None
        return outcomes

    def _make_durable(self) -> None:
        began = time.monotonic()
        self._disk_is_quick = False  # one that fails may take long over it, every time
        self._writer.raw.commit()
        self._disk_is_quick = time.monotonic() - began < _QUICK_COMMIT

    async def _begin(self) -> None:
        deadline = time.monotonic() + _LOCK_WAIT
        while True:
            try:
                return self._writer.begin("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_LOCK_POLL)

    def _attempt(self, work: Work) -> Outcome:
        self._writer.run("SAVEPOINT work")
        notes = dict(self._writer.notes)
        outcome: Outcome
        try:
            outcome = work(self._writer), None
        except Exception as error:  # noqa: BLE001 (it is raised again, in the caller's task)
            if not self._writer.raw.in_transaction:
                # A full disk can undo the whole batch, so none of it may be acknowledged.
                raise sqlite3.OperationalError(error) from None
            self._writer.run("ROLLBACK TO work")
            self._writer.notes = notes
            outcome = None, _failure(error) if isinstance(error, sqlite3.Error) else error
        self._writer.run("RELEASE work")
        return outcome


def _failure(error: sqlite3.Error) -> Unavailable:
    return Unavailable(
        f"The broker's store failed: {error}.",
        "Check that its disk has room and its folder is writable, or restore a backup.",
    )
