"""Who has a certificate from the services' root: leases, and the owner's clients.

Each has a number, and numbers only rise. So a service can tell a caller that is newer than the
broker's last answer from one that the answer left out.
"""

from collections.abc import Iterable

import msgspec

from attest.broker.store.leases import Lease
from attest.broker.store.schema import Queries, put_setting, setting

_NEWEST = "newest-caller"


class ClientStatus(msgspec.Struct, frozen=True):
    """One certificate of a client. A name has several while its file is being replaced."""

    number: int
    name: str
    created: float
    expires: float
    revoked: float | None = None


class Certified(msgspec.Struct, frozen=True):
    """What is kept of a lease's latest certificate."""

    number: int
    tls_key: str  # its digest
    terms: str  # the digest of its names and usages


def newest_number(db: Queries) -> int:
    """No certificate has a higher number."""
    return int(setting(db, _NEWEST) or 0)


def take_number(db: Queries, now: float) -> int:
    """A new number. It follows the clock, so that a restored store passes those that it lost."""
    number = max(newest_number(db) + 1, int(now * 1e6))
    put_setting(db, _NEWEST, str(number))
    return number


def add_client(db: Queries, new: ClientStatus) -> None:
    """Keep a certificate's record. The store never has its key."""
    db.run("INSERT INTO clients VALUES (?, ?, ?, ?, ?)", *msgspec.structs.astuple(new))


def list_clients(db: Queries) -> list[ClientStatus]:
    """All of them, by name and then oldest first."""
    return [ClientStatus(*row) for row in db.all("SELECT * FROM clients ORDER BY name, number")]


def valid_clients(db: Queries, name: str, now: float) -> list[int]:
    """The numbers of a client's certificates that have neither expired nor been revoked."""
    sql = "SELECT number FROM clients WHERE name = ? AND revoked IS NULL AND expires > ?"
    return sorted(number for (number,) in db.all(sql, name, now))


def revoke_clients(db: Queries, numbers: Iterable[int], now: float) -> None:
    """Mark these certificates, for good."""
    for number in numbers:
        db.run("UPDATE clients SET revoked = ? WHERE number = ?", now, number)


def find_certified(db: Queries, lease: str) -> Certified | None:
    """The lease's record, if it has been certified."""
    row = db.one("SELECT number, tls_key, terms FROM certified WHERE lease = ?", lease)
    return Certified(*row) if row else None


def put_certified(db: Queries, lease: str, new: Certified) -> None:
    """Keep a lease's record, in place of any earlier one."""
    db.put("certified", {"lease": lease}, **msgspec.structs.asdict(new))


def certified_leases(db: Queries, agent: str, now: float, most: int) -> list[tuple[int, Lease]]:
    """The agent's live leases that have a certificate, with their numbers. `now` is lease time."""
    sql = (
        "SELECT number, content FROM leases JOIN certified ON certified.lease = leases.id "
        "WHERE agent = ? AND live_until > ? ORDER BY number LIMIT ?"
    )
    rows = db.all(sql, agent, now, most)
    return [(number, msgspec.json.decode(content, type=Lease)) for number, content in rows]
