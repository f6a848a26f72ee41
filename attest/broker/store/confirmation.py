"""The SGX platforms that the owner has confirmed, and those that wait for it.

One stolen attestation key forges any measurement, but only under its own platform's PPID. Nothing
that a host says confirms a platform: not its enrolment, and not its quote.
"""

from attest.broker.store.schema import Queries
from attest.identity import BrokerIdentity
from attest.policy import Facts

MAX_WAITING = 1000


def confirmed_platforms(db: Queries, identity: BrokerIdentity) -> frozenset[str] | None:
    """Their PPIDs, or None at a simulated broker, whose platforms it makes up itself."""
    if identity.simulated:
        return None
    return frozenset(ppid for (ppid,) in db.all("SELECT ppid FROM confirmed_platforms"))


def note_waiting(db: Queries, facts: Facts, now: float) -> None:
    """Remember the platform of a run that was refused for nothing else."""
    db.run(
        "INSERT INTO waiting_platforms VALUES (?, ?, ?, ?) ON CONFLICT (ppid) DO UPDATE SET "
        "agent = excluded.agent, host = excluded.host, seen = excluded.seen",
        *(facts.ppid, facts.agent, facts.host, now),
    )
    # Strangers go first, so that they cannot push an enrolled host's platform off the list.
    db.run(
        "DELETE FROM waiting_platforms WHERE ppid NOT IN "
        "(SELECT ppid FROM waiting_platforms ORDER BY host IS NULL, seen DESC LIMIT ?)",
        MAX_WAITING,
    )
