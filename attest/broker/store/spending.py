"""What each account has spent through the relay: in all, in each period, and on what."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from attest.broker.store.schema import Queries, Row

MAX_NAMES = 256  # of models, and of tools, for one secret; the agent may choose them
OTHER = "(other)"  # stands for those beyond
LONGEST_CALL = 900.0  # seconds; an older reserve was probably left by a crash

TallyKind = Literal["model", "tool", "approved", "denied", "expired"]

_OF_ACCOUNT = "WHERE agent = ? AND name = ? AND holder = ?"


class Account(NamedTuple):
    """Whose spending of which secret is added up."""

    agent: str
    name: str
    holder: str  # a job's id, or else a measurement


class Amounts(NamedTuple):
    """What is spent, charged or, if negative, refunded."""

    requests: int = 0
    bytes: int = 0
    tokens: int = 0


class Tally(NamedTuple):
    """The calls of one model or tool, or the approvals that one person decided."""

    calls: int
    input_tokens: int = 0
    output_tokens: int = 0
    unreported_tokens: int = 0


def spent(db: Queries, account: Account) -> Amounts:
    """Since the last reset."""
    row = db.one(f"SELECT requests, bytes, tokens FROM relay_spending {_OF_ACCOUNT}", *account)  # noqa: S608
    return Amounts(*row or ())


def in_period(db: Queries, account: Account, per: float, now: float) -> tuple[Amounts, float]:
    """What is spent in the current period of this length, and when that began.

    A period begins with the first call after the last one has ended.
    """
    sql = f"SELECT began, requests, bytes, tokens FROM relay_periods {_OF_ACCOUNT} AND per = ?"  # noqa: S608
    row = db.one(sql, *account, per)
    return (Amounts(*row[1:]), row[0]) if row and now < row[0] + per else (Amounts(), now)


def charge(db: Queries, account: Account, amounts: Amounts) -> None:
    """After a reset, a refund may exceed what is on the account."""
    db.put("relay_spending", account._asdict(), **_sum(spent(db, account), amounts)._asdict())


def charge_periods(
    db: Queries, account: Account, amounts: Amounts, pers: Iterable[float], now: float, since: float
) -> None:
    """Charge a call that was admitted at `since`. It is refunded only in the period that paid."""
    for per in pers:
        before, began = in_period(db, account, per, now)
        due = amounts if began <= since else _sum(Amounts(), amounts)
        if any(due):
            key = {**account._asdict(), "per": per}
            db.put("relay_periods", key, began=began, **_sum(before, due)._asdict())


def note_reserve(db: Queries, account: Account, call: str, tokens: int, now: float) -> None:
    """Let every replica know that part of what is charged may yet come back."""
    db.run("INSERT INTO relay_reserves VALUES (?, ?, ?, ?, ?, ?)", *account, call, now, tokens)


def release_reserve(db: Queries, account: Account, call: str) -> bool:
    """False if a reset has forgotten it, so that there is nothing to refund."""
    return bool(db.run(f"DELETE FROM relay_reserves {_OF_ACCOUNT} AND id = ?", *account, call))  # noqa: S608


def reserved(db: Queries, account: Account, now: float) -> int:
    """The tokens that calls in progress have reserved, on any replica."""
    sql = f"SELECT SUM(tokens) FROM relay_reserves {_OF_ACCOUNT} AND admitted > ?"  # noqa: S608
    [(tokens,)] = db.all(sql, *account, now - LONGEST_CALL)
    return int(tokens or 0)


def accounts(db: Queries) -> list[Account]:
    """Every account that has been charged."""
    sql = "SELECT agent, name, holder FROM relay_spending ORDER BY 1, 2, 3"
    return [Account(*row) for row in db.all(sql)]


def reset(db: Queries, agent: str, name: str, holder: str | None) -> tuple[int, int]:
    """Forget a secret's accounts and job budgets, or one holder's. Return how many of each."""
    sql = "DELETE FROM {0} WHERE agent = ? AND name = ? AND {1} = COALESCE(?, {1})"
    count, *_ = (
        db.run(sql.format(table, "holder"), agent, name, holder)
        for table in ("relay_spending", "relay_periods", "relay_reserves", "relay_tallies")
    )
    return count, db.run(sql.format("job_budgets", "measurement"), agent, name, holder)


def add_tally(
    db: Queries, account: Account, kind: TallyKind, subject: str, more: Tally, *, trusted: bool
) -> None:
    """A `subject` is `trusted` if the owner chose it. Others are kept apart only up to a number."""
    names = "FROM relay_tallies WHERE agent = ? AND name = ? AND kind = ?"
    of_secret = account.agent, account.name, kind
    if not (trusted or db.one(f"SELECT 1 {names} AND subject = ? LIMIT 1", *of_secret, subject)):
        [(known,)] = db.all(f"SELECT COUNT(DISTINCT subject) {names}", *of_secret)
        subject = subject if known < MAX_NAMES else OTHER
    sums = ", ".join(f"{each} = relay_tallies.{each} + excluded.{each}" for each in Tally._fields)
    db.run(
        "INSERT INTO relay_tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "  # noqa: S608
        f"ON CONFLICT (agent, name, kind, subject, holder) DO UPDATE SET {sums}",
        *(*of_secret, subject, account.holder, *more),
    )


def tallies(db: Queries) -> list[tuple[Account, TallyKind, str, Tally]]:
    """Every account's tallies, each with its kind and subject."""
    rows = db.all("SELECT * FROM relay_tallies ORDER BY 1, 2, 3, 4")
    return [(Account(row[0], row[1], row[4]), row[2], row[3], Tally(*row[5:])) for row in rows]


def tallies_by_secret(db: Queries) -> list[Row]:
    """The agent, the secret, the kind and the subject, and then the fields of a `Tally`."""
    sums = ", ".join(f"SUM({each})" for each in Tally._fields)
    by = "agent, name, kind, subject"
    return db.all(f"SELECT {by}, {sums} FROM relay_tallies GROUP BY {by} ORDER BY {by}")  # noqa: S608


def _sum(before: Amounts, more: Amounts) -> Amounts:
    return Amounts(*(max(0, old + new) for old, new in zip(before, more, strict=True)))
