"""The limits on an account. Those of every rule and of the job apply together."""

from collections.abc import Sequence
from typing import NamedTuple

from attest.base.net.relayed import RelayRule, period_text
from attest.broker.store import spending
from attest.broker.store.schema import Queries
from attest.broker.store.spending import Account, Amounts
from attest.errors import Refused

Limits = tuple[int | None, int | None, int | None]  # on each of the Amounts
UNLIMITED: Limits = (None, None, None)


class Budget(NamedTuple):
    """The lowest limits among those that share a period."""

    per: float | None  # None if it never renews
    limits: Limits


class Room(NamedTuple):
    """How much of one amount is left, under the budget that leaves the least."""

    left: int
    limit: int
    budget: str  # in words
    renews_in: float | None  # seconds

    def refusal(self, account: Account, why: str = "", needed: int = 0) -> Refused:
        """The refusal of a call that needs more. `why` is a sentence on what it needs."""
        secret = f"{account.agent}/{account.name}"
        wait = "" if self.renews_in is None else f"It renews in {self.renews_in:,.0f} s. "
        remedy = f"{wait}The owner can raise it, or run `enclave broker budgets --reset {secret}`."
        return Refused(
            "budget-spent",
            f"The call would exceed the budget of {self.budget} for {secret}. {why}".rstrip(),
            remedy if needed <= self.limit else "Otherwise it needs a larger budget.",
        )


def budgets_of(rules: Sequence[RelayRule], job: Limits = UNLIMITED) -> list[Budget]:
    """One for each period, so that a second grant or a job can never raise a limit."""
    stated = [(rule.per, (rule.max_requests, rule.max_bytes, rule.max_tokens)) for rule in rules]
    lowest: dict[float | None, Limits] = {}
    for per, limits in [(None, job), *stated]:
        if limits != UNLIMITED:
            requests, size, tokens = map(_lower, lowest.get(per, UNLIMITED), limits)
            lowest[per] = requests, size, tokens
    return [Budget(*each) for each in lowest.items()]


def periods_of(budgets: Sequence[Budget]) -> list[float]:
    """The lengths of the periods in which spending must be counted."""
    return [budget.per for budget in budgets if budget.per]


def spent_under(
    db: Queries, account: Account, per: float | None, now: float
) -> tuple[Amounts, float | None]:
    """What counts against a budget of this period, and when that renews."""
    if per is None:
        return spending.spent(db, account), None
    amounts, began = spending.in_period(db, account, per, now)
    return amounts, began + per if any(amounts) else None


def room_in(
    db: Queries, account: Account, budgets: Sequence[Budget], now: float
) -> dict[str, Room]:
    """By the name of each of the Amounts that has a limit."""
    rooms: dict[str, Room] = {}
    for per, limits in budgets:
        amounts, renews = spent_under(db, account, per, now)
        for unit, used, limit in zip(Amounts._fields, amounts, limits, strict=True):
            if limit is not None and (unit not in rooms or limit - used < rooms[unit].left):
                words = f"{limit:,} {unit}{f' per {period_text(per)}' if per else ''}"
                rooms[unit] = Room(limit - used, limit, words, renews and renews - now)
    return rooms


def _lower(one: int | None, other: int | None) -> int | None:
    return min((limit for limit in (one, other) if limit is not None), default=None)
