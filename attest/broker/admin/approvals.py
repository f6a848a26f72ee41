"""Seeing the calls that wait for the owner, and answering them."""

import msgspec

from attest.base.documents import text
from attest.broker.admin.base import AdminBase, changes_store, checked, checked_reason, reads_store
from attest.broker.leases import approvals, webhook
from attest.broker.leases.webhook import Webhook
from attest.broker.store.approvals import Approval, HeldRequest, find_approval, open_approvals
from attest.broker.store.schema import Queries
from attest.errors import BadInput, Refused

_LIST = "See `enclave broker approvals`."
_ID = text(str.lower, pattern="[0-9a-fA-F]{16}", remedy=f"An id is 16 hex digits. {_LIST}")


class ApprovalAdmin(AdminBase):
    """Approvals, and the webhook that announces them."""

    @reads_store
    def approvals(self, db: Queries) -> list[Approval]:
        """The calls that wait for an answer, oldest first."""
        waiting = (each for each in open_approvals(db) if each.state == "waiting")
        return [each for each in waiting if approvals.is_live(self.core, db, each)]

    @changes_store  # it changes nothing, but a body is not for a read-only credential
    def held_request(self, db: Queries, approval: str) -> HeldRequest:
        """All that the call would send, less the secret."""
        return self._open(db, approval).request(db, self.core.master)

    @changes_store
    def approve(self, db: Queries, approval: str, reason: str = "") -> Approval:
        """Let the call be made, once. Approving it again changes nothing."""
        found, reason = self._open(db, approval), checked_reason(reason)
        if found.state == "waiting":
            approvals.decide(self.core, db, found, self._actor, approved=True, reason=reason)
        return found

    @changes_store
    def deny(self, db: Queries, approval: str, reason: str = "") -> Approval:
        """Refuse the call, even if it is approved, so long as it has not been made."""
        found, reason = self._open(db, approval), checked_reason(reason)
        approvals.decide(self.core, db, found, self._actor, approved=False, reason=reason)
        return found

    @changes_store
    def set_webhook(self, db: Queries, hook: Webhook | None) -> str | None:
        """Announce each call that waits to this webhook, or to none. Return its origin."""
        origin = None
        if hook is None:
            self.core.master.delete(db, webhook.LABEL)
        else:
            origin = hook.address()[0].origin
            if hook.ca:
                hook.tls()
            self.core.master.put(db, webhook.LABEL, msgspec.json.encode(hook))
        self._record(db, "set-webhook", origin=origin)
        return origin

    @reads_store
    def webhook(self, db: Queries) -> str | None:
        """The origin of the webhook, if there is one."""
        hook = webhook.stored_webhook(self.core, db)
        return hook.address()[0].origin if hook else None

    def _open(self, db: Queries, approval: str) -> Approval:
        if (found := find_approval(db, checked(_ID, approval.strip(), "id"))) is None:
            raise BadInput("This broker knows no such approval.", _LIST)
        if not approvals.is_live(self.core, db, found):
            fates = {"denied": "was denied", "used": "was approved, and has been made"}
            fate = fates.get(found.state, "waits no longer: its time is up, or its run has ended")
            raise Refused("approval-closed", f"That call {fate}.", _LIST)
        return found
