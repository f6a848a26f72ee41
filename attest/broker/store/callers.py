"""Who has a certificate from the services' root: leases, and the owner's clients.

Each has a number, and numbers only rise. So a service can tell a caller that is newer than the
broker's last answer from one that the answer left out.
"""

from collections.abc import Iterable

import msgspec

from attest.broker.store.schema import Queries, json_text, put_setting, setting

_NEWEST = "newest-caller"
_SUSPENDED = "suspended-clients"


class ClientStatus(msgspec.Struct, frozen=True):
    """One certificate of a client. A name has several while its file is being replaced."""

    number: int
    name: str
    created: float
    expires: float
    revoked: float | None = None
    suspended: bool = False  # by a restore, until the owner resumes it


class Certified(msgspec.Struct, frozen=True):
    """What is kept of a lease's latest certificate."""

    number: int
    tls_key: str  # its digest
    terms: str  # the digest of its names and usages


class LiveLease(msgspec.Struct, frozen=True):
    """A certified lease, as of its latest renewal."""

    number: int
    id: str
    expires: float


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
    sql = "INSERT INTO clients VALUES (?, ?, ?, ?, NULL)"
    db.run(sql, new.number, new.name, new.created, new.expires)


def list_clients(db: Queries) -> list[ClientStatus]:
    """All of them, by name and then oldest first."""
    rows, suspended = db.all("SELECT * FROM clients ORDER BY name, number"), suspended_clients(db)
    clients = [ClientStatus(*row) for row in rows]
    return [msgspec.structs.replace(each, suspended=each.number in suspended) for each in clients]


def valid_clients(db: Queries, name: str, now: float) -> list[int]:
    """The numbers of a client's certificates that have neither expired nor been revoked."""
    sql = "SELECT number FROM clients WHERE name = ? AND revoked IS NULL AND expires > ?"
    return sorted(number for (number,) in db.all(sql, name, now))


def admitted_clients(db: Queries, names: Iterable[str], now: float) -> list[int]:
    """Those of these clients' valid certificates that are not suspended."""
    suspended = suspended_clients(db)
    valid = (number for name in names for number in valid_clients(db, name, now))
    return [number for number in valid if number not in suspended]


def suspended_clients(db: Queries) -> set[int]:
    """The numbers of the certificates that a restore found, and that the owner has not resumed."""
    return msgspec.json.decode(setting(db, _SUSPENDED) or "[]", type=set[int])


def distrust_after_restore(db: Queries, now: float) -> None:
    """A backup knows neither who was certified since, nor who was revoked since."""
    take_number(db, now)
    rows = db.all("SELECT number FROM clients WHERE revoked IS NULL AND expires > ?", now)
    put_setting(db, _SUSPENDED, json_text([number for (number,) in rows]))


def resume_clients(db: Queries, numbers: Iterable[int]) -> None:
    """Lift the suspension of these certificates."""
    put_setting(db, _SUSPENDED, json_text(sorted(suspended_clients(db).difference(numbers))))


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


def certified_leases(db: Queries, agent: str, now: float, most: int) -> list[LiveLease]:
    """The agent's live leases that have a certificate, oldest first. `now` is lease time."""
    sql = (
        "SELECT number, id, live_until FROM leases JOIN certified ON certified.lease = leases.id "
        "WHERE agent = ? AND live_until > ? ORDER BY number LIMIT ?"
    )
    return [LiveLease(*row) for row in db.all(sql, agent, now, most)]
