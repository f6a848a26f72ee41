"""Which store a broker has: PostgreSQL if the owner gives a URL, or else SQLite in its folder."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from attest.base.files import read_text
from attest.broker.store.schema import MAX_URL_BYTES, MOVED, setting
from attest.broker.store.sqlite import Connection
from attest.errors import BadInput, Unavailable

if TYPE_CHECKING:
    from attest.broker.store.postgres.database import Database

URL_VARIABLE = "ENCLAVE_STORE_URL"
FILE_VARIABLE = "ENCLAVE_STORE_URL_FILE"
URL_FILE = "store.url"
STORE_FILE = "store.db"


def named_database(folder: Path, *, own: bool = False) -> "Database | None":
    """With `own`, ignore the environment. No flag takes a URL, for it may hold a password."""
    environment = {} if own else os.environ
    path = environment.get(FILE_VARIABLE) or folder / URL_FILE
    if url := environment.get(URL_VARIABLE):
        source = URL_VARIABLE
    elif environment.get(FILE_VARIABLE) or os.path.lexists(path):
        if "://" in str(path):  # the error for a missing file would quote it
            raise BadInput(f"{FILE_VARIABLE} holds a URL, not a path.", f"Use {URL_VARIABLE}.")
        source = str(path)
        url = read_text(Path(path), MAX_URL_BYTES, "the store's URL")
    else:
        return None
    try:
        from attest.broker.store.postgres.database import Database
    except ImportError as error:
        raise Unavailable(
            f"{source} names a PostgreSQL store, but {error.name or 'psycopg'} cannot be loaded.",
            "Install enclave-runner[postgres].",
        ) from None
    return Database(url.strip(), source)


def find_store(folder: Path, *, own: bool = False) -> "Path | Database":
    """The SQLite file or the database of the broker in `folder`."""
    database = named_database(folder, own=own)
    if database is None:
        return store_path(folder)
    # To pick one would let an owner revoke at a broker that no host is using.
    if os.path.exists(folder / STORE_FILE) and not _has_moved(folder / STORE_FILE):
        raise BadInput(
            f"{folder} holds a SQLite broker, and {database.source} names a PostgreSQL one.",
            "Run `enclave broker move`, unset the URL, or name another folder with --dir.",
        )
    return database


def store_path(folder: Path) -> Path:
    """The SQLite file in `folder`, or BadInput if there is none."""
    if not os.path.isfile(folder / STORE_FILE):
        raise BadInput(
            f"There is no broker in {folder}.",
            f"Make one with `enclave broker init`, name its folder with --dir, "
            f"or name its database in {URL_VARIABLE}.",
        )
    return folder / STORE_FILE


def _has_moved(path: Path) -> bool:
    with suppress(sqlite3.Error), closing(Connection(path)) as db:
        return bool(setting(db, MOVED))
    return False
