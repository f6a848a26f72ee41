"""The audit log: records chained by hash, under a head that the broker signs at every commit."""

import hashlib
import json
from collections.abc import Mapping

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from attest.broker.store.audit import Entry, add_entry
from attest.broker.store.schema import Queries, put_setting, setting
from attest.errors import Refused, Unavailable
from attest.wire import statements

HEAD = "enclave-audit-head+jwt"
FORMAT = 1
_GENESIS = "0" * 64
_UNSIGNED = "unsigned audit head"
_COMPACT = json.JSONEncoder(separators=(",", ":"))


class Head(msgspec.Struct, frozen=True):
    """The number of a record, and the hash of the chain up to it."""

    number: int = 0
    hash: str = _GENESIS

    def after(self, record: str) -> "Head":
        digest = hashlib.sha256((self.hash + record).encode()).hexdigest()
        return Head(self.number + 1, digest)

    @classmethod
    def verify(cls, statement: str, key: ec.EllipticCurvePublicKey) -> "Head":
        try:
            claims = statements.verify(HEAD, statement.strip(), key)
        except ValueError as error:
            raise Refused(
                "audit-head", f"The audit log's head is not this broker's: {error}."
            ) from None
        return cls(claims["number"], claims["hash"])


class AuditLog:
    """Appends records, and signs the head once for each commit."""

    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key
        self._last_signed: dict[str, Head] = {}

    def start(self, db: Queries) -> None:
        self._advance(db, Head())

    def append(
        self,
        db: Queries,
        at: float,
        actor: str,
        action: str,
        details: Mapping[str, object],
        refusal: Refused | None = None,
    ) -> None:
        """Add a record in the same transaction as the change that it describes."""
        head = db.notes.get(_UNSIGNED) or self._head(db)
        fields = {"format": FORMAT, "time": at, "actor": actor, "action": action}
        whole = refusal and refusal.whole
        outcome = {"refusal": {"code": whole.code, "cause": whole.cause}} if whole else {}
        record = _COMPACT.encode({**fields, **outcome, "details": msgspec.to_builtins(details)})
        head = head.after(record)
        add_entry(db, Entry(head.number, record, head.hash))
        self._advance(db, head)

    def _head(self, db: Queries) -> Head:
        """Verify the stored head, so that we never sign a chain that someone else rewrote."""
        statement = setting(db, "audit-head")
        try:
            return self._last_signed.get(statement) or Head.verify(
                statement, self._key.public_key()
            )
        except Refused as refusal:
            raise Unavailable(refusal.cause, "The store was altered. Restore a backup.") from None

    def _advance(self, db: Queries, head: Head) -> None:
        db.notes[_UNSIGNED] = head
        db.before_commit(self._sign)  # so records that share a commit share a signature

    def _sign(self, db: Queries) -> None:
        if head := db.notes.get(_UNSIGNED):
            claims = {"number": head.number, "hash": head.hash}
            statement = statements.sign(HEAD, claims, self._key)
            put_setting(db, "audit-head", statement)
            self._last_signed = {statement: head}
