"""Work on a whole store: bringing it up to date, and copying it to or from a SQLite file.

Tables are found in SQLite's own catalogue, so a migration that adds one needs no change here.
"""

from collections.abc import Callable
from contextlib import aclosing
from itertools import chain
from typing import cast

from attest.broker.store import schema
from attest.broker.store.postgres.database import Database
from attest.broker.store.postgres.session import Session
from attest.broker.store.postgres.store import PostgresStore
from attest.broker.store.schema import MIGRATIONS, Queries, T
from attest.broker.store.sqlite import Connection
from attest.errors import BadInput


async def in_bulk(database: Database, work: Callable[[Session], T], *, write: bool = False) -> T:
    """One transaction, on a connection of its own and with no time limit to speak of."""
    async with aclosing(PostgresStore(database, bulk=True)) as store:
        return await (store.write if write else store.read)(lambda db: work(cast(Session, db)))


async def open_postgres(database: Database) -> PostgresStore:
    """Open the broker in a database, and migrate it if its format is old."""
    store = PostgresStore(database)
    try:
        if await store.read(_format) < len(schema.MIGRATIONS):
            await in_bulk(database, schema.upgrade, write=True)
    except BaseException:
        await store.aclose()
        raise
    return store


def holds_broker(db: Queries) -> bool:
    """Whether the database's current schema has a broker's tables."""
    # Not to_regclass, whose cache may not know of a table made while we waited for the lock.
    mine = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'settings'"
    return db.one(mine) is not None


def _format(db: Queries) -> int:
    if not holds_broker(db):
        raise BadInput(
            "The database holds no broker.",
            "Fill it with `enclave broker init`, `move` or `restore`, or correct its URL.",
        )
    return schema.stored_format(db)


def require_empty(db: Queries) -> None:
    """Raise BadInput if the database holds a broker."""
    if holds_broker(db):
        raise BadInput("The database already holds a broker.", "Use it, or name an empty one.")


def upload(source: Connection, target: Session) -> None:
    """Fill an empty database from a SQLite store of the current format."""
    require_empty(target)
    schema.migrate(target, 0)
    for table in _tables(source):
        target.run(f"DELETE FROM {table}")  # noqa: S608 (rows that a migration put there)
        target.load(table, source.raw.execute(f"SELECT * FROM {table}"))  # noqa: S608


def download(source: Session, target: Connection) -> None:
    """Fill an empty SQLite store. It keeps the source's format, so a backup needs no upgrade."""
    migrations = MIGRATIONS[: _format(source)]
    target.begin()
    for statement in chain(*migrations):
        target.run(statement)
    for table in _tables(target):
        marks = ", ".join("?" * len(target.all(f"PRAGMA table_info({table})")))
        target.run(f"DELETE FROM {table}")  # noqa: S608
        target.raw.executemany(f"INSERT INTO {table} VALUES ({marks})", source.dump(table))  # noqa: S608
    target.run("COMMIT")


def _tables(db: Connection) -> list[str]:
    """Quoted, in the order of their making."""
    rows = db.all(
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%' "
        "ORDER BY rowid"
    )
    return ['"{}"'.format(name.replace('"', '""')) for (name,) in rows]
