"""The relay's tables: lease tokens, job budgets, and the calls that go into a run's receipt."""

import operator
from typing import NamedTuple

from attest.broker.store.schema import Queries, Row

FOLD_AFTER = 4000  # rows of one run
KEPT_CALLS = 1000  # as many as a receipt lists

_CALL_TABLES = {"run_calls": "1", "run_totals": "calls"}  # and how many calls a row stands for
_COUNTS = "input_tokens", "output_tokens", "unreported_tokens"
_TOKENS, _SUMS = ", ".join(_COUNTS), ", ".join(f"SUM({each})" for each in _COUNTS)
REFUSED = '%"refusal":"%'  # matches the `done` of a call that was refused or cut


class Bought(NamedTuple):
    """What a call bought, for the totals in its run's receipt."""

    secret: str | None = None
    kind: str | None = None  # "model" or "tool"
    subject: str | None = None  # its name
    input_tokens: int = 0
    output_tokens: int = 0
    unreported_tokens: int = 0


def put_token(db: Queries, lease: str, name: str, digest: str) -> None:
    """Replace the lease's token for this secret."""
    db.put("relay_tokens", {"lease": lease, "name": name}, digest=digest)


def find_token(db: Queries, digest: str) -> Row | None:
    """The lease's id and the secret's name."""
    return db.one("SELECT lease, name FROM relay_tokens WHERE digest = ?", digest)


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


def note_call(
    db: Queries, lease: str, call: str, at: float, asked: str, done: str | None, bought: Bought
) -> None:
    """Keep a call for the receipt, unless its run has closed. `done` is None until it ends."""
    db.run(
        "INSERT INTO run_calls SELECT lease, ?, ?, ?, ?, ?, ?, ?, ?, ?, ? FROM runs "
        "WHERE lease = ? AND ending IS NULL",
        *(call, at, asked, done, *bought, lease),
    )


def settle_call(db: Queries, lease: str, call: str, done: str, bought: Bought) -> None:
    """Add its outcome to a call that `note_call` kept."""
    db.run(
        "UPDATE run_calls SET done = ?, secret = ?, kind = ?, subject = ?, input_tokens = ?, "
        "output_tokens = ?, unreported_tokens = ? WHERE lease = ? AND id = ?",
        *(done, *bought, lease, call),
    )


def fold_long_runs(db: Queries, lease_time: float) -> None:
    """Keep only the totals of calls that no receipt lists, so that none has millions to add up.

    A run's first calls stay, and so do its first refused ones. The audit log has them all.
    """
    has_many = "SELECT 1 FROM run_calls WHERE lease = leases.id LIMIT 1 OFFSET ?"
    long_runs = f"SELECT id FROM leases WHERE live_until > ? AND ({has_many}) = 1"  # noqa: S608
    names = ", ".join(f"COALESCE({each}, '')" for each in ("secret", "kind", "subject"))
    added = ", ".join(f"{n} = run_totals.{n} + excluded.{n}" for n in ("calls", *_COUNTS))
    for (lease,) in db.all(long_runs, lease_time, FOLD_AFTER):
        for like in ("LIKE", "NOT LIKE"):  # neither holds for a call in progress
            ended = f"FROM run_calls WHERE lease = ? AND done {like} ?"
            sql = f"SELECT began {ended} ORDER BY began LIMIT 1 OFFSET ?"
            if (last_kept := db.value(float, sql, lease, REFUSED, KEPT_CALLS - 1)) is not None:
                later, values = f"{ended} AND began > ?", (lease, REFUSED, last_kept)
                db.run(
                    f"INSERT INTO run_totals SELECT lease, {names}, COUNT(*), {_SUMS} {later} "
                    f"GROUP BY lease, {names} ON CONFLICT (lease, secret, kind, subject) "
                    f"DO UPDATE SET {added}",
                    *values,
                )
                db.run(f"DELETE {later}", *values)


def totals_of(db: Queries, lease: str, kind: str, names: int) -> list[Row]:
    """A run's calls of models, or of tools: secret, name, calls, and the three counts of tokens.

    Only the `names` that were used most get rows. The rest of each secret's have the name None.
    """
    part = "SELECT secret, subject, {0} AS calls, {1} FROM {2} WHERE lease = ? AND kind = ?"
    parts = (part.format(calls, _TOKENS, table) for table, calls in _CALL_TABLES.items())
    source, wanted = f"({' UNION ALL '.join(parts)}) AS each_call", (lease, kind) * 2
    select = f"SELECT {{0}}, SUM(calls), {_SUMS} FROM {source} GROUP BY {{0}} "  # noqa: S608
    rest = {row[0]: row[1:] for row in db.all(select.format("secret") + "ORDER BY 1", *wanted)}
    most_used = select.format("secret, subject") + "ORDER BY 3 DESC, 1, 2 LIMIT ?"
    named = db.all(most_used, *wanted, names)
    for secret, _, *counts in named:
        rest[secret] = tuple(map(operator.sub, rest[secret], counts))
    return [*named, *((secret, None, *counts) for secret, counts in rest.items() if counts[0])]
