"""The life of an approval. Each step is one transaction, so any replica can take the next.

    waiting -> approved -> used
            -> denied
    either of the first two -> expired

An approval belongs to one run and one request, byte for byte. When an SDK sends that request again,
it meets the same approval: it waits on it, or hears that it was denied or used.
"""

import hmac
import os
from collections.abc import Mapping
from typing import NamedTuple

from attest.base.net.relayed import period_text
from attest.broker.core import Core, pick
from attest.broker.store import spending
from attest.broker.store.approvals import (
    Approval,
    HeldRequest,
    find_approval,
    latest_like,
    open_approvals,
)
from attest.broker.store.encryption import digest
from attest.broker.store.leases import lease_by_id
from attest.broker.store.schema import Queries
from attest.broker.store.spending import Account, Tally, TallyKind
from attest.errors import Refused

MAX_OPEN = 256
MAX_OPEN_PER_BUDGET = 16
RETRY_SECONDS = 3600.0  # after a call is made, for which the same request may be a retry of it


class Request(NamedTuple):
    """A call that needs approval."""

    account: Account
    lease: str
    job: str | None
    host: str
    method: str
    path: str
    tool: str | None
    text: str  # all of it
    is_retry: bool  # by its own word


def ask(core: Core, db: Queries, request: Request, wait: float) -> str:
    """The id of the approval on which the call is to wait. Refuses if it has had its answer."""
    now, fingerprint = core.clock(), _fingerprint(core, request)
    if earlier := latest_like(db, request.lease, fingerprint):
        if now < earlier.expires and earlier.is_open:
            return earlier.id
        if _still_answers(earlier, now, is_retry=request.is_retry):
            raise _refusal(earlier)
    others = open_approvals(db)
    own = sum(each.account == request.account for each in others)
    if len(others) >= MAX_OPEN or own >= MAX_OPEN_PER_BUDGET:
        raise Refused(
            "too-many-approvals",
            "Too many calls are waiting for the owner.",
            "The owner can answer them: see `enclave broker approvals`.",
        )
    held = HeldRequest(request.text, os.urandom(16).hex())
    approval = Approval(
        id=os.urandom(8).hex(),
        **pick(request, "lease", "job", "host", "method", "path", "tool"),
        **pick(request.account, "agent", "holder"),
        secret=request.account.name,
        digest=digest(held.salt + held.text),
        created=now,
        wait=wait,
        expires=now + wait,
        repeats=earlier.id if earlier and earlier.sent else None,
    )
    approval.add(db, core.master, fingerprint, held)
    _record(core, db, f"agent:{approval.agent}", "hold", approval, {})
    return approval.id


def is_approved(core: Core, db: Queries, approval_id: str) -> bool:
    """False while it waits. Refuses if the call can never be made."""
    return _require_open(core, db, approval_id).state == "approved"


def use(core: Core, db: Queries, approval_id: str) -> None:
    """Call this in the transaction that admits the call, so that only one call can."""
    approval = _require_open(core, db, approval_id)
    if approval.state != "approved":
        raise _refusal(approval)
    approval.state, approval.sent, approval.expires = "used", True, core.clock() + RETRY_SECONDS
    approval.save(db, core.master)


def note_end(core: Core, db: Queries, approval_id: str, *, sent: bool, answered: bool) -> None:
    """Note how its call ended. Until then, it counts as sent and never answered."""
    if approval := find_approval(db, approval_id):
        approval.sent, approval.answered = sent, answered
        approval.save(db, core.master)


def decide(
    core: Core, db: Queries, approval: Approval, actor: str, *, approved: bool, reason: str
) -> None:
    """Record the owner's answer. An approval that has not been used can still be denied."""
    approval.state = "approved" if approved else "denied"
    approval.approved, approval.decided_by, approval.decided = approved, actor, core.clock()
    approval.expires = approval.decided + approval.wait
    approval.save(db, core.master)
    _count(db, approval, "approved" if approved else "denied", actor)
    _record(core, db, actor, "approve" if approved else "deny", approval, {"reason": reason})


def is_live(core: Core, db: Queries, approval: Approval) -> bool:
    """Whether its call might yet be made."""
    try:
        lease_by_id(db, approval.lease).require_live(core.lease_time(db))
    except Refused:
        return False
    return approval.is_open and core.clock() < approval.expires


async def expire_overdue(core: Core) -> None:
    """Erase the requests whose time is up, or whose runs have ended. `serve` calls this."""

    def overdue(db: Queries) -> list[Approval]:
        return [each for each in open_approvals(db) if not is_live(core, db, each)]

    def expire(db: Queries) -> None:
        for approval in overdue(db):
            approval.state, approval.expires = "expired", core.clock() + approval.wait
            approval.save(db, core.master)
            _count(db, approval, "expired", "")
            _record(core, db, "broker", "expire-approval", approval, {})

    if await core.store.read(overdue):
        await core.store.write(expire)


def _still_answers(earlier: Approval, now: float, *, is_retry: bool) -> bool:
    """Whether the same request again gets this approval's answer, and not one of its own."""
    if earlier.state == "used":
        return now < earlier.expires and earlier.sent and (is_retry or not earlier.answered)
    if earlier.state == "denied":
        return now < earlier.expires
    return is_retry and (earlier.is_open or now < earlier.expires)


def _require_open(core: Core, db: Queries, approval_id: str) -> Approval:
    if (approval := find_approval(db, approval_id)) is None:
        raise Refused("approval-expired", "The broker no longer knows this call's approval.")
    lease_by_id(db, approval.lease).require_live(core.lease_time(db))
    if not approval.is_open or core.clock() >= approval.expires:
        raise _refusal(approval)
    return approval


def _refusal(approval: Approval) -> Refused:
    if approval.state == "denied":
        return Refused("approval-denied", f"The owner denied this call (approval {approval.id}).")
    if approval.state == "used":
        return Refused(
            "approval-used",
            f"This call has already been made, under approval {approval.id}, and is not repeated.",
            "Find out from the server whether it took effect.",
        )
    return Refused(
        "approval-expired",
        f"The call was not approved and made within {period_text(approval.wait)} "
        f"(approval {approval.id}).",
        "The owner answers with `enclave broker approve ID`, or can raise `approve_within`.",
    )


def _fingerprint(core: Core, request: Request) -> str:
    """Keyed, so that whoever reads the store cannot test guesses at a request."""
    scalar = core.statement_key.private_numbers().private_value.to_bytes(32)
    key = hmac.digest(scalar, b"enclave-runner approval", "sha256")
    return hmac.new(key, f"{request.account.name}\n{request.text}".encode(), "sha256").hexdigest()


def _count(db: Queries, approval: Approval, kind: TallyKind, actor: str) -> None:
    spending.charge(db, approval.account, spending.Amounts())  # so that `budgets` lists it
    spending.add_tally(db, approval.account, kind, actor, Tally(1), trusted=True)


def _record(
    core: Core, db: Queries, actor: str, action: str, approval: Approval, more: Mapping[str, object]
) -> None:
    about = pick(approval, "lease", "job", "secret", "method", "path", "tool", "digest")
    details = {"approval": approval.id, "upstream": approval.host, **about, **more}
    core.record(db, actor, action, details)
