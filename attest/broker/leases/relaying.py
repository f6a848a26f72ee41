"""What the broker keeps for the relay: lease tokens, and how much of each budget is spent."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from attest.base.net.relayed import RelayRule
from attest.broker.core import Core, digest
from attest.broker.leases.records import Lease, lease_by_id
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy import Grant

TOKEN = re.compile("enclave-lease-[0-9a-f]{64}")

Limits = tuple[int | None, int | None]  # on requests, and on bytes
UNLIMITED: Limits = (None, None)
_LEDGER_KEPT = 7 * 86400.0  # seconds; longer than a relay can be cut off and still come back


def require_releasable(core: Core, db: Queries, agent: str, name: str) -> None:
    """Any grant that relays a secret keeps it in, even one that is not for this lease."""
    grants = core.settings(db).policy.grants
    if any(grant.agent == agent and name in grant.relay for grant in grants):
        raise Refused(
            "secret-relayed",
            f"The policy relays the secret {agent}/{name}, so it is never released.",
            "Give it `relay` in the manifest.",
        )


def rules_for(lease: Lease, grants: Sequence[Grant], name: str) -> list[RelayRule]:
    """From the grants that hold for the lease. There is at least one, or else a refusal."""
    rules = [grant.relay[name] for grant in grants if name in grant.relay]
    if not rules or name not in lease.facts.secrets:
        raise Refused(
            "secret-not-relayed",
            f"No grant relays the secret {lease.facts.agent}/{name} for this lease.",
            "Run `enclave broker allow BUNDLE`, or add `relay` to the grant.",
        )
    return rules


def issue_token(db: Queries, lease: Lease, name: str) -> str:
    """Random, so that it says nothing. It replaces the lease's last token for this secret."""
    token = f"enclave-lease-{os.urandom(32).hex()}"
    db.run(
        "INSERT INTO relay_tokens VALUES (?, ?, ?) "
        "ON CONFLICT (lease, name) DO UPDATE SET digest = excluded.digest",
        lease.id,
        name,
        digest(token),
    )
    return token


def holder_of(db: Queries, token: str) -> tuple[Lease, str]:
    """The lease, whatever its standing, and the secret's name."""
    row = db.one("SELECT lease, name FROM relay_tokens WHERE digest = ?", digest(token))
    if row is None:
        raise Refused("unknown-token", "This broker has issued no such lease token.")
    return lease_by_id(db, row[0]), row[1]


def sweep(db: Queries, now: float) -> None:
    db.run("DELETE FROM relay_ledgers WHERE changed < ?", now - _LEDGER_KEPT)
    db.run(
        "DELETE FROM relay_tokens WHERE NOT EXISTS "
        "(SELECT 1 FROM leases WHERE id = relay_tokens.lease)"
    )


class Account(NamedTuple):
    """Whose spending is added up."""

    agent: str
    name: str
    holder: str

    @classmethod
    def of(cls, lease: Lease, name: str) -> "Account":
        """Never the lease itself: code in an enclave can get a fresh one whenever it likes."""
        return cls(lease.facts.agent, name, lease.job or lease.facts.measurement or "")

    def spent(self, db: Queries) -> tuple[int, int]:
        """Requests and bytes."""
        row = db.one(
            "SELECT requests, bytes FROM relay_spending "
            "WHERE agent = ? AND name = ? AND holder = ?",
            *self,
        )
        return (row[0], row[1]) if row else (0, 0)

    def charge(self, db: Queries, requests: int, size: int) -> None:
        """A negative amount is a refund, which after a reset may exceed what is on the account."""
        before = self.spent(db)
        db.run(
            "INSERT INTO relay_spending VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent, name, holder) "
            "DO UPDATE SET requests = excluded.requests, bytes = excluded.bytes",
            *self,
            max(0, before[0] + requests),
            max(0, before[1] + size),
        )


def tightest(rules: Sequence[RelayRule], job: Limits = UNLIMITED) -> Limits:
    """A second grant, or a job, can lower the limits and never lift them."""
    every = [job, *((rule.max_requests, rule.max_bytes) for rule in rules)]
    return (
        min((requests for requests, _ in every if requests is not None), default=None),
        min((size for _, size in every if size is not None), default=None),
    )


def note_job_budgets(db: Queries, lease: Lease, grants: Sequence[Grant]) -> None:
    """As a job begins: remember each secret that its code may now spend only so much of."""
    for name in {name for grant in grants for name in grant.relay}:
        rules = [grant.relay[name] for grant in grants if name in grant.relay]
        if tightest(rules, lease.budget) != UNLIMITED:
            row = lease.facts.agent, name, lease.facts.measurement, lease.since
            db.run("INSERT INTO job_budgets VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)


def require_no_budget_escaped(db: Queries, lease: Lease, name: str) -> None:
    """A later lease of that code which names no job may be the job's own enclave again."""
    agent = lease.facts.agent
    if lease.job is None and db.one(
        "SELECT 1 FROM job_budgets WHERE agent = ? AND name = ? AND measurement = ? AND since <= ?",
        *(agent, name, lease.facts.measurement, lease.since),
    ):
        raise Refused(
            "job-required",
            f"This code has had a job's budget for {agent}/{name}, so it spends only with a job.",
            f"The owner makes one, or runs `enclave broker budgets --reset {agent}/{name}`.",
        )
