"""Reads and writes on PostgreSQL.

The audit chain puts all writes in one order anyway, so they take turns under one lock that every
replica shares, and none is ever retried. Reads take no lock.
"""

import logging
import time
from collections.abc import Callable
from functools import partial

import psycopg

from attest.broker.store.batches import Batches, Outcome, Work
from attest.broker.store.postgres.database import Database
from attest.broker.store.postgres.session import Session, in_greenlet
from attest.broker.store.schema import Queries, T
from attest.errors import Unavailable

WRITE_LOCK = 0x656E636C617665  # "enclave"
_READERS = 4
_READS_TOGETHER = 256
_WRITES_TOGETHER = 32  # each has a savepoint, and past 64 of those PostgreSQL slows down

_NOW = "SELECT extract(epoch FROM clock_timestamp())::float8"
_BEGIN_READ = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_NOW}"
# Not REPEATABLE READ, whose snapshot would date from before the wait for the lock.
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; "
    f"SELECT pg_advisory_xact_lock({WRITE_LOCK}); SAVEPOINT work; {_NOW}"
)

log = logging.getLogger("attest.broker")


class CommitInDoubt(Unavailable):
    """The connection was lost during a commit, which may have happened."""


class PostgresStore:
    """A `Store` in a database, which replicas on any machines may share."""

    def __init__(self, database: Database, *, bulk: bool = False) -> None:
        """`bulk` lifts the time limits, for a migration or a copy."""
        self._database, self._bulk = database, bulk
        self._idle: list[Session] = []
        self._reads = Batches(partial(self._run, write=False), _READS_TOGETHER, _READERS)
        self._writes = Batches(partial(self._run, write=True), _WRITES_TOGETHER)
        self._offset = time.time() - time.monotonic()
        self._has_answered = False
        self._last_failure = ""

    def clock(self) -> float:
        """The database's, so that replicas agree on what has expired whatever their own say."""
        return time.monotonic() + self._offset

    async def read(self, work: Callable[[Queries], T]) -> T:
        return await self._reads.submit(work)

    async def write(self, work: Callable[[Queries], T]) -> T:
        return await self._writes.submit(work)

    async def aclose(self) -> None:
        await self._writes.finish()
        await self._reads.finish()
        self._close_idle()

    async def _run(self, batch: list[Work], *, write: bool) -> list[Outcome]:
        def transact() -> list[Outcome]:
            session = self._begin(_BEGIN_WRITE if write else _BEGIN_READ)
            try:
                outcomes = self._write(session, batch) if write else _read(session, batch)
            except BaseException:
                session.close()
                raise
            self._idle.append(session)
            return outcomes

        try:
            outcomes = await in_greenlet(transact)
        except psycopg.Error as error:
            raise self._failure(error) from None
        if self._last_failure and write:
            log.warning("The store works again.")
            self._last_failure = ""
        self._has_answered = True
        return outcomes

    def _write(self, session: Session, batch: list[Work]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for work in batch:
            if outcomes:
                session.script("RELEASE work; SAVEPOINT work")
            notes = dict(session.notes)
            value, error = _outcome(work, session)
            if error is not None:
                if not session.is_open:
                    raise error
                session.script("ROLLBACK TO work")
                session.notes = notes
            failure = self._failure(error) if isinstance(error, psycopg.Error) else error
            outcomes.append((value, failure))
        session.prepare_commit()
        self._commit(session)
        return outcomes

    def _commit(self, session: Session) -> None:
        try:
            # After an error that work had hidden, a bare COMMIT would roll back and report success.
            session.script("RELEASE work; COMMIT")
        except psycopg.Error as error:
            if session.is_open:
                raise
            raise CommitInDoubt(
                f"{self._failure(error).cause} The change may or may not have been made.",
                "Look before you repeat it.",
            ) from None

    def _begin(self, sql: str) -> Session:
        while True:
            was_idle = bool(self._idle)
            session = (
                self._idle.pop() if was_idle else Session.connect(self._database, bulk=self._bulk)
            )
            try:
                asked = time.monotonic()
                [(now,)] = session.script(sql)
            except BaseException as error:
                was_lost = isinstance(error, psycopg.Error) and not session.is_open
                session.close()
                if not (was_idle and was_lost):
                    raise
                self._close_idle()  # the server has restarted since, and nothing was begun
                continue
            # The server read its clock between our two readings, which bounds our offset.
            self._offset = min(max(self._offset, now - time.monotonic()), now - asked)
            session.start_afresh()
            return session

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _failure(self, error: psycopg.Error) -> Unavailable:
        # The server's message can quote a row, so only its name for the error is passed on.
        kind = type(error).__name__
        detail = kind if error.sqlstate else self._database.explain(error)
        if not self._has_answered:
            return Unavailable(
                f"The broker's PostgreSQL store failed: {detail}.",
                f"Check the database, and the URL in {self._database.source}.",
            )
        if detail != self._last_failure:
            log.warning("The store failed: %s.", detail)
            self._last_failure = detail
        # Hosts read this one, so it has no address.
        return Unavailable(f"The broker's store failed: {kind}.", "See the broker's log.")


def _read(session: Session, batch: list[Work]) -> list[Outcome]:
    """The snapshot is taken after the last of them arrived, so it is new enough for all."""
    outcomes = [_outcome(work, session) for work in batch]
    for _, error in outcomes:
        if isinstance(error, psycopg.Error):
            raise error
    session.script("COMMIT")  # at a ROLLBACK, psycopg forgets its prepared statements
    return outcomes


def _outcome(work: Work, session: Session) -> Outcome:
    try:
        return work(session), None
    except Exception as error:  # noqa: BLE001 (it is raised again, in the caller's task)
        return None, error
