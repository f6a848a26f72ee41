"""The relay's tables: lease tokens, job budgets, and the calls that go into a run's receipt."""

import operator
from typing import NamedTuple

from attest.broker.store.schema import Queries, Row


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


def totals_of(db: Queries, lease: str, kind: str, names: int) -> list[Row]:
    """A run's calls of models, or of tools: secret, name, calls, and the three counts of tokens.

    Only the `names` that were used most get rows. The rest of each secret's have the name None.
    """
    sums = "COUNT(*), SUM(input_tokens), SUM(output_tokens), SUM(unreported_tokens)"
    select = f"SELECT {{0}}, {sums} FROM run_calls WHERE lease = ? AND kind = ? GROUP BY {{0}} "  # noqa: S608
    rest = {row[0]: row[1:] for row in db.all(select.format("secret") + "ORDER BY 1", lease, kind)}
    most_used = select.format("secret, subject") + "ORDER BY 3 DESC, 1, 2 LIMIT ?"
    named = db.all(most_used, lease, kind, names)
    for secret, _, *counts in named:
        rest[secret] = tuple(map(operator.sub, rest[secret], counts))
    return [*named, *((secret, None, *counts) for secret, counts in rest.items() if counts[0])]
