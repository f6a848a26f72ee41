"""Calls that wait for the owner. A request is kept, encrypted, only while it might be sent."""

from typing import Literal

import msgspec

from attest.broker.store.encryption import MasterKeys
from attest.broker.store.schema import Queries, json_text
from attest.broker.store.spending import Account

State = Literal["waiting", "approved", "denied", "expired", "used"]


class HeldRequest(msgspec.Struct, frozen=True):
    """A request as the owner sees it. The salt keeps its digest from confirming a guess."""

    text: str
    salt: str

    def __repr__(self) -> str:
        return "HeldRequest(...)"


class Approval(msgspec.Struct, kw_only=True):
    """One request for the owner's approval, without the request itself."""

    id: str
    state: State = "waiting"
    agent: str
    secret: str
    lease: str
    job: str | None
    holder: str  # of its account
    host: str
    method: str
    path: str
    tool: str | None
    digest: str  # SHA-256 of the held request's salt and then its text
    created: float
    wait: float  # seconds for the owner to decide, and as long again for the call to be made
    expires: float
    repeats: str | None = None  # the approval with which this run last sent the same request
    approved: bool | None = None  # the owner's decision
    decided_by: str | None = None
    decided: float | None = None
    sent: bool = False  # or may have been
    answered: bool = False  # so that the same request again is no retry

    @property
    def account(self) -> Account:
        return Account(self.agent, self.secret, self.holder)

    @property
    def is_open(self) -> bool:
        """Whether its call might yet be made, unless it is past `expires`."""
        return self.state in ("waiting", "approved")

    def add(self, db: Queries, master: MasterKeys, fingerprint: str, held: HeldRequest) -> None:
        db.run(
            "UPDATE approvals SET fingerprint = NULL WHERE lease = ? AND fingerprint = ?",
            *(self.lease, fingerprint),
        )
        db.run(
            "INSERT INTO approvals VALUES (?, ?, ?, ?, 1, ?, ?)",
            *(self.id, self.lease, fingerprint, self.created, self.created, json_text(self)),
        )
        master.put(db, _label(self.id), msgspec.json.encode(held))

    def save(self, db: Queries, master: MasterKeys) -> None:
        sql = "UPDATE approvals SET is_open = ?, content = ? WHERE id = ?"
        db.run(sql, self.is_open, json_text(self), self.id)
        if not self.is_open:
            master.delete(db, _label(self.id))

    def request(self, db: Queries, master: MasterKeys) -> HeldRequest:
        """Only an open approval has one."""
        return msgspec.json.decode(master.get(db, _label(self.id)), type=HeldRequest)


_DECODER = msgspec.json.Decoder(Approval)


def find_approval(db: Queries, approval: str) -> Approval | None:
    """The approval with this id, if there is one."""
    return db.value(_DECODER.decode, "SELECT content FROM approvals WHERE id = ?", approval)


def latest_like(db: Queries, lease: str, fingerprint: str) -> Approval | None:
    """The run's latest approval for this very request."""
    sql = "SELECT content FROM approvals WHERE lease = ? AND fingerprint = ?"
    return db.value(_DECODER.decode, sql, lease, fingerprint)


def open_approvals(db: Queries) -> list[Approval]:
    """Oldest first."""
    rows = db.all("SELECT content FROM approvals WHERE is_open = 1 ORDER BY created, id")
    return [_DECODER.decode(content) for (content,) in rows]


def approvals_of(db: Queries, lease: str, limit: int) -> tuple[list[Approval], int]:
    """The first `limit` of a run's approvals, and the number of all."""
    sql = "SELECT content FROM approvals WHERE lease = ? ORDER BY created, id LIMIT ?"
    [(count,)] = db.all("SELECT COUNT(*) FROM approvals WHERE lease = ?", lease)
    return [_DECODER.decode(content) for (content,) in db.all(sql, lease, limit)], count


def unannounced(db: Queries, now: float) -> list[Approval]:
    """The waiting approvals that are due to be announced."""
    rows = db.all("SELECT content FROM approvals WHERE is_open = 1 AND announce_at <= ?", now)
    return [each for (row,) in rows if (each := _DECODER.decode(row)).state == "waiting"]


def announce_again(db: Queries, approval: str, at: float | None) -> None:
    """Say when it is next due to be announced, if ever."""
    db.run("UPDATE approvals SET announce_at = ? WHERE id = ?", at, approval)


def _label(approval: str) -> str:
    return f"approval/{approval}"
