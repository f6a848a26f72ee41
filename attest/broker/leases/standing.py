"""Whether a lease is in good standing: live, and still allowed by today's policy and collateral."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from attest.broker.core import Core
from attest.broker.store.leases import LAPSED, Lease, lease_by_id
from attest.broker.store.revocations import require_nothing_revoked
from attest.broker.store.schema import Queries, T
from attest.errors import Refused
from attest.policy import Facts
from attest.policy.model import Grant


def grants_for(core: Core, db: Queries, facts: Facts) -> list[Grant]:
    """The grants that hold for these facts now, or else a refusal."""
    require_nothing_revoked(db, facts)
    return core.settings(db).decider.require(facts, core.now())


def require_standing(core: Core, db: Queries, lease: Lease) -> list[Grant]:
    """Judge a lease again at each use, so that a change of policy does not wait for a renewal."""
    lease.require_live(core.lease_time(db))
    return grants_for(core, db, lease.facts)


def require_standing_but_for_time(core: Core, db: Queries, lease: Lease) -> None:
    """For a late close: the lease may have lapsed, and nothing else may be wrong with it."""
    if lease.ended and lease.ended[0] != LAPSED:
        raise Refused(*lease.ended)
    grants_for(core, db, lease.facts)


async def rate_by_quote(core: Core, lease: Lease, quote: bytes) -> None:
    """As `rate_again`, for a lease so old that its platform's sample may be gone."""
    rating = await core.platforms.rate_quote(lease.facts.tee, quote, core.now())
    lease.facts = rating.applied_to(lease.facts)


async def rate_again(core: Core, lease: Lease) -> None:
    """Bring the lease's facts up to today's collateral, or refuse a platform that it revokes."""
    rating = await core.platforms.rate(lease.facts.tee, lease.platform, core.now())
    lease.facts = rating.applied_to(lease.facts)


class _Unrated(Exception):
    pass


async def once_rated(
    core: Core,
    lease: Lease,
    transact: Callable[[Callable[[Queries], T]], Awaitable[T]],
    work: Callable[[Queries], T],
) -> T:
    """`rate_again` and then `transact(work)`, which nearly always fit in the one transaction."""

    def both(db: Queries) -> T:
        rating = core.platforms.rate_at_once(db, lease.facts.tee, lease.platform, core.now())
        if rating is None:
            raise _Unrated
        lease.facts = rating.applied_to(lease.facts)
        return work(db)

    with suppress(_Unrated):
        return await transact(both)
    await rate_again(core, lease)
    return await transact(work)


def reload(db: Queries, rated: Lease, find: Callable[[Queries, str], Lease] = lease_by_id) -> Lease:
    """The lease as this transaction finds it, with the rating that it was just given."""
    lease = find(db, rated.id)
    if lease.renewed == rated.renewed:  # or else a renewal has rated it since
        lease.facts = rated.facts
    return lease


async def check_standing(core: Core, lease: Lease) -> None:
    """As `require_standing`, outside a transaction and under today's collateral."""
    lease.require_live(await core.store.read(core.lease_time))
    await once_rated(core, lease, core.store.read, lambda db: require_standing(core, db, lease))
