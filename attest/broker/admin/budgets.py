"""What has been spent through the relay."""

import msgspec

from attest.broker.admin.base import AdminBase, changes, checked, reads
from attest.broker.leases.relaying import UNLIMITED, Limits, tightest
from attest.broker.store import relay as tables
from attest.broker.store.jobs import find_job
from attest.broker.store.schema import Queries
from attest.errors import BadInput
from attest.evidence.shapes import NAME


class Spending(msgspec.Struct, frozen=True):
    """What one job or measurement has spent of one secret, and its limits."""

    agent: str
    name: str
    holder: str  # a job's id, or else a measurement
    requests: int
    bytes: int  # with what is set aside for calls in progress
    max_requests: int | None
    max_bytes: int | None


class BudgetAdmin(AdminBase):
    """The owner's commands for the relay's budgets."""

    @reads
    async def budgets(self) -> list[Spending]:
        """Every budget of which anything is spent."""

        def read(db: Queries) -> list[Spending]:
            return [
                Spending(*account, requests, size, *self._limits(db, account))
                for account, requests, size in tables.all_spending(db)
            ]

        return await self.core.store.read(read)

    @changes
    async def reset_budget(self, agent: str, name: str, holder: str | None = None) -> int:
        """Start a secret's budgets afresh, or one holder's. Return how many were reset."""
        agent, name = checked(NAME, agent, "agent"), checked(NAME, name, "name")
        holder = None if holder is None else checked(NAME, holder, "holder").lower()

        def reset(db: Queries) -> int:
            count, lifted = tables.reset(db, agent, name, holder)
            if not (count or lifted):
                raise BadInput("Nothing of that budget is spent.", "See `enclave broker budgets`.")
            self._record(db, "reset-budget", agent=agent, name=name, holder=holder)
            return count

        return await self.core.store.write(reset)

    def _limits(self, db: Queries, account: tables.Account) -> Limits:
        code, own = account.holder, UNLIMITED
        if job := find_job(db, account.holder):
            code, own = job.measurement or "", (job.max_requests, job.max_bytes)
        return tightest(
            [
                grant.relay[account.name]
                for grant in self.core.settings(db).policy.grants
                if grant.agent == account.agent
                and account.name in grant.relay
                and (grant.measurements is None or code in grant.measurements)
            ],
            own,
        )
