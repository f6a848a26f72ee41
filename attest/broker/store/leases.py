"""Leases: what the broker remembers of a run while it lasts. Each `now` is in lease time."""

from collections.abc import Callable

import msgspec

from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy import Facts

KEPT_AFTER_END = 3600.0  # seconds; the audit log keeps the rest
LAPSED = "lease-lapsed"
_START_AGAIN = "Start the agent again."


class Lease(msgspec.Struct, kw_only=True):
    """One attested run's right to its secrets, until it lapses or is ended."""

    id: str
    key: dict[str, str]
    job: str | None
    platform: str  # names the sample that stands for its latest quote
    facts: Facts  # from the latest attestation
    started: float  # these two are dates
    renewed: float
    expires: float  # in lease time: see lease_clock.py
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
        """Save a new or renewed lease. It belongs to the session that attested last."""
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
    """A lease that is live or ended within the last hour, or else a refusal."""
    row = db.one("SELECT content FROM leases WHERE id = ?", lease_id)
    if not row:
        raise Refused("unknown-lease", "This broker knows no such lease.", _START_AGAIN)
    return _DECODER.decode(row[0])


def lease_of_run(db: Queries, lease_id: str) -> Lease:
    """As `lease_by_id`, but a run that never closed is found however long ago it ended."""
    row = db.one("SELECT content FROM unclosed_leases WHERE id = ?", lease_id)
    return _DECODER.decode(row[0]) if row else lease_by_id(db, lease_id)


def lease_by_session(db: Queries, session: str) -> Lease:
    """The lease that this session attested for, or else a refusal."""
    row = db.one("SELECT content FROM leases WHERE session = ?", session)
    if not row:
        raise Refused("not-attested", "This session has not attested.", "Attest first.")
    return _DECODER.decode(row[0])


def leases_live_after(db: Queries, moment: float) -> list[Lease]:
    """The leases that had not lapsed or ended by `moment`."""
    rows = db.all("SELECT content FROM leases WHERE live_until > ? ORDER BY agent, id", moment)
    return [_DECODER.decode(content) for (content,) in rows]


def end_matching(db: Queries, now: float, why: Callable[[Lease], Refused | None]) -> list[str]:
    """End each live lease for which `why` has a reason, and return their ids."""
    # Every read comes before any change, so that the store can answer a repeated one from memory.
    ending = [(lease, refusal) for lease in leases_live_after(db, now) if (refusal := why(lease))]
    for lease, refusal in ending:
        lease.end(db, now, refusal.code, refusal.cause)
    return [lease.id for lease, _ in ending]


def count_live(db: Queries, agent: str, now: float, enough: int) -> int:
    """The agent's live leases, counted up to `enough` so that many leases cost nothing."""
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


def count_all_live(db: Queries, now: float) -> int:
    """The number of live leases of all agents."""
    return int(db.all("SELECT COUNT(*) FROM leases WHERE live_until > ?", now)[0][0])


def sweep_leases(db: Queries, now: float) -> None:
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
