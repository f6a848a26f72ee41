"""What the broker asks of a database, and the tables that it keeps there.

All that a decision rests on is in the store, so any number of processes can share one. The SQL is
the part that SQLite and PostgreSQL have in common, with `?` for parameters.
"""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import msgspec

from attest.errors import BadInput, Unavailable, other_format

T = TypeVar("T")
Row = tuple[Any, ...]

MOVED = "moved"  # the setting that retires a SQLite store
MAX_URL_BYTES = 4096  # of a database's URL


class Queries(ABC):
    """One transaction. Only this package passes it SQL."""

    def start_afresh(self) -> None:
        # A cache for this transaction. If work is rolled back, so is what it put here.
        self.notes: dict[str, Any] = {}
        self._finishers: dict[Callable[[Queries], None], None] = {}  # an ordered set

    def before_commit(self, finish: Callable[["Queries"], None]) -> None:
        """Call `finish` once, last in this transaction, however often it is asked for."""
        self._finishers[finish] = None

    def prepare_commit(self) -> None:
        for finish in self._finishers:
            finish(self)

    @abstractmethod
    def run(self, sql: str, *parameters: object) -> int:
        """Return the number of rows changed."""

    @abstractmethod
    def all(self, sql: str, *parameters: object) -> list[Row]:
        """Every row."""

    def one(self, sql: str, *parameters: object) -> Row | None:
        """The first row, if there is one."""
        return next(iter(self.all(sql, *parameters)), None)

    def value(self, convert: Callable[[Any], T], sql: str, *parameters: object) -> T | None:
        """The first row's first column, converted, unless there is no row or it is NULL."""
        row = self.one(sql, *parameters)
        return convert(row[0]) if row and row[0] is not None else None

    def put(self, table: str, key: Mapping[str, object], **values: object) -> None:
        """Insert the row that has this primary key or, if it exists, replace its values."""
        self.run(_upsert(table, tuple(key), tuple(values)), *key.values(), *values.values())


@functools.cache
def _upsert(table: str, key: tuple[str, ...], values: tuple[str, ...]) -> str:
    columns, marks = ", ".join(key + values), ", ".join("?" * len(key + values))
    changes = ", ".join(f"{name} = excluded.{name}" for name in values)
    insert = f"INSERT INTO {table} ({columns}) VALUES ({marks})"  # noqa: S608 (our own names)
    return f"{insert} ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}"


class Store(Protocol):
    """Work runs on the event loop. Other work may run while it waits for a statement."""

    def clock(self) -> float:
        """The time, as every process that shares the store has it."""

    async def read(self, work: Callable[[Queries], T]) -> T:
        """Run `work` on one snapshot, which holds every write that has returned."""

    async def write(self, work: Callable[[Queries], T]) -> T:
        """Run `work` as if alone, and return once it is durable. If it raises, undo it.

        After Unavailable, the write may have been made all the same.
        """

    async def aclose(self) -> None:
        """Finish the work that is queued, and disconnect."""


# Entry N takes a store from format N to N + 1. Add entries; never change one that has shipped.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
        # Everything that the master key protects, so that rotation cannot miss any of it.
        "CREATE TABLE sealed (label TEXT PRIMARY KEY, value BYTEA NOT NULL)",
        """CREATE TABLE policies (version BIGINT PRIMARY KEY, content TEXT NOT NULL,
            author TEXT NOT NULL, created DOUBLE PRECISION NOT NULL)""",
        """CREATE TABLE secrets (agent TEXT, name TEXT, version BIGINT NOT NULL,
            changed DOUBLE PRECISION NOT NULL, present INTEGER NOT NULL,
            PRIMARY KEY (agent, name))""",
        """CREATE TABLE token_keys (id TEXT PRIMARY KEY, jwk TEXT NOT NULL,
            published_until DOUBLE PRECISION)""",
        """CREATE TABLE credentials (name TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE,
            read_only INTEGER NOT NULL, created DOUBLE PRECISION NOT NULL)""",
        """CREATE TABLE join_tokens (digest TEXT PRIMARY KEY, uses BIGINT NOT NULL, host TEXT,
            expires DOUBLE PRECISION NOT NULL)""",
        "CREATE TABLE tpm_roots (digest TEXT PRIMARY KEY, certificate BYTEA NOT NULL)",
        """CREATE TABLE hosts (name TEXT PRIMARY KEY, ek TEXT NOT NULL UNIQUE,
            ak TEXT NOT NULL UNIQUE, ppid TEXT, approved INTEGER NOT NULL,
            enrolled DOUBLE PRECISION NOT NULL)""",
        "CREATE INDEX hosts_by_ppid ON hosts (ppid)",
        "CREATE TABLE collateral (name TEXT PRIMARY KEY, value BYTEA NOT NULL)",
        "CREATE TABLE burnt (nonce TEXT PRIMARY KEY, expires DOUBLE PRECISION NOT NULL)",
        """CREATE TABLE leases (id TEXT PRIMARY KEY, session TEXT NOT NULL UNIQUE,
            agent TEXT NOT NULL, live_until DOUBLE PRECISION NOT NULL, content TEXT NOT NULL)""",
        "CREATE INDEX leases_by_agent ON leases (agent, live_until)",
        """CREATE TABLE revocations (kind TEXT, subject TEXT, reason TEXT NOT NULL,
            created DOUBLE PRECISION NOT NULL, PRIMARY KEY (kind, subject))""",
        "CREATE TABLE audit (number BIGINT PRIMARY KEY, record TEXT NOT NULL, hash TEXT NOT NULL)",
    ),
    (
        "CREATE TABLE samples (platform TEXT PRIMARY KEY, quote BYTEA NOT NULL)",
        "DELETE FROM leases",  # they kept no quote to appraise again
        "ALTER TABLE leases ADD COLUMN platform TEXT NOT NULL DEFAULT ''",
    ),
    (
        """CREATE TABLE relay_tokens (lease TEXT, name TEXT, digest TEXT NOT NULL UNIQUE,
            PRIMARY KEY (lease, name))""",
        """CREATE TABLE relay_spending (agent TEXT, name TEXT, holder TEXT,
            requests BIGINT NOT NULL, bytes BIGINT NOT NULL, PRIMARY KEY (agent, name, holder))""",
    ),
    (
        """CREATE TABLE relay_ledgers (id TEXT PRIMARY KEY, settled BIGINT NOT NULL,
            changed DOUBLE PRECISION NOT NULL)""",
        "CREATE INDEX leases_by_end ON leases (live_until)",
        "CREATE INDEX leases_by_platform ON leases (platform)",
        "CREATE INDEX burnt_by_expiry ON burnt (expires)",
    ),
    (
        """CREATE TABLE jobs (id TEXT PRIMARY KEY, created DOUBLE PRECISION NOT NULL,
            begun_by TEXT, keys_until DOUBLE PRECISION, content TEXT NOT NULL)""",
        "CREATE INDEX jobs_with_keys ON jobs (keys_until) WHERE keys_until IS NOT NULL",
        """CREATE TABLE job_budgets (agent TEXT, name TEXT, measurement TEXT,
            since DOUBLE PRECISION NOT NULL, PRIMARY KEY (agent, name, measurement))""",
        """CREATE TABLE runs (lease TEXT PRIMARY KEY, opening TEXT NOT NULL, ending TEXT,
            countersignature TEXT)""",
        """CREATE TABLE run_calls (lease TEXT, id TEXT, began DOUBLE PRECISION NOT NULL,
            asked TEXT NOT NULL, done TEXT, PRIMARY KEY (lease, id))""",
        "CREATE TABLE shared (digest TEXT PRIMARY KEY, value BYTEA NOT NULL)",
    ),
    (
        "CREATE TABLE confirmed_platforms (ppid TEXT PRIMARY KEY, why TEXT NOT NULL)",
        """CREATE TABLE waiting_platforms (ppid TEXT PRIMARY KEY, agent TEXT NOT NULL, host TEXT,
            seen DOUBLE PRECISION NOT NULL)""",
        """CREATE TABLE lowered_ratings (ppid TEXT, agent TEXT, facts TEXT NOT NULL,
            PRIMARY KEY (ppid, agent))""",
    ),
    ("CREATE TABLE unclosed_leases (id TEXT PRIMARY KEY, content TEXT NOT NULL)",),
    (
        "ALTER TABLE relay_spending ADD COLUMN tokens BIGINT NOT NULL DEFAULT 0",
        """CREATE TABLE relay_periods (agent TEXT, name TEXT, holder TEXT, per DOUBLE PRECISION,
            began DOUBLE PRECISION NOT NULL, requests BIGINT NOT NULL, bytes BIGINT NOT NULL,
            tokens BIGINT NOT NULL, PRIMARY KEY (agent, name, holder, per))""",
        """CREATE TABLE relay_reserves (agent TEXT, name TEXT, holder TEXT, id TEXT,
            admitted DOUBLE PRECISION NOT NULL, tokens BIGINT NOT NULL,
            PRIMARY KEY (agent, name, holder, id))""",
        "CREATE INDEX relay_reserves_by_age ON relay_reserves (admitted)",
        """CREATE TABLE relay_tallies (agent TEXT, name TEXT, kind TEXT, subject TEXT, holder TEXT,
            calls BIGINT NOT NULL, input_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL,
            unreported_tokens BIGINT NOT NULL, PRIMARY KEY (agent, name, kind, subject, holder))""",
        # What each call bought, in columns, so that a receipt can total any number of calls.
        "ALTER TABLE run_calls ADD COLUMN secret TEXT",
        "ALTER TABLE run_calls ADD COLUMN kind TEXT",
        "ALTER TABLE run_calls ADD COLUMN subject TEXT",
        "ALTER TABLE run_calls ADD COLUMN input_tokens BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE run_calls ADD COLUMN output_tokens BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE run_calls ADD COLUMN unreported_tokens BIGINT NOT NULL DEFAULT 0",
        """CREATE TABLE approvals (id TEXT PRIMARY KEY, lease TEXT NOT NULL, fingerprint TEXT,
            created DOUBLE PRECISION NOT NULL, is_open INTEGER NOT NULL,
            announce_at DOUBLE PRECISION, content TEXT NOT NULL)""",
        "CREATE UNIQUE INDEX approvals_by_request ON approvals (lease, fingerprint)",
        "CREATE INDEX approvals_by_state ON approvals (is_open)",
    ),
    (
        """CREATE TABLE orders (id TEXT PRIMARY KEY, created DOUBLE PRECISION NOT NULL,
            keys_until DOUBLE PRECISION, content TEXT NOT NULL)""",
        """CREATE TABLE order_runs (lease TEXT PRIMARY KEY, order_id TEXT NOT NULL,
            measurement TEXT NOT NULL, began DOUBLE PRECISION NOT NULL)""",
        "CREATE INDEX order_runs_by_order ON order_runs (order_id, began)",
    ),
    (
        """CREATE TABLE clients (number BIGINT PRIMARY KEY, name TEXT NOT NULL,
            created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION NOT NULL,
            revoked DOUBLE PRECISION)""",
        "CREATE INDEX clients_by_name ON clients (name)",
        """CREATE TABLE certified (lease TEXT PRIMARY KEY, number BIGINT NOT NULL,
            tls_key TEXT NOT NULL, terms TEXT NOT NULL)""",
    ),
    (
        """CREATE TABLE states (id TEXT PRIMARY KEY, has_key INTEGER NOT NULL,
            content TEXT NOT NULL)""",
        "CREATE INDEX states_with_keys ON states (has_key) WHERE has_key = 1",
        "CREATE TABLE successors (job TEXT PRIMARY KEY, state TEXT NOT NULL)",
    ),
    (
        # What is left of a long run's calls that its receipt does not list.
        """CREATE TABLE run_totals (lease TEXT, secret TEXT, kind TEXT, subject TEXT,
            calls BIGINT NOT NULL, input_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL,
            unreported_tokens BIGINT NOT NULL, PRIMARY KEY (lease, secret, kind, subject))""",
    ),
)


def json_text(value: object) -> str:
    """JSON for a TEXT column."""
    return msgspec.json.encode(value).decode()


def setting(db: Queries, name: str) -> str:
    """A setting's value, or "" if it has none."""
    return db.value(str, "SELECT value FROM settings WHERE name = ?", name) or ""


def put_setting(db: Queries, name: str, value: str) -> None:
    """Set a setting, in place of any earlier value."""
    db.put("settings", {"name": name}, value=value)


def mark_changed(db: Queries, name: str = "revision") -> None:
    """Make every process read its settings again."""
    db.notes.pop("revision", None)
    # Random, because a counter that was rolled back would come round again with other contents.
    for marker in {name, "revision"}:
        put_setting(db, marker, os.urandom(8).hex())


def require_in_use(db: Queries) -> None:
    """Raise Unavailable for a retired or newer store, so that agents try another replica."""
    if setting(db, MOVED):
        raise Unavailable(
            "The broker's store has moved to PostgreSQL.",
            "Name its database in ENCLAVE_STORE_URL, or repeat a `move` that did not finish.",
        )
    try:
        stored_format(db)
    except BadInput as newer:
        raise Unavailable(newer.cause, newer.remedy) from None


def stored_format(db: Queries) -> int:
    """How many migrations the store has had. Raises BadInput if a newer release made it."""
    found = int(setting(db, "format"))
    if found > len(MIGRATIONS):
        raise other_format("The broker's store", found, f"up to {len(MIGRATIONS)}")
    return found


def migrate(db: Queries, start: int) -> None:
    """Apply the migrations that follow format `start`."""
    for statements in MIGRATIONS[start:]:
        for statement in statements:
            db.run(statement)
    put_setting(db, "format", str(len(MIGRATIONS)))
    mark_changed(db)  # so that a replica of an older release notices


def is_outdated(db: Queries) -> bool:
    """Whether the store lacks a migration."""
    return stored_format(db) < len(MIGRATIONS)


def upgrade(db: Queries) -> None:
    """Of processes that start together, the first to write migrates, and the rest find it done."""
    if is_outdated(db):
        migrate(db, stored_format(db))
