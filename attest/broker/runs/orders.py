"""When a standing order may start another run."""

import math
from collections.abc import Mapping, Sequence

from attest.base.net.relayed import period_text
from attest.broker.core import Core
from attest.broker.leases.relaying import note_job_budgets
from attest.broker.store.leases import Lease
from attest.broker.store.orders import StandingOrder, live_leases, note_run, runs_of
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.tees import TEES
from attest.wire import kbs


def look(
    core: Core, db: Queries, order: StandingOrder, proven_key: Mapping[str, str] | None
) -> tuple[str | None, bool]:
    """The lease that this key began without hearing so, if any, and whether the order is full."""
    live = live_leases(db, order.id, core.lease_time(db))
    own = next((lease.id for lease in live if lease.key == proven_key), None)
    return own, len(live) >= order.max_leases


def begin(
    core: Core, db: Queries, order: StandingOrder, lease: Lease, replaces: Sequence[str]
) -> None:
    """Count a new lease, and end those that it replaces. Call it in the admitting transaction.

    `replaces` is the host's word, and need not be true: a lease that has ended can neither renew,
    spend nor checkpoint. But a run that goes on renewing is ended only from its own host, which
    could kill it anyway.
    """
    now = core.lease_time(db)
    _require_starts_left(db, order, now, 1)
    live = live_leases(db, order.id, now)
    overdue = [each.id for each in live if now > (each.due or each.expires)]
    own = [each.id for each in live if _share_a_host(each, lease)]
    ending, takes_over = {*replaces} & {*overdue, *own}, kbs.ANY_LEASE in replaces
    if takes_over and len(live) - len(ending) >= order.max_leases:
        # While another host has a lease, that may be the lost one, and this host's are healthy.
        lost = [*overdue, *(own if len(own) == len(live) else ())]
        ending.update([each for each in lost if each not in ending][:1])
    # This comes last, so that a run which is told to wait has passed every other check.
    if len(live) - len(ending) >= order.max_leases:
        if not takes_over:
            # The old build is stopped on this answer, and needs a start if the new one fails.
            _require_starts_left(db, order, now, min(2, order.max_starts))
        raise Refused(
            kbs.ORDER_FULL,
            f"The order has as many live leases as it may: {order.max_leases:,}.",
            "To change its build, use `enclave replace`. To wait, add --standby. "
            "If the other run's machine is lost, add --take-over, which ends its lease once it "
            "has missed a renewal.",
        )
    for each in live:
        if each.id in ending:
            each.end(db, now, "lease-replaced", "A new run of the order has taken its place.")
            about = {"lease": each.id, "job": order.id, "by": lease.id}
            core.record(db, f"agent:{order.agent}", "replace", about)
    note_run(db, order.id, lease)


def _share_a_host(one: Lease, other: Lease) -> bool:
    host, ppid = one.facts.host, one.facts.ppid
    is_one_machine = host is not None or TEES[one.facts.tee].verifier.is_one_machine(ppid or "")
    return is_one_machine and (host, ppid) == (other.facts.host, other.facts.ppid)


def _require_starts_left(db: Queries, order: StandingOrder, now: float, needed: int) -> None:
    too_many = order.max_starts - needed + 1
    starts = runs_of(db, order.id, too_many)
    if len(starts) == too_many and (wait := starts[-1].began + order.per - now) > 0:
        why = " It is full, and a handover needs two: one to go back." if needed > 1 else ""
        raise Refused(
            "order-start-rate",
            f"The order allows {order.max_starts:,} starts per {period_text(order.per)}.{why}",
            f"Try again in {math.ceil(wait):,} s, and find out why it keeps ending.",
        )


def take_budget(core: Core, db: Queries, lease: Lease, order: StandingOrder) -> None:
    """Hold a live lease to the order's changed budget."""
    lease.budget, lease.max_tokens = (order.max_requests, order.max_bytes), order.max_tokens
    lease.save(db)
    grants = core.settings(db).policy.grants
    note_job_budgets(db, lease, [grant for grant in grants if grant.agent == order.agent])
