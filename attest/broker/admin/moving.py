"""Moving a broker from SQLite to PostgreSQL, so that the two are never both in use.

1. The SQLite store is marked. From then on it decides nothing, even in a broker that is running.
2. All of it is copied in one transaction, with the mark's value to show where it came from.
3. The mark is made final. Until then the command can be repeated, and picks up where it stopped.
"""

import fcntl
import os
from contextlib import aclosing, closing
from pathlib import Path

from attest.base.files import locked_folder
from attest.broker.core import Core
from attest.broker.folder import local_actor
from attest.broker.store.audit import count_entries
from attest.broker.store.encryption import MasterKeys
from attest.broker.store.location import URL_VARIABLE, named_database, store_path
from attest.broker.store.schema import MOVED, Queries, mark_changed, put_setting, setting, upgrade
from attest.broker.store.sqlite import Connection, SqliteStore
from attest.errors import BadInput, Problem

_FINAL = "done"
_ORIGIN = "moved-from"


async def move_to_postgres(folder: Path) -> int:
    """Leases, nonces and budgets come along, so agents run on. Return the audit log's length."""
    path = store_path(folder)
    try:  # of two at once, the loser would put the SQLite store back in use
        with locked_folder(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return await _move(folder, path)
    except BlockingIOError:
        raise BadInput(f"Another command is changing {folder}.", "Let it finish.") from None


async def _move(folder: Path, path: Path) -> int:
    if (database := named_database(folder)) is None:
        raise BadInput("No database is named.", f"Put an empty one's URL in {URL_VARIABLE}.")
    from attest.broker.store.postgres import copying
    from attest.broker.store.postgres.session import Session
    from attest.broker.store.postgres.store import CommitInDoubt

    def look(db: Queries) -> tuple[Core, str]:
        upgrade(db)
        if (earlier := setting(db, MOVED)) == _FINAL:
            raise BadInput(f"The broker in {folder} has moved already.", "Use its database.")
        return Core(store, db, MasterKeys(folder), store.clock), earlier

    def has_arrived(db: Queries) -> bool:
        if copying.holds_broker(db) and setting(db, _ORIGIN) == move:
            return True
        copying.require_empty(db)
        return False

    def copy(db: Session) -> None:
        if not has_arrived(db):
            with closing(Connection(path)) as source:
                source.begin()
                copying.upload(source, db)
            put_setting(db, _ORIGIN, move)
            _mark(db, "")
            core.record(db, local_actor(), "move", {})

    async with aclosing(SqliteStore.open(path)) as store:
        core, earlier = await store.write(look)
        move = earlier or os.urandom(8).hex()
        await copying.in_bulk(database, has_arrived)  # most mistakes show before anything stops
        await store.write(lambda db: _mark(db, move))
        try:
            await copying.in_bulk(database, copy, write=True)
        except Problem as problem:
            if earlier or isinstance(problem, CommitInDoubt):
                raise type(problem)(problem.cause, "Run this command again.") from None
            await store.write(lambda db: _mark(db, ""))
            raise
        await store.write(lambda db: _mark(db, _FINAL))
        return await store.read(count_entries)


def _mark(db: Queries, value: str) -> None:
    put_setting(db, MOVED, value)
    mark_changed(db)
