"""One connection, on which the store's plain functions can run without blocking the event loop.

Each transaction runs in a greenlet that yields at every statement. Unlike a thread, it is never
interrupted between two of them, so work may touch the broker's caches and counters with no lock.
"""

import asyncio
import functools
import itertools
import os
import re
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, Self, cast

import greenlet
import psycopg

from attest.broker.store.postgres.database import Database
from attest.broker.store.schema import Queries, Row, T
from attest.errors import BadInput

# Seconds. A replica that freezes in a transaction holds up the others' writes for this long.
IDLE_IN_TRANSACTION = 3.0
STATEMENT = 10.0
_SILENCE = 2.0  # past the server's own limit, after which it is taken to be gone
_BULK_FACTOR = 360  # for a migration or a copy
_PAGE_ROWS = 5000
_ESCAPE = "\uffff"  # PostgreSQL's text cannot hold a NUL, so it is stored as this and "0"

_SET_UP = """SELECT current_setting('server_encoding'),
    set_config('statement_timeout', '{statement:.0f}s', false),
    set_config('idle_in_transaction_session_timeout', '{idle:.1f}s', false),
    set_config('tcp_user_timeout', '{idle:.1f}s', false),
    CASE WHEN current_setting('synchronous_commit') <> 'remote_apply'
        THEN set_config('synchronous_commit', 'on', false) END"""


class Session(Queries):
    """`Queries` on one PostgreSQL connection. Use it within `in_greenlet`."""

    def __init__(self, raw: psycopg.AsyncConnection[Row], timeout: float) -> None:
        self.start_afresh()
        self._raw, self._cursor = raw, psycopg.AsyncRawCursor(raw)
        self._timeout = timeout
        # In a snapshot or under the write lock, only our own statements can change an answer.
        self._answers: dict[tuple[object, ...], list[Row]] = {}

    @classmethod
    def connect(cls, database: Database, *, bulk: bool) -> Self:
        factor = _BULK_FACTOR if bulk else 1
        raw = _wait(psycopg.AsyncConnection.connect(autocommit=True, **database.options))
        session = cls(raw, STATEMENT * factor + _SILENCE)
        try:
            limits = {"statement": STATEMENT * factor, "idle": IDLE_IN_TRANSACTION * factor}
            [(encoding, *_)] = session.script(_SET_UP.format(**limits))
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise BadInput(f"The database's encoding is {encoding}.", "Create it as UTF8.")
        except BaseException:
            session.close()
            raise
        return session

    @property
    def is_open(self) -> bool:
        return not self._raw.closed

    def close(self) -> None:
        self._raw.pgconn.finish()

    def script(self, sql: str) -> list[Row]:
        """Several statements in one round trip. Return the rows of the last."""
        self._answers.clear()
        self._await(self._cursor.execute(sql.encode(), prepare=False))
        while self._cursor.nextset():
            pass
        return self._rows()

    def run(self, sql: str, *parameters: object) -> int:
        if not sql.startswith("SELECT"):
            self._answers.clear()
        self._await(self._cursor.execute(_translate(sql), list(map(_to_database, parameters))))
        return self._cursor.rowcount

    def all(self, sql: str, *parameters: object) -> list[Row]:
        if not sql.startswith("SELECT") or (sql, *parameters) not in self._answers:
            self.run(sql, *parameters)
            self._answers[sql, *parameters] = self._rows()
        return self._answers[sql, *parameters].copy()

    def load(self, table: str, rows: Iterable[Row]) -> None:
        async def copy() -> None:
            async with self._cursor.copy(f"COPY {table} FROM STDIN".encode()) as sink:
                for row in rows:
                    await sink.write_row(list(map(_to_database, row)))

        self._answers.clear()
        self._await(copy())

    def dump(self, table: str) -> Iterator[Row]:
        self.script(f"DECLARE dump NO SCROLL CURSOR FOR SELECT * FROM {table}")  # noqa: S608
        while rows := self.script(f"FETCH {_PAGE_ROWS} FROM dump"):
            yield from rows
        self.script("CLOSE dump")

    def _rows(self) -> list[Row]:
        if self._cursor.rownumber is None:
            return []
        return [tuple(map(_from_database, row)) for row in _wait(self._cursor.fetchall())]

    def _await(self, statement: Awaitable[object]) -> None:
        # Cancelling would not do: psycopg then waits for the silent server to confirm it.
        timer = asyncio.get_running_loop().call_later(self._timeout, self._hang_up)
        try:
            _wait(statement)
        finally:
            timer.cancel()

    def _hang_up(self) -> None:
        with (
            suppress(OSError, psycopg.Error),
            socket.socket(fileno=os.dup(self._raw.fileno())) as end,
        ):
            end.shutdown(socket.SHUT_RDWR)


async def in_greenlet(function: Callable[[], T]) -> T:
    """Call a function that uses sessions, and await on its behalf whatever they wait for."""
    child = greenlet.greenlet(function)
    value: Any = child.switch()
    while not child.dead:
        try:
            result = await value
        except BaseException as error:  # noqa: BLE001 (it is raised again, where it was awaited)
            value = child.throw(type(error), error, error.__traceback__)
        else:
            value = child.switch(result)
    return cast(T, value)


def _wait(awaitable: Awaitable[T]) -> T:
    return cast(T, cast(greenlet.greenlet, greenlet.getcurrent().parent).switch(awaitable))


@functools.lru_cache(1024)
def _translate(sql: str) -> bytes:
    if sql.startswith(("CREATE TABLE", "ALTER TABLE")):
        # SQLite's order, which no upgrade of the server's C library can change under an index.
        sql = re.sub(r"\bTEXT\b", 'TEXT COLLATE "C"', sql)
    numbers = itertools.count(1)
    return re.sub(
        r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], sql
    ).encode()


def _to_database(value: object) -> object:
    if isinstance(value, str):
        return value.replace(_ESCAPE, _ESCAPE * 2).replace("\0", _ESCAPE + "0")
    return int(value) if isinstance(value, bool) else value


def _from_database(value: object) -> object:
    if isinstance(value, str) and _ESCAPE in value:
        return re.sub(f"{_ESCAPE}(.)", lambda found: "\0" if found[1] == "0" else found[1], value)
    return int(value) if isinstance(value, Decimal) else value  # a SUM of integers
