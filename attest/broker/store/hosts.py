"""Enrolled hosts, and what the owner has revoked."""

from typing import Literal

import msgspec

from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy import Facts

RevocationKind = Literal["measurement", "host", "platform", "job"]


class Host(msgspec.Struct, frozen=True):
    name: str
    ek: str  # each key is named by the SHA-256 of its SubjectPublicKeyInfo
    ak: str
    ppid: str | None
    approved: bool
    enrolled: float


def find_hosts(db: Queries, **equal: str) -> list[Host]:
    conditions = "".join(f" AND {column} = ?" for column in equal)
    rows = db.all(
        f"SELECT * FROM hosts WHERE 1 = 1{conditions} ORDER BY name",  # noqa: S608 (our own names)
        *equal.values(),
    )
    return [Host(name, ek, ak, ppid, bool(ok), when) for name, ek, ak, ppid, ok, when in rows]


def require_unrevoked(db: Queries, kind: RevocationKind, subject: str | None) -> None:
    row = db.one("SELECT reason FROM revocations WHERE kind = ? AND subject = ?", kind, subject)
    if row:
        raise Refused(
            f"{kind}-revoked",
            f"The owner has revoked the {kind} {subject}{because(row[0])}",
            f"The owner can lift this with `enclave broker revoke --undo --{kind} {subject}`.",
        )


def require_nothing_revoked(db: Queries, facts: Facts) -> None:
    if not db.one("SELECT 1 FROM revocations LIMIT 1"):
        return  # the usual case, for one query
    require_unrevoked(db, "measurement", facts.measurement)
    require_unrevoked(db, "platform", facts.ppid)
    if facts.job:
        require_unrevoked(db, "job", facts.job)
    else:
        _require_no_revoked_job(db, facts.measurement)
    if facts.host:
        require_unrevoked(db, "host", facts.host)
    if facts.ppid and not (facts.host and facts.tpm and facts.tpm.ppid == facts.ppid):
        # Leaving its TPM out, or borrowing an unpaired one, must not get a revoked host back in.
        for host in find_hosts(db, ppid=facts.ppid):
            require_unrevoked(db, "host", host.name)


def _require_no_revoked_job(db: Queries, measurement: str | None) -> None:
    """A revoked job's enclave could attest afresh and name none, and nothing tells it apart."""
    if db.one(
        "SELECT 1 FROM revocations JOIN jobs ON jobs.id = subject "
        "WHERE kind = 'job' AND begun_by = ? LIMIT 1",
        measurement,
    ):
        raise Refused(
            "job-required",
            "The owner has revoked a job that this code began, so it runs only with a job.",
            "The owner makes one, or lifts that revocation with `enclave broker revoke --undo`.",
        )


def because(reason: str) -> str:
    return f": {reason.rstrip('.')}." if reason else "."
