"""Seeing what relayed secrets have spent, and resetting that."""

from collections import defaultdict

import msgspec

from attest.broker.admin.base import AdminBase, changes_store, checked, reads_store
from attest.broker.leases.budgets import UNLIMITED, Budget, budgets_of, spent_under
from attest.broker.leases.relaying import job_limits
from attest.broker.store import spending
from attest.broker.store.jobs import find_job
from attest.broker.store.orders import find_order
from attest.broker.store.schema import Queries
from attest.broker.store.spending import Account, Tally, TallyKind
from attest.errors import BadInput
from attest.evidence.shapes import NAME
from attest.policy.relaying import rules_of


class ModelUse(msgspec.Struct, frozen=True):
    """What the calls of one model have been charged."""

    calls: int
    input_tokens: int
    output_tokens: int
    unreported_tokens: int  # the reserves of calls whose replies were cut, or reported no usage


class Spending(msgspec.Struct, frozen=True):
    """What one job or measurement has spent of one secret, under the limits of one period."""

    agent: str
    name: str
    holder: str  # a job's id, or else a measurement
    requests: int
    bytes: int  # with what is set aside for calls in progress
    max_requests: int | None
    max_bytes: int | None
    tokens: int = 0  # likewise
    max_tokens: int | None = None
    per: float | None = None  # seconds; the amounts above are then the current period's
    renews: float | None = None
    # Since the last reset. Of a holder's several periods, the first has these.
    models: dict[str, ModelUse] = {}
    tools: dict[str, int] = {}
    approved: dict[str, int] = {}  # by who decided
    denied: dict[str, int] = {}
    expired: int = 0


_Tallies = dict[TallyKind, dict[str, Tally]]


class BudgetAdmin(AdminBase):
    """What has been spent through the relay."""

    @reads_store
    def budgets(self, db: Queries) -> list[Spending]:
        """Every budget of which anything is spent."""
        tallies = defaultdict[Account, _Tallies](dict)
        for account, kind, subject, tally in spending.tallies(db):
            tallies[account].setdefault(kind, {})[subject] = tally
        return [
            self._spending(db, account, budget, tallies.pop(account, {}))
            for account in spending.accounts(db)
            for budget in self._budgets(db, account) or [Budget(None, UNLIMITED)]
        ]

    @changes_store
    def reset_budget(self, db: Queries, agent: str, name: str, holder: str | None = None) -> int:
        """Start a secret's budgets afresh, or one holder's. Return how many were reset."""
        agent, name = checked(NAME, agent, "agent"), checked(NAME, name, "name")
        holder = None if holder is None else checked(NAME, holder, "holder").lower()
        count, lifted = spending.reset(db, agent, name, holder)
        if not (count or lifted):
            raise BadInput("Nothing of that budget is spent.", "See `enclave broker budgets`.")
        self._record(db, "reset-budget", agent=agent, name=name, holder=holder)
        return count

    def _budgets(self, db: Queries, account: Account) -> list[Budget]:
        job, order = find_job(db, account.holder), find_order(db, account.holder)
        codes = set(order.measurements) if order else {job.measurement if job else account.holder}
        grants = [
            grant
            for grant in self.core.settings(db).policy.grants
            if grant.agent == account.agent
            and (grant.measurements is None or codes.intersection(grant.measurements))
        ]
        rules = rules_of(grants, account.name)
        terms = job or order
        own = (terms.max_requests, terms.max_bytes, terms.max_tokens) if terms else UNLIMITED
        return budgets_of(rules, job_limits(own, grants, account.name))

    def _spending(
        self, db: Queries, account: Account, budget: Budget, tallies: _Tallies
    ) -> Spending:
        def calls(kind: TallyKind) -> dict[str, int]:
            return {subject: tally.calls for subject, tally in tallies.get(kind, {}).items()}

        amounts, renews = spent_under(db, account, budget.per, self.core.clock())
        max_requests, max_bytes, max_tokens = budget.limits
        return Spending(
            *account,
            **amounts._asdict(),
            max_requests=max_requests,
            max_bytes=max_bytes,
            max_tokens=max_tokens,
            per=budget.per,
            renews=renews,
            models={name: ModelUse(*tally) for name, tally in tallies.get("model", {}).items()},
            tools=calls("tool"),
            approved=calls("approved"),
            denied=calls("denied"),
            expired=sum(calls("expired").values()),
        )
