"""The relay's tables: lease tokens, spending, and the calls that go into a run's receipt."""

from typing import NamedTuple

from attest.broker.store.schema import Queries, Row


class Account(NamedTuple):
    """Whose spending of which secret is added up."""

    agent: str
    name: str
    holder: str  # a job's id, or else a measurement


def put_token(db: Queries, lease: str, name: str, digest: str) -> None:
    """Replace the lease's token for this secret."""
    db.put("relay_tokens", {"lease": lease, "name": name}, digest=digest)


def find_token(db: Queries, digest: str) -> Row | None:
    """The lease's id and the secret's name."""
    return db.one("SELECT lease, name FROM relay_tokens WHERE digest = ?", digest)


def spent(db: Queries, account: Account) -> tuple[int, int]:
    """The requests and the bytes that have been charged."""
    sql = "SELECT requests, bytes FROM relay_spending WHERE agent = ? AND name = ? AND holder = ?"
    row = db.one(sql, *account)
    return (row[0], row[1]) if row else (0, 0)


def charge(db: Queries, account: Account, requests: int, size: int) -> None:
    """A negative amount is a refund, which after a reset may exceed what is on the account."""
    before = spent(db, account)
    requests, size = max(0, before[0] + requests), max(0, before[1] + size)
    db.put("relay_spending", account._asdict(), requests=requests, bytes=size)


def all_spending(db: Queries) -> list[tuple[Account, int, int]]:
    """Each account, with its requests and bytes."""
    rows = db.all("SELECT * FROM relay_spending ORDER BY 1, 2, 3")
    return [(Account(*row[:3]), row[3], row[4]) for row in rows]


def reset(db: Queries, agent: str, name: str, holder: str | None) -> tuple[int, int]:
    """Forget a secret's accounts and job budgets, or one holder's. Return how many of each."""
    sql = "DELETE FROM {0} WHERE agent = ? AND name = ? AND {1} = COALESCE(?, {1})"
    accounts = db.run(sql.format("relay_spending", "holder"), agent, name, holder)
    return accounts, db.run(sql.format("job_budgets", "measurement"), agent, name, holder)


def note_job_budget(db: Queries, agent: str, name: str, code: str | None, since: float) -> None:
    """Remember when the measurement `code` first had a job's budget for the secret."""
    row = agent, name, code, since
    db.run("INSERT INTO job_budgets VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)


def had_job_budget(db: Queries, agent: str, name: str, code: str | None, by: float) -> bool:
    """Whether `note_job_budget` was called for this at or before the lease time `by`."""
    query = "SELECT 1 FROM job_budgets WHERE agent = ? AND name = ? AND measurement = ? "
    return bool(db.one(query + "AND since <= ?", agent, name, code, by))


def settled_calls(db: Queries, ledger: str) -> int | None:
    """How many ended calls this relay process has settled, if that is still known."""
    return db.value(int, "SELECT settled FROM relay_ledgers WHERE id = ?", ledger)


def put_settled_calls(db: Queries, ledger: str, count: int, now: float) -> None:
    """Store what `settled_calls` returns."""
    db.put("relay_ledgers", {"id": ledger}, settled=count, changed=now)


def note_call(db: Queries, lease: str, call: str, at: float, asked: str, done: str | None) -> None:
    """Keep a call for the receipt, unless its run has closed. `done` is None until it ends."""
    db.run(
        "INSERT INTO run_calls SELECT lease, ?, ?, ?, ? FROM runs "
        "WHERE lease = ? AND ending IS NULL",
        *(call, at, asked, done, lease),
    )


def settle_call(db: Queries, lease: str, call: str, done: str) -> None:
    """Add its outcome to a call that `note_call` kept."""
    db.run("UPDATE run_calls SET done = ? WHERE lease = ? AND id = ?", done, lease, call)
