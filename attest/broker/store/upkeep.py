"""Upkeep of the store: sweeping old rows out, checking that it takes writes, and backups.

A backup's file is a SQLite store with one more table, which holds the simulated vendors.
"""

import asyncio
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import msgspec

from attest.broker.store import jobs, leases, orders, states
from attest.broker.store.encryption import MasterKeys
from attest.broker.store.relay import fold_long_runs
from attest.broker.store.schema import Queries, Store, put_setting, require_in_use
from attest.broker.store.sqlite import Connection
from attest.errors import BadInput, Unavailable

FRESH_SECONDS = 2.0  # for which a result stands, so that no flood of checks adds to the writes
TIMEOUT_SECONDS = 5.0
STUCK_SECONDS = 60.0  # well past every time limit of either store

_PROBE_BYTES = 32 * 1024  # more than a release adds
_CLOCK_SKEW = 30.0  # between processes that share a store
_PROGRESS_KEPT = 7 * 86400.0  # seconds; longer than a relay can be cut off and still come back


def sweep(db: Queries, master: MasterKeys, now: float, lease_time: float) -> None:
    """Forget expired nonces, leases, tokens and keys, and relay processes that are long gone."""
    if leases.swept_until(db) > lease_time:  # the clock was set back: new nonces would look expired
        leases.void_challenges(db, master)
    sql = "SELECT MAX(expires) FROM burnt WHERE expires <= ?"
    if (latest := db.value(float, sql, lease_time - _CLOCK_SKEW)) is not None:
        db.run("DELETE FROM burnt WHERE expires <= ?", latest)
        put_setting(db, "swept-until", repr(latest))
    db.run(  # set aside the leases of runs that may yet close late
        "INSERT INTO unclosed_leases SELECT id, content FROM leases WHERE live_until < ? "
        "AND (SELECT ending IS NULL FROM runs WHERE lease = leases.id)",
        lease_time - leases.KEPT_AFTER_END,
    )
    db.run("DELETE FROM leases WHERE live_until < ?", lease_time - leases.KEPT_AFTER_END)
    orphans = "DELETE FROM {0} WHERE NOT EXISTS (SELECT 1 FROM leases WHERE leases.{1} = {0}.{2})"
    db.run(orphans.format("samples", "platform", "platform"))
    db.run(orphans.format("relay_tokens", "id", "lease"))
    db.run(orphans.format("certified", "id", "lease"))
    db.run("DELETE FROM relay_ledgers WHERE changed < ?", now - _PROGRESS_KEPT)
    db.run("DELETE FROM relay_reserves WHERE admitted < ?", now - _PROGRESS_KEPT)
    db.run("DELETE FROM join_tokens WHERE expires < ? OR uses = 0", now)
    fold_long_runs(db, lease_time)
    orders.expire_long_revoked(db, now)
    jobs.erase_lapsed_secrets(db, master, now)
    states.erase_lapsed_keys(db, master, now)


class WriteProbe:
    """Makes one test write at a time, since reads still work on a full disk. It leaves no row."""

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
        try:
            await self._store.write(_take_room)
        except Unavailable as failure:
            return failure
        finally:
            self._since = time.monotonic()
        return None


def _take_room(db: Queries) -> None:
    if isinstance(db, Connection):  # in SQLite, all tables draw on the same free pages and log
        db.run("INSERT INTO shared VALUES ('probe', ?)", bytes(_PROBE_BYTES))
        db.run("DELETE FROM shared WHERE digest = 'probe'")
    else:  # a lasting table may have room of its own on a full disk; this one gives all of it back
        db.run("CREATE TEMPORARY TABLE IF NOT EXISTS probe (value BYTEA) ON COMMIT DELETE ROWS")
        db.run("INSERT INTO probe VALUES (?)", os.urandom(_PROBE_BYTES))  # zeros would compress


def copy_store(source: Path, copy: Connection) -> None:
    """Copy a SQLite store as of one instant."""
    with closing(Connection(source)) as store:
        require_in_use(store)
        store.raw.backup(copy.raw)


def finish_backup(copy: Connection, vendors: Path) -> None:
    """Turn a copy of a store into a backup."""
    copy.all("PRAGMA journal_mode=DELETE")  # so that it is one file, readable anywhere
    copy.run("CREATE TABLE backup (vendors BYTEA)")
    content = vendors.read_bytes() if os.path.exists(vendors) else None
    copy.run("INSERT INTO backup VALUES (?)", content)


def unpack_backup(backup: Path, path: Path) -> bytes | None:
    """Copy a backup into the empty store at `path`, and return its simulated vendors."""
    try:
        with closing(Connection(backup)) as source, closing(Connection(path)) as copy:
            if source.all("PRAGMA quick_check") != [("ok",)]:
                raise sqlite3.DatabaseError("it is damaged")
            vendors: bytes | None = source.all("SELECT vendors FROM backup")[0][0]
            source.raw.backup(copy.raw)
            copy.run("DROP TABLE backup")
    except (sqlite3.Error, IndexError) as error:
        raise BadInput(
            f"Cannot read {backup} as a backup: {error}.",
            "Use a file that `enclave broker backup` wrote.",
        ) from None
    return vendors


def forget_unsafe_state(db: Queries, master: MasterKeys) -> None:
    """A backup knows nothing of the nonces, leases, jobs and join tokens that were used since."""
    leases.void_challenges(db, master)
    db.run("DELETE FROM leases")
    db.run("DELETE FROM unclosed_leases")  # any may have closed, or been revoked, since
    db.run("DELETE FROM join_tokens")
    for (content,) in db.all("SELECT content FROM jobs WHERE begun_by IS NULL"):
        msgspec.json.decode(content, type=jobs.Job).cancel(db, master)
    orders.suspend_all(db)  # their budgets and checkpoints have gone back in time
    states.suspend_all(db)
