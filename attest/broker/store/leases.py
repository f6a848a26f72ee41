"""Leases, and the nonces that were used to get them. Each `now` is in lease time."""

import os
from collections.abc import Callable

import msgspec

from attest.broker.store.encryption import KEY_BYTES, MasterKeys
from attest.broker.store.schema import Queries, json_text, mark_changed, put_setting, setting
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
    due: float | None = None  # the lease time by which it should renew; older leases lack it
    held: dict[str, int] = {}  # the version of each secret as it was last released
    opening: str = ""  # the digest of what is kept of its first attestation
    budget: tuple[int | None, int | None] = (None, None)  # its job's: requests and bytes
    max_tokens: int | None = None  # its job's
    ended: tuple[str, str] | None = None  # the code and the cause

    @property
    def since(self) -> float:
        """The lease time at which it began."""
        return self.began or self.started

    @property
    def limits(self) -> tuple[int | None, int | None, int | None]:
        """Its job's limits on requests, bytes and tokens."""
        return *self.budget, self.max_tokens

    def require_live(self, now: float) -> None:
        if self.ended:
            raise Refused(*self.ended, _START_AGAIN)
        if now >= self.expires:
            raise Refused(LAPSED, "The lease lapsed unrenewed.", _START_AGAIN)

    def hold(self, db: Queries, name: str, version: int) -> None:
        """Note the version that was released."""
        self.held[name] = version
        self.save(db)

    def save(self, db: Queries) -> None:
        """Keep a change that leaves its expiry as it is. This rewrites no index."""
        db.run("UPDATE leases SET content = ? WHERE id = ?", json_text(self), self.id)

    def attach(self, db: Queries, session: str) -> None:
        """Save a new or renewed lease. It belongs to the session that attested last."""
        indexed = {"agent": self.facts.agent, "live_until": self.expires, "platform": self.platform}
        db.put("leases", {"id": self.id}, session=session, content=json_text(self), **indexed)

    def end(self, db: Queries, now: float, code: str, cause: str) -> None:
        """The first reason stays, unless it is a lapse, after which the run could close late."""
        if not self.ended or self.ended[0] == LAPSED:
            self.ended, self.expires = (code, cause), min(self.expires, now)
            sql = "UPDATE leases SET content = ?, live_until = ? WHERE id = ?"
            if not db.run(sql, content := json_text(self), self.expires, self.id):
                db.run("UPDATE unclosed_leases SET content = ? WHERE id = ?", content, self.id)


_DECODER = msgspec.json.Decoder(Lease)


def lease_by_id(db: Queries, lease_id: str) -> Lease:
    """A lease that is live or ended within the last hour, or else a refusal."""
    if lease := db.value(_DECODER.decode, "SELECT content FROM leases WHERE id = ?", lease_id):
        return lease
    raise Refused("unknown-lease", "This broker knows no such lease.", _START_AGAIN)


def lease_of_run(db: Queries, lease_id: str) -> Lease:
    """As `lease_by_id`, but a run that never closed is found however long ago it ended."""
    sql = "SELECT content FROM unclosed_leases WHERE id = ?"
    return db.value(_DECODER.decode, sql, lease_id) or lease_by_id(db, lease_id)


def lease_by_session(db: Queries, session: str) -> Lease:
    """The lease that this session attested for, or else a refusal."""
    if lease := db.value(_DECODER.decode, "SELECT content FROM leases WHERE session = ?", session):
        return lease
    raise Refused("not-attested", "This session has not attested.", "Attest first.")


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
    live = "SELECT 1 FROM leases WHERE agent = ? AND live_until > ? LIMIT ?"
    sql = f"SELECT COUNT(*) FROM ({live}) AS live"  # noqa: S608
    return int(db.all(sql, agent, now, enough)[0][0]) if enough else 0


def count_all_live(db: Queries, now: float) -> int:
    """The number of live leases of all agents."""
    return int(db.all("SELECT COUNT(*) FROM leases WHERE live_until > ?", now)[0][0])


def swept_until(db: Queries) -> float:
    """Used nonces that expired by this time have been forgotten."""
    return float(setting(db, "swept-until") or 0)


def is_used(db: Queries, nonce: str) -> bool:
    """The answer holds only for a nonce that expires after `swept_until`."""
    return db.one("SELECT 1 FROM burnt WHERE nonce = ?", nonce) is not None


def mark_used(db: Queries, nonce: str, expires: float) -> None:
    """Remember a nonce until it has expired."""
    db.run("INSERT INTO burnt VALUES (?, ?)", nonce, expires)


def void_challenges(db: Queries, master: MasterKeys) -> None:
    """Invalidate every challenge issued so far, by changing the key."""
    master.put(db, "key/challenge", os.urandom(KEY_BYTES))
    db.run("DELETE FROM burnt")
    put_setting(db, "swept-until", "")
    mark_changed(db)
