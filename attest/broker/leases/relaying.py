"""Which secrets a lease may spend through the relay, and within which limits."""

from collections.abc import Sequence

from attest.base.net.relayed import RelayRule
from attest.broker.core import Core
from attest.broker.leases.budgets import Limits, budgets_of
from attest.broker.store import relay as tables
from attest.broker.store.leases import Lease
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy import Grant
from attest.policy.relaying import rules_of, token_secrets


def require_releasable(core: Core, db: Queries, agent: str, name: str) -> None:
    """Refuse a secret that any grant relays, even a grant that is not for this lease."""
    grants = core.settings(db).policy.grants
    if any(grant.agent == agent and name in grant.relay for grant in grants):
        raise Refused(
            "secret-relayed",
            f"The policy relays the secret {agent}/{name}, so it is never released.",
            "Give it `relay` in the manifest.",
        )


def rules_for(lease: Lease, grants: Sequence[Grant], name: str) -> list[RelayRule]:
    """The secret's rules in the grants that hold for the lease. Refuses if there is none."""
    rules = rules_of(grants, name)
    if not rules or name not in lease.facts.secrets:
        raise Refused(
            "secret-not-relayed",
            f"No grant relays the secret {lease.facts.agent}/{name} for this lease.",
            "Run `enclave broker allow BUNDLE`, or add `relay` to the grant.",
        )
    return rules


def job_limits(job: Limits, grants: Sequence[Grant], name: str) -> Limits:
    """A job's limits on one of its secrets."""
    requests, size, tokens = job
    if tokens is not None and name not in token_secrets([grant.relay for grant in grants]):
        tokens = None
    return requests, size, tokens


def note_job_budgets(db: Queries, lease: Lease, grants: Sequence[Grant]) -> None:
    """As a job begins, remember each secret for which its code now has a budget."""
    for name in {name for grant in grants for name in grant.relay}:
        rules = rules_of(grants, name)
        if budgets_of(rules, job_limits(lease.limits, grants, name)):
            facts = lease.facts
            tables.note_job_budget(db, facts.agent, name, facts.measurement, lease.since)


def require_no_budget_escaped(db: Queries, lease: Lease, name: str) -> None:
    """Refuse a later lease with no job, which may be a job's enclave that attested again."""
    agent, code = lease.facts.agent, lease.facts.measurement
    if lease.job is None and tables.had_job_budget(db, agent, name, code, lease.since):
        raise Refused(
            "job-required",
            f"This code has had a job's budget for {agent}/{name}, so it spends only with a job.",
            f"The owner makes one, or runs `enclave broker budgets --reset {agent}/{name}`.",
        )
