"""Which of an agent's callers, and of the services that it calls, are in good standing.

An answer shuts out every peer numbered up to its `newest`, but for those that it lists. A list of
the revoked would miss those that the store has swept away, or lost in a restore.
"""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple
from weakref import WeakKeyDictionary

from attest.broker.core import Core
from attest.broker.leases.holders import require_standing
from attest.broker.store import callers
from attest.broker.store.callers import LiveLease
from attest.broker.store.leases import Lease, lease_by_id
from attest.broker.store.orders import find_order
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy.services import ServiceTerms

MAX_STANDING = 16384  # in each list of an answer; any more peers are shut out
VERDICT_SECONDS = 60.0

_BATCH = 64  # leases judged before other requests get a turn
_NOTHING = ServiceTerms.of(())


class _Verdict(NamedTuple):
    """What one lease may do. Every agent that lists the lease shares it."""

    revision: str  # of the settings, which hold the policy
    terms: ServiceTerms
    until: float


class _Verdicts(dict[LiveLease, _Verdict]):
    """A renewal changes a lease's key here, and a revocation ends the lease."""

    swept = 0.0


_VERDICTS: WeakKeyDictionary[Core, _Verdicts] = WeakKeyDictionary()


async def standing_of_peers(core: Core, agent: str, terms: ServiceTerms) -> dict[str, object]:
    """The members of a certification that say who is shut out."""
    if not core.knows_every_caller:  # no number means anything, so only names and grants count
        return {"newest": 0, "good_callers": [], "good_services": []}

    def named(kind: str) -> list[str]:
        return [each.removeprefix(kind) for each in terms.callers if each.startswith(kind)]

    def look(db: Queries) -> tuple[int, str, list[int], list[LiveLease], list[LiveLease]]:
        newest, now = callers.newest_number(db), core.lease_time(db)
        # Clients come first, so that no crowd of leases pushes them out.
        clients = callers.admitted_clients(db, named("client:"), core.clock())[:MAX_STANDING]
        calling = _in_turn(db, named("agent:"), now, MAX_STANDING - len(clients))
        called = _in_turn(db, terms.calls, now, MAX_STANDING)
        return newest, core.settings(db).revision, clients, calling, called

    newest, revision, clients, calling, called = await core.store.read(look)
    theirs = await _terms_of(core, revision, [*calling, *called])
    agents = (lease.number for lease in calling if agent in theirs[lease].calls)
    return {
        "newest": newest,
        "good_callers": [*clients, *agents],
        "good_services": [lease.number for lease in called if theirs[lease].serves],
    }


def order_ends(db: Queries, lease: Lease) -> float:
    """When the lease's standing order expires, if it has one."""
    order = find_order(db, lease.job) if lease.job else None
    return order.expires if order else float("inf")


def _in_turn(db: Queries, agents: Iterable[str], now: float, most: int) -> list[LiveLease]:
    """Each agent's oldest lease, then each one's next, so that a crowd pushes out only its own."""
    queues = [callers.certified_leases(db, agent, now, most) for agent in agents]
    return list(islice(filter(None, chain.from_iterable(zip_longest(*queues))), most))


async def _terms_of(
    core: Core, revision: str, leases: Sequence[LiveLease]
) -> dict[LiveLease, ServiceTerms]:
    """Judging every peer for every asker would cost their product, so verdicts are kept."""
    kept, now = _VERDICTS.setdefault(core, _Verdicts()), core.clock()
    if abs(now - kept.swept) >= VERDICT_SECONDS:
        kept.clear()
        kept.swept = now
    found: dict[LiveLease, ServiceTerms] = {}
    for start in range(0, len(leases), _BATCH):
        due = []
        for lease in leases[start : start + _BATCH]:
            verdict = kept.get(lease)
            if verdict and verdict.revision == revision and now < verdict.until:
                found[lease] = verdict.terms
            else:
                due.append(lease)
        if due:
            kept.update(judged := await core.store.read(partial(_judge, core, due)))
            found.update((lease, verdict.terms) for lease, verdict in judged.items())
            await asyncio.sleep(0)
    return found


def _judge(core: Core, due: Sequence[LiveLease], db: Queries) -> dict[LiveLease, _Verdict]:
    revision, verdicts = core.settings(db).revision, {}
    for each in due:
        try:
            grants = require_standing(core, db, lease := lease_by_id(db, each.id))
        except Refused:
            verdicts[each] = _Verdict(revision, _NOTHING, float("inf"))
        else:
            ends = [order_ends(db, lease), *(g.expires.timestamp() for g in grants if g.expires)]
            verdicts[each] = _Verdict(revision, ServiceTerms.of(grants), min(ends))
    return verdicts
