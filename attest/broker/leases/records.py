"""Leases: what the broker remembers of a run, and whether that run may go on."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from attest.broker.attestation.platforms import RatedQuote
from attest.broker.core import Core
from attest.broker.store.hosts import require_nothing_revoked
from attest.broker.store.schema import Queries, T
from attest.errors import Refused
from attest.policy import Facts, Grant

KEPT_AFTER_END = 3600.0  # seconds; the audit log keeps the rest
LAPSED = "lease-lapsed"
_START_AGAIN = "Start the agent again."


class Lease(msgspec.Struct, kw_only=True):
    id: str
    key: dict[str, str]
    job: str | None
    platform: str  # names the sample that stands for its latest quote
    facts: Facts  # from the latest attestation
    started: float  # these two are dates
    renewed: float
    expires: float  # in lease time, like each `now` in this module: see lease_clock.py
    began: float | None = None  # `started` in lease time; older leases lack it
    held: dict[str, int] = {}  # the version of each secret as it was last released
    opening: str = ""  # the digest of what is kept of its first attestation
    budget: tuple[int | None, int | None] = (None, None)  # its job's: requests and bytes
    ended: tuple[str, str] | None = None  # the code and the cause

    @property
    def since(self) -> float:
        """The lease time at which it began."""
        return self.began or self.started

    def require_live(self, now: float) -> None:
        if self.ended:
            raise Refused(*self.ended, _START_AGAIN)
        if now >= self.expires:
            raise Refused(LAPSED, "The lease lapsed unrenewed.", _START_AGAIN)

    def hold(self, db: Queries, name: str, version: int) -> None:
        """Unlike `save`, this rewrites no index."""
        self.held[name] = version
        content = msgspec.json.encode(self).decode()
        db.run("UPDATE leases SET content = ? WHERE id = ?", content, self.id)

    def save(self, db: Queries) -> None:
        content = msgspec.json.encode(self).decode()
        row = content, self.expires, self.id
        if not db.run("UPDATE leases SET content = ?, live_until = ? WHERE id = ?", *row):
            db.run("UPDATE unclosed_leases SET content = ? WHERE id = ?", content, self.id)

    def attach(self, db: Queries, session: str) -> None:
        """Save a new or renewed lease. The session that attested last speaks for it."""
        db.run(
            "INSERT INTO leases VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
            "session = excluded.session, live_until = excluded.live_until, "
            "content = excluded.content, platform = excluded.platform",
            self.id,
            session,
            self.facts.agent,
            self.expires,
            msgspec.json.encode(self).decode(),
            self.platform,
        )

    def end(self, db: Queries, now: float, code: str, cause: str) -> None:
        """The first reason stays, unless it is a lapse, after which the run could close late."""
        if not self.ended or self.ended[0] == LAPSED:
            self.ended, self.expires = (code, cause), min(self.expires, now)
            self.save(db)


_DECODER = msgspec.json.Decoder(Lease)


def lease_by_id(db: Queries, lease_id: str) -> Lease:
    row = db.one("SELECT content FROM leases WHERE id = ?", lease_id)
    if not row:
        raise Refused("unknown-lease", "This broker knows no such lease.", _START_AGAIN)
    return _DECODER.decode(row[0])


def lease_of_run(db: Queries, lease_id: str) -> Lease:
    """As `lease_by_id`, but a run that never closed is found however long ago it ended."""
    row = db.one("SELECT content FROM unclosed_leases WHERE id = ?", lease_id)
    return _DECODER.decode(row[0]) if row else lease_by_id(db, lease_id)


def lease_by_session(db: Queries, session: str) -> Lease:
    row = db.one("SELECT content FROM leases WHERE session = ?", session)
    if not row:
        raise Refused("not-attested", "This session has not attested.", "Attest first.")
    return _DECODER.decode(row[0])


def leases_live_after(db: Queries, moment: float) -> list[Lease]:
    rows = db.all("SELECT content FROM leases WHERE live_until > ? ORDER BY agent, id", moment)
    return [_DECODER.decode(content) for (content,) in rows]


def end_matching(db: Queries, now: float, why: Callable[[Lease], Refused | None]) -> list[str]:
    """End each live lease for which `why` has a reason, and return their ids."""
    # All the looks before any change, so that the store can answer a repeated one from memory.
    doomed = [(lease, refusal) for lease in leases_live_after(db, now) if (refusal := why(lease))]
    for lease, refusal in doomed:
        lease.end(db, now, refusal.code, refusal.cause)
    return [lease.id for lease, _ in doomed]


def count_live(db: Queries, agent: str, now: float, enough: int) -> int:
    """Stop at `enough`, so that an agent with no cap pays nothing for having many leases."""
    if not enough:
        return 0
    [(count,)] = db.all(
        "SELECT COUNT(*) FROM "
        "(SELECT 1 FROM leases WHERE agent = ? AND live_until > ? LIMIT ?) AS live",
        agent,
        now,
        enough,
    )
    return int(count)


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
    _take_rating(lease, (await core.platforms.verify(quote, core.now()))[0])


async def rate_again(core: Core, lease: Lease) -> None:
    """Bring the lease's facts up to today's collateral, or refuse a platform that it revokes."""
    _take_rating(lease, await core.platforms.rate(lease.platform, core.now()))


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
        if not (sample := core.platforms.rate_at_once(db, lease.platform, core.now())):
            raise _Unrated
        _take_rating(lease, sample)
        return work(db)

    with suppress(_Unrated):
        return await transact(both)
    await rate_again(core, lease)
    return await transact(work)


def _take_rating(lease: Lease, sample: RatedQuote) -> None:
    lease.facts = sample.rate(lease.facts)


def reload(db: Queries, rated: Lease, find: Callable[[Queries, str], Lease] = lease_by_id) -> Lease:
    """The lease as this transaction finds it, with the rating that it was just given."""
    lease = find(db, rated.id)
    if lease.renewed == rated.renewed:  # or else a renewal has rated it since
        lease.facts = rated.facts
    return lease


async def check_standing(core: Core, lease: Lease) -> None:
    lease.require_live(await core.store.read(core.lease_time))
    await once_rated(core, lease, core.store.read, lambda db: require_standing(core, db, lease))


def sweep(db: Queries, now: float) -> None:
    """Forget old leases, but set aside those of runs that may yet close late."""
    db.run(
        "INSERT INTO unclosed_leases SELECT id, content FROM leases WHERE live_until < ? "
        "AND (SELECT ending IS NULL FROM runs WHERE lease = leases.id)",
        now - KEPT_AFTER_END,
    )
    db.run("DELETE FROM leases WHERE live_until < ?", now - KEPT_AFTER_END)
    db.run(
        "DELETE FROM samples WHERE NOT EXISTS "
        "(SELECT 1 FROM leases WHERE leases.platform = samples.platform)"
    )
