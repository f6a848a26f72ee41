"""Vouching for a clean room to the lease holder that called it. The room itself gets nothing."""

from typing import Annotated

import msgspec
from msgspec import Meta

from attest.broker.appraisal import Appraisal
from attest.broker.leases.holders import (
    Caller,
    Holders,
    grants_for,
    rate_again,
    record,
    reload,
    require_standing,
)
from attest.broker.store.encryption import digest
from attest.broker.store.leases import Lease
from attest.broker.store.revocations import require_unrevoked
from attest.broker.store.schema import Queries
from attest.errors import Refused
from attest.evidence.messages import Word, decode
from attest.wire import rooms, statements
from attest.wire.encoding import canonical_json

_Key = Annotated[dict[Word, Word], Meta(max_length=4)]
_SWAPPED = "The host passed on something other than this call's own room."


class _Evidence(msgspec.Struct):
    """The host's word, until the quote is found to cover it."""

    lease: Word
    caller: _Key
    room: _Key
    quote: bytes


class _Request(msgspec.Struct):
    caller: _Key  # the holder's own word, over its pinned TLS
    evidence: _Evidence


class Vouching(Holders):
    """Signs a voucher for a clean room that attested for this lease and this call."""

    async def vouch(self, caller: Caller, body: bytes) -> str:
        core = self._core

        def issue(db: Queries) -> str:
            lease = reload(db, seen)
            measurement = self._require_granted(db, lease, room)
            keys = {"caller": request.caller, "room": request.evidence.room}
            noted = {"room": measurement, "keys": digest(canonical_json(keys))}
            record(core, db, caller, lease, "room", noted)
            claims = {"lease": lease.id, "measurement": measurement, **keys}
            return statements.sign(rooms.VOUCHER, claims, core.statement_key)

        # 1. The caller holds a live lease.
        async with self._holding(caller, "room") as seen:
            await rate_again(core, seen)
            request = decode(body, _Request)
            room = await self._verify(request, seen)
            return await core.store.write(issue)

    async def _verify(self, request: _Request, lease: Lease) -> Appraisal:
        core, evidence, tee = self._core, request.evidence, lease.facts.tee
        # 2. The quote comes from an unrevoked platform under our root, and no debug enclave.
        # 3. It covers the room's key, so the host has not put its own there.
        bound = rooms.report_data(evidence.lease, evidence.caller, evidence.room)
        source = await core.store.read(lambda db: core.collateral_of(db, tee))
        try:
            room = await core.platforms.verify(tee, evidence.quote, bound, source, core.now())
        except Refused as refusal:
            if refusal.code != "binding-mismatch":
                raise
            cause = "The room's quote does not cover these keys."
            raise Refused(refusal.code, cause, _SWAPPED) from None
        # 4. It was made for this lease and this call, so no earlier snippet has had the room's key.
        if evidence.lease != lease.id:
            raise Refused("room-of-another-lease", "The room attested for another lease.", _SWAPPED)
        if evidence.caller != request.caller:
            raise Refused("room-of-another-call", "The room attested for another call.", _SWAPPED)
        # 5. It shares the caller's platform, and so whatever the grant asks of that and its host.
        if room.claims.ppid != lease.facts.ppid:
            raise Refused("room-elsewhere", "The room is not on the caller's platform.", _SWAPPED)
        return room

    def _require_granted(self, db: Queries, lease: Lease, room: Appraisal) -> str:
        """Return the room's measurement."""
        # 6. The lease stands, and would stand on the room's TCB too.
        require_standing(self._core, db, lease)
        facts, measurement = lease.facts, room.claims.measurement
        if runner := room.claims.runner:
            # In a VM the room's name is the runner's word. So that runner must serve the caller's
            # bundle, and the grants judge its firmware and image as they do the caller's.
            if not runner.room or measurement != facts.measurement:
                raise Refused("room-elsewhere", "The room is not in the caller's VM.", _SWAPPED)
            facts, measurement = facts.with_claims(facts.tee, room.claims), runner.room
        grants = grants_for(self._core, db, room.rating.applied_to(facts))
        # 7. A grant that holds names this code as its room.
        require_unrevoked(db, "measurement", measurement)
        if not any(measurement in grant.rooms for grant in grants):
            raise Refused(
                "room-not-granted",
                f"The room's measurement is {measurement}, which no grant of this agent names.",
                "If this is the bundle that you built, run `enclave broker allow BUNDLE`.",
            )
        return measurement
