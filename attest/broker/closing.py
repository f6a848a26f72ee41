"""The end of a run: the enclave's closing statement, and the broker's countersignature.

The statement is its own credential, so any replica takes it, on any connection.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from attest.broker import jobs, leases, runs
from attest.broker.core import Core, digest
from attest.broker.holders import Caller, record
from attest.broker.leases import Lease
from attest.broker.messages import Word, decode
from attest.broker.refusals import StrangerLog
from attest.broker.store import Queries
from attest.errors import Refused
from attest.receipts import Asserted, Reported, read_closing
from attest.wire import statements

MAX_STATEMENT_CHARACTERS = 512 * 1024


class _Request(msgspec.Struct):
    lease: Word
    statement: Annotated[str, Meta(max_length=MAX_STATEMENT_CHARACTERS)]
    manifest: str
    reported: Reported = Reported()


class Closer:
    def __init__(self, core: Core, strangers: StrangerLog) -> None:
        self._core, self._strangers = core, strangers

    async def close(self, caller: Caller, body: bytes) -> str:
        """Return the countersignature."""
        core = self._core
        try:
            # 1. The key that the run's first quote bound signed it, for this broker, lease and job.
            request = decode(body, _Request)
            lease = await core.store.read(lambda db: leases.lease_by_id(db, request.lease))
            asserted = read_closing(
                request.statement,
                request.manifest,
                key=lease.key,
                broker=core.fingerprint,
                lease=lease.id,
                job=lease.job,
            )
        except Refused as refusal:
            await self._strangers.write("close", caller.peer, refusal)
            raise
        try:
            if not lease.ended:
                await leases.rate_again(core, lease)
            return await core.store.write(
                lambda db: self._countersign(db, caller, lease, asserted, request.reported)
            )
        except Refused as refusal:
            # An enclave can ask without end, so these records are rationed too.
            if self._strangers.has_room_for(failure := refusal, genuine=True):
                await core.store.write(
                    lambda db: record(core, db, caller, lease, "close", {}, failure)
                )
            raise

    def _countersign(
        self, db: Queries, caller: Caller, seen: Lease, asserted: Asserted, reported: Reported
    ) -> str:
        core, lease = self._core, leases.reload(db, seen)
        # 2. A run has one last word. Saying it again changes nothing.
        if lease.ended and (earlier := _earlier_answer(db, asserted)):
            return earlier
        # 3. The lease stands to the last, so a revoked or lapsed run gets no receipt.
        leases.require_standing(core, db, lease)
        # 4. Its files are the job's, so a hijacked agent cannot claim to have read another.
        _require_as_ordered(db, asserted)
        now = round(core.clock(), 3)
        ending = runs.Ending(
            statement=asserted.statement,
            reported=msgspec.to_builtins(reported),
            released=tuple(sorted(lease.held)),
            last_attested=lease.renewed,
            closed=now,
        )
        content = msgspec.json.encode(ending).decode()
        digests = {"opening": lease.opening, "ending": digest(content)}
        claims = {"lease": lease.id, **digests, "failures": asserted.failures}
        countersignature = statements.sign(statements.CLOSED, claims, core.statement_key)
        runs.keep_shared(db, {asserted.manifest_sha256: asserted.manifest.encode()})
        if not db.run(
            "UPDATE runs SET ending = ?, countersignature = ? WHERE lease = ?",
            *(content, countersignature, lease.id),
        ):
            raise Refused("unknown-run", "The broker kept no evidence of this run's start.")
        # 5. Nothing is released or relayed after the close, so the receipt misses nothing.
        lease.end(db, core.lease_time(db), "lease-finished", "The run has closed.")
        outcome = {"exit_status": asserted.exit_status, "failures": len(asserted.failures)}
        record(core, db, caller, lease, "close", {**outcome, **digests})
        return countersignature


def _require_as_ordered(db: Queries, asserted: Asserted) -> None:
    job = jobs.job_by_id(db, asserted.job) if asserted.job else None
    inputs, outputs = (job.inputs, set(job.outputs)) if job else ({}, set())
    if asserted.inputs != inputs or not outputs.issuperset(asserted.outputs):
        raise Refused("bad-closing", "The closing statement's sealed files are not its job's.")
    if outputs.difference(asserted.outputs) and not asserted.failures:
        raise Refused("bad-closing", "An output of the job is missing, and no failure says why.")


def _earlier_answer(db: Queries, asserted: Asserted) -> str | None:
    row = db.one("SELECT ending, countersignature FROM runs WHERE lease = ?", asserted.lease)
    if not (row and row[0]):
        return None
    kept = msgspec.json.decode(row[0], type=runs.Ending).statement
    # Less the signatures, since ECDSA has many for the same words.
    if kept.rpartition(".")[0] != asserted.statement.rpartition(".")[0]:
        raise Refused("already-closed", "The run has closed already, with another statement.")
    return str(row[1])
