"""Reading the audit log, verifying it, and writing it as OCSF."""

from collections.abc import AsyncIterator
from typing import Any

from attest.base import ocsf
from attest.broker.admin.base import AdminBase, reads, reads_store
from attest.broker.audit import Head
from attest.broker.store.audit import Entry, count_entries, entries_after
from attest.broker.store.schema import Queries, setting
from attest.errors import Refused
from attest.identity import BrokerIdentity
from attest.wire.keys import from_jwk

_API_ACTIVITY = 6003
_CREATE, _READ, _UPDATE, _DELETE = 1, 2, 3, 4
_ACTIVITIES = {  # by an action's first word; the rest update something
    **dict.fromkeys(["init", "attest", "enrol", "token", "add", "join"], _CREATE),
    "release": _READ,
    **dict.fromkeys(
        ["delete", "remove", "revoke", "finish", "close", "cancel", "distrust"], _DELETE
    ),
}
PAGE_RECORDS = 1000


class AuditAdmin(AdminBase):
    """The audit log, unverified. `AuditTrail` checks it."""

    @reads
    async def identify(self) -> BrokerIdentity:
        """The broker's public identity."""
        return self.core.identity

    @reads_store
    def audit_head(self, db: Queries) -> tuple[str, int]:
        """The signed head, and the number of the last record at the same instant."""
        return setting(db, "audit-head"), count_entries(db)

    @reads_store
    def audit_page(self, db: Queries, after: int = 0) -> list[Entry]:
        """The next records after the one with this number."""
        return entries_after(db, max(-1, min(after, 2**62)), PAGE_RECORDS)


class AuditTrail:
    """The log up to the head that was signed when `open` was called."""

    def __init__(self, admin: AuditAdmin, identity: BrokerIdentity, head: str, last: int) -> None:
        self._admin, self._key = admin, from_jwk(identity.statement_key)
        self.identity, self.statement = identity, head
        self.head = Head.verify(head, self._key)
        if last != self.head.number:
            raise _broken(f"It ends at record {last}; its signed head is at {self.head.number}.")

    @classmethod
    async def open(cls, admin: AuditAdmin) -> "AuditTrail":
        return cls(admin, await admin.identify(), *await admin.audit_head())

    async def entries(self, earlier_head: str | None = None) -> AsyncIterator[Entry]:
        """Yield each record. They are proved only once the iteration ends without Refused.

        A store put back to an older copy has a good head too. Only `earlier_head`, a signed head
        that was kept elsewhere, shows that.
        """
        anchor = Head() if earlier_head is None else Head.verify(earlier_head, self._key)
        if anchor.number > self.head.number:
            raise _broken(f"It ends at record {self.head.number}, but once had {anchor.number}.")
        chain = Head()
        while chain.number < self.head.number and (
            page := await self._admin.audit_page(chain.number)
        ):
            for entry in page[: self.head.number - chain.number]:
                chain = chain.after(entry.record)
                if chain != Head(entry.number, entry.hash):
                    raise _broken(f"Record {chain.number} was changed or removed.")
                if chain.number == anchor.number and chain != anchor:
                    raise _broken(f"Up to record {anchor.number}, it is not the log seen before.")
                yield entry
        if chain != self.head:
            raise _broken("Its records do not lead to its signed head.")


def to_ocsf(entry: Entry, identity: BrokerIdentity) -> dict[str, Any]:
    """An API Activity event. `raw_data` is the text that the chain's hash covers."""
    fields = entry.fields
    refusal, details = fields.get("refusal"), fields["details"]
    activity = _ACTIVITIES.get(fields["action"].partition("-")[0], _UPDATE)
    peer = details.get("peer")
    return {
        **ocsf.base_event(
            _API_ACTIVITY,
            activity,
            fields["time"],
            ocsf.MEDIUM if refusal else ocsf.INFORMATIONAL,
            simulated=identity.simulated,
            uid=entry.hash,
            sequence=entry.number,
        ),
        "status_id": ocsf.FAILURE if refusal else ocsf.SUCCESS,
        **({"status_code": refusal["code"], "status_detail": refusal["cause"]} if refusal else {}),
        "actor": {"user": {"name": fields["actor"]}},
        "api": {"operation": fields["action"]},
        "src_endpoint": {"ip": peer} if peer else {"name": "admin"},
        "unmapped": details,
        "raw_data": entry.record,
    }


def _broken(cause: str) -> Refused:
    return Refused(
        "audit-chain",
        f"The audit log has been tampered with. {cause}",
        "Keep the store as evidence, and compare it with a backup.",
    )
