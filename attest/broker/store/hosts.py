"""Enrolled hosts, the tokens with which they join, and the TPM vendors that are trusted."""

import msgspec

from attest.broker.store.encryption import digest
from attest.broker.store.schema import Queries
from attest.errors import Refused


class Host(msgspec.Struct, frozen=True):
    """A machine whose TPM has enrolled."""

    name: str
    ek: str  # each key is named by the SHA-256 of its SubjectPublicKeyInfo
    ak: str
    ppid: str | None
    approved: bool
    enrolled: float


def find_hosts(db: Queries, **equal: str) -> list[Host]:
    """The hosts whose columns have these values."""
    conditions = "".join(f" AND {column} = ?" for column in equal)
    sql = f"SELECT * FROM hosts WHERE 1 = 1{conditions} ORDER BY name"  # noqa: S608 (our own names)
    rows = db.all(sql, *equal.values())
    return [Host(name, ek, ak, ppid, bool(ok), when) for name, ek, ak, ppid, ok, when in rows]


def put_host(db: Queries, host: Host) -> None:
    """Store a host, in place of any of the same name."""
    delete_host(db, host.name)
    db.run("INSERT INTO hosts VALUES (?, ?, ?, ?, ?, ?)", *msgspec.structs.astuple(host))


def delete_host(db: Queries, name: str) -> None:
    """Its leases are the caller's to end."""
    db.run("DELETE FROM hosts WHERE name = ?", name)


def add_join_token(db: Queries, token: str, uses: int, host: str | None, expires: float) -> None:
    """Only the token's digest is stored."""
    db.run("INSERT INTO join_tokens VALUES (?, ?, ?, ?)", digest(token), uses, host, expires)


def host_of_join_token(db: Queries, token: str, now: float) -> str | None:
    """The one name that a token admits, or None for any. Raises Refused if it is not usable."""
    sql = "SELECT host FROM join_tokens WHERE digest = ? AND uses > 0 AND expires > ?"
    if (row := db.one(sql, digest(token), now)) is None:
        raise Refused(
            "bad-join-token",
            "The join token is unknown, used up or expired.",
            "Make another with `enclave broker join-token`.",
        )
    return None if row[0] is None else str(row[0])


def use_join_token(db: Queries, token: str) -> None:
    """Count one enrolment against the token."""
    db.run("UPDATE join_tokens SET uses = uses - 1 WHERE digest = ?", digest(token))


def delete_join_tokens(db: Queries) -> int:
    """Void the tokens that have a use left, and return their number."""
    return db.run("DELETE FROM join_tokens WHERE uses > 0")


def add_tpm_root(db: Queries, der: bytes) -> None:
    """Trust a vendor's certificate."""
    db.run("INSERT INTO tpm_roots VALUES (?, ?) ON CONFLICT DO NOTHING", digest(der), der)


def delete_tpm_root(db: Queries, fingerprint: str) -> bool:
    """Return whether it was trusted."""
    return bool(db.run("DELETE FROM tpm_roots WHERE digest = ?", fingerprint))


def tpm_roots(db: Queries) -> list[bytes]:
    """The trusted certificates, in DER."""
    return [bytes(der) for (der,) in db.all("SELECT certificate FROM tpm_roots ORDER BY digest")]
