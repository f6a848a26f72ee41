"""What the owner has revoked."""

from typing import Literal

import msgspec

from attest.broker.store.hosts import find_hosts
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.policy import Facts

RevocationKind = Literal["measurement", "host", "platform", "job", "order"]


class Revocation(msgspec.Struct, frozen=True):
    """Something that is refused whatever the policy says."""

    kind: RevocationKind
    subject: str
    reason: str
    created: float


def add_revocation(db: Queries, new: Revocation) -> None:
    """If the subject is revoked already, the first reason stays."""
    row = msgspec.structs.astuple(new)
    db.run("INSERT INTO revocations VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)


def lift_revocation(db: Queries, kind: RevocationKind, subject: str) -> bool:
    """Return whether there was one."""
    return bool(db.run("DELETE FROM revocations WHERE kind = ? AND subject = ?", kind, subject))


def list_revocations(db: Queries) -> list[Revocation]:
    """All of them, oldest first."""
    return [Revocation(*row) for row in db.all("SELECT * FROM revocations ORDER BY created")]


def revocation_reason(db: Queries, kind: RevocationKind, subject: str | None) -> str | None:
    """The owner's reason, which may be empty, or None if the subject is not revoked."""
    sql = "SELECT reason FROM revocations WHERE kind = ? AND subject = ?"
    return db.value(str, sql, kind, subject)


def require_unrevoked(db: Queries, kind: RevocationKind, subject: str | None) -> None:
    """Raise Refused, with the owner's reason, if the subject is revoked."""
    if (reason := revocation_reason(db, kind, subject)) is not None:
        raise Refused(
            f"{kind}-revoked",
            f"The owner has revoked the {kind} {subject}{because(reason)}",
            f"The owner can lift this with `enclave broker revoke --undo --{kind} {subject}`.",
        )


def require_nothing_revoked(db: Queries, facts: Facts) -> None:
    """Raise Refused if the code, the platform, the job, the order or the host is revoked."""
    if not db.one("SELECT 1 FROM revocations LIMIT 1"):
        return  # the usual case, for one query
    require_unrevoked(db, "measurement", facts.measurement)
    require_unrevoked(db, "platform", facts.ppid)
    if facts.job:
        require_unrevoked(db, "job", facts.job)
        require_unrevoked(db, "order", facts.job)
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
        "WHERE kind = 'job' AND begun_by = ? "
        "UNION ALL SELECT 1 FROM revocations JOIN order_runs ON order_id = subject "
        "WHERE kind = 'order' AND measurement = ? LIMIT 1",
        measurement,
        measurement,
    ):
        raise Refused(
            "job-required",
            "The owner has revoked a job or order that this code began, so it runs only with one.",
            "The owner makes one, or lifts that revocation with `enclave broker revoke --undo`.",
        )


def because(reason: str) -> str:
    """The end of a sentence, with the owner's reason if there is one."""
    return f": {reason.rstrip('.')}." if reason else "."
