"""Platforms: those that the owner has confirmed, those that wait for it, and their ratings.

One stolen attestation key forges any measurement, but only under its own platform's PPID. Nothing
that a host says confirms a platform: not its enrolment, and not its quote.
"""

import msgspec

from attest.broker.store.schema import Queries
from attest.policy import Facts

MAX_WAITING = 1000


def note_waiting(db: Queries, facts: Facts, now: float) -> None:
    """Remember the platform of a run that was refused for nothing else."""
    db.run(
        "INSERT INTO waiting_platforms VALUES (?, ?, ?, ?) ON CONFLICT (ppid) DO UPDATE SET "
        "agent = excluded.agent, host = excluded.host, seen = excluded.seen",
        *(facts.ppid, facts.agent, facts.host, now),
    )
    # Platforms with no enrolled host are dropped first, so that they cannot crowd out the rest.
    db.run(
        "DELETE FROM waiting_platforms WHERE ppid NOT IN "
        "(SELECT ppid FROM waiting_platforms ORDER BY host IS NULL, seen DESC LIMIT ?)",
        MAX_WAITING,
    )


class Sighting(msgspec.Struct, frozen=True):
    """A genuine quote from a platform, and the enrolled host whose TPM answered beside it."""

    agent: str
    host: str | None
    seen: float


def confirmed_platforms(db: Queries) -> dict[str, str]:
    """The owner's remark on each, by its PPID."""
    return dict(db.all("SELECT ppid, why FROM confirmed_platforms"))


def waiting_platforms(db: Queries) -> dict[str, Sighting]:
    """The last refused run of each, by its PPID."""
    return {row[0]: Sighting(*row[1:]) for row in db.all("SELECT * FROM waiting_platforms")}


def confirm_platform(db: Queries, ppid: str, why: str) -> None:
    """Confirming it again replaces the remark."""
    db.run(
        "INSERT INTO confirmed_platforms VALUES (?, ?) "
        "ON CONFLICT (ppid) DO UPDATE SET why = excluded.why",
        *(ppid, why),
    )


def forget_platform(db: Queries, ppid: str) -> bool:
    """Return whether it was confirmed or waiting."""
    confirmed = db.run("DELETE FROM confirmed_platforms WHERE ppid = ?", ppid)
    return bool(confirmed + db.run("DELETE FROM waiting_platforms WHERE ppid = ?", ppid))


def keep_sample(db: Queries, platform: str, quote: bytes) -> None:
    """Keep one quote from a platform, by which it can be rated again while it has leases."""
    db.run("INSERT INTO samples VALUES (?, ?) ON CONFLICT DO NOTHING", platform, quote)


def sample_of(db: Queries, platform: str) -> bytes:
    """The quote that was kept. If none was, no bytes, which every verifier refuses."""
    row = db.one("SELECT quote FROM samples WHERE platform = ?", platform)
    return bytes(row[0]) if row else b""


def note_rating(db: Queries, facts: Facts) -> None:
    """Remember a new run's lowered rating, so that the warning outlasts a short run."""
    if facts.former_ratings:
        db.run(
            "INSERT INTO lowered_ratings VALUES (?, ?, ?) "
            "ON CONFLICT (ppid, agent) DO UPDATE SET facts = excluded.facts",
            *(facts.ppid, facts.agent, msgspec.json.encode(facts).decode()),
        )
    else:
        db.run("DELETE FROM lowered_ratings WHERE ppid = ? AND agent = ?", facts.ppid, facts.agent)


def lowered_ratings(db: Queries) -> list[Facts]:
    """The facts of each agent's last run on each platform whose rating has been lowered."""
    rows = db.all("SELECT facts FROM lowered_ratings")
    return [msgspec.json.decode(text, type=Facts) for (text,) in rows]
