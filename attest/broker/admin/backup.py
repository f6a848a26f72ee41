"""Backups, of either store: one SQLite file with every secret still sealed, and no master key."""

import os
import sqlite3
import time
from contextlib import aclosing, closing
from pathlib import Path

from attest.base.files import replacing, write_whole
from attest.broker.core import Core
from attest.broker.folder import IDENTITY_FILE, VENDORS_FILE, local_actor, new_store, run_apart
from attest.broker.store import callers, upkeep
from attest.broker.store.encryption import MasterKeys
from attest.broker.store.location import find_store, named_database
from attest.broker.store.schema import Queries, upgrade
from attest.broker.store.sqlite import Connection, SqliteStore
from attest.errors import BadInput
from attest.identity import BrokerIdentity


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
                    upkeep.copy_store(source, copy)
                else:
                    from attest.broker.store.postgres.copying import download, in_bulk

                    run_apart(in_bulk(source, lambda db: download(db, copy)))
                upkeep.finish_backup(copy, folder / VENDORS_FILE)
    except sqlite3.Error as error:
        raise BadInput(f"Cannot back up to {output}: {error}.", "Check that it has room.") from None


async def restore(backup: Path, folder: Path) -> BrokerIdentity:
    """Make `folder`, which holds no store, the broker that `backup` was taken from."""
    with new_store(folder, named_database(folder)) as path:
        vendors = upkeep.unpack_backup(backup, path)

        def reopen(db: Queries) -> BrokerIdentity:
            upgrade(db)
            core = Core(store, db, MasterKeys(folder), time.time)
            upkeep.forget_unsafe_state(db, core.master)
            callers.distrust_after_restore(db, time.time())
            core.record(db, local_actor(), "restore", {})
            return core.identity

        async with aclosing(SqliteStore.open(path)) as store:
            identity = await store.write(reopen)
        if vendors:
            write_whole(folder / VENDORS_FILE, vendors, 0o600)
    write_whole(folder / IDENTITY_FILE, identity.to_json())
    return identity
