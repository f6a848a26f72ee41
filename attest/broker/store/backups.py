"""A backup's file: a SQLite store with one more table, which holds the simulated vendors."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from attest.broker.store.encryption import MasterKeys
from attest.broker.store.jobs import Job
from attest.broker.store.leases import void_challenges
from attest.broker.store.schema import Queries, require_in_use
from attest.broker.store.sqlite import Connection
from attest.errors import BadInput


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
    void_challenges(db, master)
    db.run("DELETE FROM leases")
    db.run("DELETE FROM unclosed_leases")  # any may have closed, or been revoked, since
    db.run("DELETE FROM join_tokens")
    for (content,) in db.all("SELECT content FROM jobs WHERE begun_by IS NULL"):
        msgspec.json.decode(content, type=Job).cancel(db, master)
