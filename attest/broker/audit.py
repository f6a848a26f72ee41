"""The audit log: records chained by hash, under a head that the broker signs at every commit."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from attest.base.rate_limits import TokenBucket
from attest.broker.store.audit import Entry, add_entry
from attest.broker.store.schema import Queries, Store, put_setting, setting
from attest.errors import Refused, Unavailable
from attest.wire import statements

HEAD = "enclave-audit-head+jwt"
FORMAT = 1
_GENESIS = "0" * 64
_UNSIGNED = "unsigned audit head"
_COMPACT = json.JSONEncoder(separators=(",", ":"))
RECORDS_PER_SECOND = 1
RECORDS_BURST = 200

Details = Mapping[str, object]
_Record = Callable[[Queries, str, str, Details, Refused], None]  # as `Core.record`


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
            cause = f"The audit log's head is not this broker's: {error}."
            raise Refused("audit-head", cause) from None
        return cls(claims["number"], claims["hash"])


class AuditLog:
    """Appends records, and signs the head once for each commit."""

    def __init__(self, key: ec.EllipticCurvePrivateKey, clock: Callable[[], float]) -> None:
        self._key, self._public_key, self._clock = key, key.public_key(), clock
        self._last_signed: dict[str, Head] = {}

    def append(
        self, db: Queries, actor: str, action: str, details: Details, refusal: Refused | None = None
    ) -> None:
        """Add a record in the same transaction as the change that it describes."""
        head, at = db.notes.get(_UNSIGNED) or self._head(db), round(self._clock(), 3)
        fields = {"format": FORMAT, "time": at, "actor": actor, "action": action}
        whole = refusal and refusal.whole
        outcome = {"refusal": {"code": whole.code, "cause": whole.cause}} if whole else {}
        record = _COMPACT.encode({**fields, **outcome, "details": msgspec.to_builtins(details)})
        head = head.after(record)
        add_entry(db, Entry(head.number, record, head.hash))
        self.advance(db, head)

    def _head(self, db: Queries) -> Head:
        """Verify the stored head, so that we never sign a chain that someone else rewrote."""
        statement = setting(db, "audit-head")
        try:
            return self._last_signed.get(statement) or Head.verify(statement, self._public_key)
        except Refused as refusal:
            raise Unavailable(refusal.cause, "The store was altered. Restore a backup.") from None

    def advance(self, db: Queries, head: Head) -> None:
        db.notes[_UNSIGNED] = head
        db.before_commit(self._sign)  # so records that share a commit share a signature

    def _sign(self, db: Queries) -> None:
        if head := db.notes.get(_UNSIGNED):
            statement = statements.sign(HEAD, msgspec.structs.asdict(head), self._key)
            put_setting(db, "audit-head", statement)
            self._last_signed = {statement: head}


class RefusalLog:
    """Records unauthenticated refusals up to a rate, to spare the disk, and counts the rest."""

    def __init__(self, store: Store, record: _Record) -> None:
        self._store, self._record = store, record
        # Each kind of caller has its own limit, so that junk cannot hide a changed bundle.
        self._budgets = defaultdict[tuple[bool, bool], TokenBucket](
            lambda: TokenBucket(RECORDS_PER_SECOND, RECORDS_BURST)
        )
        self._unrecorded: Counter[str] = Counter()

    async def write(self, action: str, peer: str, refusal: Refused) -> None:
        if self.has_room_for(refusal):
            await self._write(action, {"peer": peer}, refusal)

    @asynccontextmanager
    async def auditing(self, action: str, peer: str) -> AsyncIterator[None]:
        """Record a refusal that the block raises, and raise it again."""
        try:
            yield
        except Refused as refusal:
            await self.write(action, peer, refusal)
            raise

    async def flush(self) -> None:
        if counts := dict(self._unrecorded):
            summary = Refused("flood", f"{sum(counts.values())} more requests were refused.")
            await self._write("summary", {"codes": counts}, summary)
            self._unrecorded -= Counter(counts)

    def has_room_for(self, refusal: Refused, *, genuine: bool = False, known: bool = False) -> bool:
        """Whether the refusal may have a record. If not, it is counted.

        `genuine` callers have shown a quote, and `known` ones a quote of code that a grant names.
        """
        if self._budgets[genuine, known].spend():
            return True
        self._unrecorded[refusal.code] += 1
        return False

    async def _write(self, action: str, details: Details, refusal: Refused) -> None:
        await self._store.write(lambda db: self._record(db, "anonymous", action, details, refusal))
