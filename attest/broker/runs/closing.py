"""The end of a run: the enclave's closing statement, and the broker's countersignature.

The statement is its own credential, so any replica takes it, on any connection. A host that
kept it through an outage can hand it in late.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from attest.broker.core import Core
from attest.broker.leases.holders import (
    Caller,
    grants_for,
    rate_again,
    record,
    record_refusal,
    reload,
    require_standing,
)
from attest.broker.store import runs
from attest.broker.store.encryption import digest
from attest.broker.store.hosts import find_hosts
from attest.broker.store.leases import LAPSED, Lease, lease_by_id, lease_of_run
from attest.broker.store.orders import terms_by_id
from attest.broker.store.schema import Queries, json_text
from attest.errors import Refused
from attest.evidence.messages import Word, decode
from attest.receipts import Asserted, Reported, read_closing
from attest.wire import statements

MAX_STATEMENT_CHARACTERS = 512 * 1024


class Request(msgspec.Struct):
    """What a guest sends as it closes. With `late`, someone else sends it on the guest's behalf."""

    lease: Word
    statement: Annotated[str, Meta(max_length=MAX_STATEMENT_CHARACTERS)]
    manifest: str
    reported: Reported = Reported()
    late: bool = False


async def close(core: Core, caller: Caller, body: bytes) -> str:
    """Close a run for whoever reaches the broker, and return the countersignature."""
    async with core.refusals.auditing("close", caller.peer):
        request = decode(body, Request)
        if earlier := await _closed_already(core, request):
            return earlier
        lease, asserted = await _authenticate(core, request)
    return await _countersign(core, caller, request, lease, asserted, by_owner=False)


async def close_for_owner(core: Core, caller: Caller, request: Request) -> None:
    """As `close`, for an admin, whose refusals are all recorded."""
    if not await _closed_already(core, request):
        lease, asserted = await _authenticate(core, request)
        await _countersign(core, caller, request, lease, asserted, by_owner=True)


async def _closed_already(core: Core, request: Request) -> str | None:
    """The answer that a late statement's guest never heard. Its lease may be long forgotten."""
    if not request.late:
        return None
    kept, answer = await core.store.read(lambda db: runs.closing_of(db, request.lease))
    return answer if kept == request.statement else None


async def _authenticate(core: Core, request: Request) -> tuple[Lease, Asserted]:
    """The run that a statement is for, and what it says, or else a refusal."""
    # 1. The key that the run's first quote bound signed it, for this broker, lease and job.
    find = lease_of_run if request.late else lease_by_id
    lease = await core.store.read(lambda db: find(db, request.lease))
    return lease, read_closing(
        request.statement,
        request.manifest,
        key=lease.key,
        broker=core.fingerprint,
        lease=lease.id,
        job=lease.job,
    )


async def _countersign(
    core: Core, caller: Caller, request: Request, lease: Lease, said: Asserted, *, by_owner: bool
) -> str:
    """Close the run that `_authenticate` found, if today's policy and collateral allow it."""
    try:
        if request.late:  # the lease may be so old that its platform's sample is gone
            quote = await core.store.read(lambda db: runs.first_quote(db, lease.id))
            rating = await core.platforms.rate_quote(lease.facts.tee, quote, core.now())
            lease.facts = rating.applied_to(lease.facts)
        elif not lease.ended:
            await rate_again(core, lease)
        return await core.store.write(lambda db: _close(core, db, caller, request, lease, said))
    except Refused as refusal:
        # An enclave can ask without end, so its records are rate-limited too.
        if by_owner or core.refusals.has_room_for(refusal, genuine=True):
            await record_refusal(core, caller, lease, "close", refusal)
        raise


def _close(
    core: Core, db: Queries, caller: Caller, request: Request, seen: Lease, asserted: Asserted
) -> str:
    lease = reload(db, seen, lease_of_run if request.late else lease_by_id)
    # 2. A run has one closing statement. Sending it again changes nothing.
    kept, earlier = runs.closing_of(db, lease.id) if lease.ended else (None, None)
    # The signatures are not compared, since ECDSA has many for the same statement.
    if kept and kept.rpartition(".")[0] != asserted.statement.rpartition(".")[0]:
        raise Refused("already-closed", "The run has closed already, with another statement.")
    if earlier:
        return earlier
    # 3. The lease is judged once more, so a revoked run gets no receipt. One whose lease has only
    #    lapsed gets a receipt that says it closed late.
    if request.late:
        if lease.ended and lease.ended[0] != LAPSED:
            raise Refused(*lease.ended)
        grants_for(core, db, lease.facts)
        _require_host_enrolled(db, lease)
    else:
        require_standing(core, db, lease)
    # 4. Its files are the job's, so a hijacked agent cannot claim to have read another.
    _require_as_ordered(db, asserted)
    ending = runs.Ending(
        statement=asserted.statement,
        reported=msgspec.to_builtins(request.reported),
        released=tuple(sorted(lease.held)),
        last_attested=lease.renewed,
        closed=round(core.clock(), 3),
        late=request.late,
    )
    content = json_text(ending)
    digests = {"opening": lease.opening, "ending": digest(content)}
    claims = {"lease": lease.id, **digests, "failures": asserted.failures}
    countersignature = statements.sign(statements.CLOSED, claims, core.statement_key)
    runs.keep_shared(db, {asserted.manifest_sha256: asserted.manifest.encode()})
    runs.close_run(db, lease.id, content, countersignature)
    # 5. Nothing is released or relayed after the close, so the receipt misses nothing.
    lease.end(db, core.lease_time(db), "lease-finished", "The run has closed.")
    outcome = {"exit_status": asserted.exit_status, "failures": len(asserted.failures)}
    record(core, db, caller, lease, "close", {**outcome, "late": request.late, **digests})
    return countersignature


def _require_host_enrolled(db: Queries, lease: Lease) -> None:
    """Removing a host ends only its live leases, and another machine may have its name by now."""
    if host := runs.opening_of(db, lease.id).host:
        enrolled = find_hosts(db, name=host["name"], ek=host["ek"])
        if not any(each.approved for each in enrolled):
            raise Refused("unenrolled-tpm", f"The owner has removed the host {host['name']}.")


def _require_as_ordered(db: Queries, asserted: Asserted) -> None:
    job = terms_by_id(db, asserted.job) if asserted.job else None
    inputs, outputs = (job.inputs, set(job.outputs)) if job else ({}, set())
    if asserted.inputs != inputs or not outputs.issuperset(asserted.outputs):
        raise Refused("bad-closing", "The closing statement's sealed files are not its job's.")
    if outputs.difference(asserted.outputs) and not asserted.failures:
        raise Refused("bad-closing", "An output of the job is missing, and no failure says why.")
