"""Backups, of either store: one SQLite file with every secret still sealed, and no master key."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from attest.base.files import replacing, write_whole
from attest.broker.attestation import challenges
from attest.broker.core import Core
from attest.broker.folder import IDENTITY_FILE, VENDORS_FILE, local_actor, new_store, run_apart
from attest.broker.runs import jobs
from attest.broker.store.encryption import MasterKeys
from attest.broker.store.location import find_store, named_database
from attest.broker.store.schema import Queries, require_in_use, upgrade
from attest.broker.store.sqlite import Connection, SqliteStore
from attest.errors import BadInput
from attest.identity import BrokerIdentity

__all__ = ["back_up", "restore"]


def back_up(folder: Path, output: Path) -> None:
    """Copy the store as of one instant. The broker may be serving."""
    source = find_store(folder)
    if output.exists():
        raise BadInput(f"{output} exists.", "Choose a new name, so that no backup is lost.")
    try:
        with replacing(output, 0o600, named=True) as file:
            partial = Path(os.readlink(f"/proc/self/fd/{file.fileno()}"))
            with closing(Connection(partial)) as copy:
                if isinstance(source, Path):
                    with closing(Connection(source)) as store:
                        require_in_use(store)
                        store.raw.backup(copy.raw)
                else:
                    from attest.broker.store.postgres.copying import download, in_bulk

                    run_apart(in_bulk(source, lambda db: download(db, copy)))
                copy.all("PRAGMA journal_mode=DELETE")  # so that it is one file, readable anywhere
                copy.run("CREATE TABLE backup (vendors BYTEA)")
                vendors = folder / VENDORS_FILE
                content = vendors.read_bytes() if os.path.exists(vendors) else None
                copy.run("INSERT INTO backup VALUES (?)", content)
    except sqlite3.Error as error:
        raise BadInput(f"Cannot back up to {output}: {error}.", "Check that it has room.") from None


async def restore(backup: Path, folder: Path) -> BrokerIdentity:
    """Make `folder`, which holds no store, the broker that `backup` was taken from."""
    with new_store(folder, named_database(folder)) as path:
        vendors = _unpack(backup, path)
        store = SqliteStore.open(path)

        def reopen(db: Queries) -> BrokerIdentity:
            upgrade(db)
            core = Core(store, db, MasterKeys(folder), time.time)
            # The backup knows nothing of the nonces, leases, jobs and join tokens spent since.
            challenges.void_all(db, core.master)
            db.run("DELETE FROM leases")
            db.run("DELETE FROM unclosed_leases")  # any may have closed, or been revoked, since
            db.run("DELETE FROM join_tokens")
            jobs.cancel_unbegun(core, db)
            core.record(db, local_actor(), "restore", {})
            return core.identity

        try:
            identity = await store.write(reopen)
        finally:
            await store.close()
        if vendors:
            write_whole(folder / VENDORS_FILE, vendors, 0o600)
    write_whole(folder / IDENTITY_FILE, identity.to_json())
    return identity


def _unpack(backup: Path, path: Path) -> bytes | None:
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
