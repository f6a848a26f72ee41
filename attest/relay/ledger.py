"""A call's lease, budget and records. All of it is in the store, so any process can relay.

A request and its bytes are paid for before they pass, and what a call did not use is refunded at
its end. So concurrent calls cannot overspend together, and a crash can only waste a little.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence

import msgspec

from attest.base.net.relayed import RelayRule
from attest.broker.core import Core
from attest.broker.leases import records, relaying
from attest.broker.leases.records import Lease
from attest.broker.leases.relaying import Account
from attest.broker.runs import records as runs
from attest.broker.store.schema import Queries, T
from attest.errors import Refused
from attest.relay.screening import Screened, choose_rule

MAX_SET_ASIDE = 256 * 1024  # bytes at a time, so that few of a stream's chunks wait for the disk
_SET_ASIDE_SHARE = 64  # and no more than this part of what is left, which other calls may need
_MAX_PATH_RECORDED = 256


class Call:
    def __init__(self, peer: str, host: str, lease: Lease, name: str) -> None:
        self.id = os.urandom(8).hex()
        self.peer, self.host = peer, host
        self.lease, self.name = lease, name
        self.account = Account.of(lease, name)
        self.request: Screened | None = None
        self.limits: tuple[int | None, int | None] = (None, None)  # requests, bytes
        self.admitted = False
        self.paid = self.sent = self.received = 0  # bytes
        self.version: int | None = None  # of the secret, once that has left
        self.status: int | None = None  # the upstream's
        self.refusal: Refused | None = None

    def leave(self, version: int, size: int) -> None:
        """The key is leaving, with `size` bytes of the body. Until now, the call cost nothing."""
        self.version = version
        self.sent += size

    def submit_to(self, rules: Sequence[RelayRule]) -> RelayRule:
        """The rule that allows this call. Asked before it starts, and while it lasts."""
        assert self.request  # noqa: S101 (for the type checker)
        self.limits = relaying.tightest(rules, self.lease.budget)
        return choose_rule(self.request, rules)


class Ledger:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._ended: list[Call] = []
        self._id, self._settled = os.urandom(16).hex(), 0  # calls before the first in `_ended`
        self._flushing = asyncio.Lock()

    async def rules(self, call: Call) -> list[RelayRule]:
        """Those that hold now for the call's lease and secret, or else a refusal."""
        rated = call.lease
        return await records.once_rated(
            self._core, rated, self._core.store.read, lambda db: self._rules(db, call, rated)
        )

    def _rules(self, db: Queries, call: Call, rated: Lease) -> list[RelayRule]:
        """`rated` has the newest rating, and after one try is no longer the call's own."""
        lease = call.lease = records.reload(db, rated)
        return relaying.rules_for(lease, records.require_standing(self._core, db, lease), call.name)

    async def admit(self, call: Call, length: int) -> RelayRule:
        """The decision that counts: durable, with its charge and record, before the key leaves."""
        rated = call.lease

        def work(db: Queries) -> tuple[RelayRule, int]:
            rule = call.submit_to(self._rules(db, call, rated))
            relaying.require_no_budget_escaped(db, call.lease, call.name)
            (requests, size), (max_requests, max_bytes) = call.account.spent(db), call.limits
            if max_requests is not None and requests >= max_requests:
                raise _spent(call, f"{max_requests:,} requests")
            if max_bytes is not None and size + max(length, 1) > max_bytes:
                raise _spent(call, f"{max_bytes:,} bytes")
            paid = 0 if max_bytes is None else _portion(max_bytes - size, length)
            call.account.charge(db, 1, paid)
            self._record(db, call, "relay", {})
            self._note_for_receipt(db, call, None)
            return rule, paid

        rule, call.paid = await records.once_rated(self._core, rated, self._spend, work)
        call.admitted = True
        return rule

    async def afford(self, call: Call, size: int) -> None:
        """Return once `size` more bytes are paid for."""
        while (limit := call.limits[1]) is not None and (short := _owed(call) + size) > 0:

            def work(db: Queries, limit: int = limit, short: int = short) -> int:
                if (paid := _portion(limit - call.account.spent(db)[1], short)) <= 0:
                    raise _spent(call, f"{limit:,} bytes")
                call.account.charge(db, 0, paid)
                return paid

            paid = await self._spend(work)
            call.paid += paid

    async def refuse(self, call: Call) -> None:
        def work(db: Queries) -> None:
            self._record(db, call, "relay", {}, call.refusal)
            self._note_for_receipt(db, call, _outcome(call))

        await self._core.store.write(work)

    def end(self, call: Call) -> None:
        """Its refund and its last record wait for `flush`, so that no request waits for them."""
        self._ended.append(call)

    async def flush(self) -> None:
        async with self._flushing:
            if not (ended := self._ended.copy()):
                return

            def settle(db: Queries) -> None:
                # An earlier try may have been committed unbeknown to us. Refund nothing twice.
                row = db.one("SELECT settled FROM relay_ledgers WHERE id = ?", self._id)
                for call in ended[row[0] - self._settled if row else 0 :]:
                    self._settle(db, call)
                db.run(
                    "INSERT INTO relay_ledgers VALUES (?, ?, ?) ON CONFLICT (id) "
                    "DO UPDATE SET settled = excluded.settled, changed = excluded.changed",
                    self._id,
                    self._settled + len(ended),
                    self._core.clock(),
                )

            await self._core.store.write(settle)
            del self._ended[: len(ended)]
            self._settled += len(ended)

    async def _spend(self, work: Callable[[Queries], T]) -> T:
        """A budget is not spent while it is owed a refund."""
        try:
            return await self._core.store.write(work)
        except Refused as refusal:
            if refusal.code != "budget-spent":
                raise
        await asyncio.shield(self.flush())  # the next flush must not overtake it
        return await self._core.store.write(work)

    def _settle(self, db: Queries, call: Call) -> None:
        # No refund after an overrun, or the last few bytes would pay for calls without end.
        overran = call.refusal and call.refusal.code == "budget-spent"
        size = max(0, _owed(call)) if overran else _owed(call)
        call.account.charge(db, -1 if call.version is None else 0, size)
        outcome = {"version": call.version, "status": call.status}
        outcome |= {"sent": call.sent, "received": call.received}
        self._record(db, call, "relay-end", outcome, call.refusal)
        runs.settle_call(db, call.lease.id, call.id, _outcome(call))

    def _note_for_receipt(self, db: Queries, call: Call, outcome: str | None) -> None:
        asked = {
            "secret": call.name,
            "host": call.host,
            "method": call.request and call.request.method,
            "path": call.request and call.request.path[:_MAX_PATH_RECORDED],
        }
        text = msgspec.json.encode(asked).decode()
        runs.note_call(db, call.lease.id, call.id, self._core.clock(), text, outcome)

    def _record(
        self,
        db: Queries,
        call: Call,
        action: str,
        details: Mapping[str, object],
        refusal: Refused | None = None,
    ) -> None:
        """No body, no header and no query: any of them may hold the owner's data."""
        lease, request = call.lease, call.request
        about = {
            "peer": call.peer,
            "lease": lease.id,
            "job": lease.job,
            "measurement": lease.facts.measurement,
            "policy": self._core.settings(db).policy_version,
            "call": call.id,
            "secret": call.name,
            "upstream": call.host,
            "method": request and request.method,
            "path": request and request.path[:_MAX_PATH_RECORDED],
        }
        self._core.record(db, f"agent:{lease.facts.agent}", action, {**about, **details}, refusal)


def _outcome(call: Call) -> str:
    fields = {"status": call.status, "sent": call.sent, "received": call.received}
    return msgspec.json.encode({**fields, "refusal": call.refusal and call.refusal.code}).decode()


def _owed(call: Call) -> int:
    return call.sent + call.received - call.paid


def _portion(left: int, needed: int) -> int:
    return min(left, needed + min(MAX_SET_ASIDE, left // _SET_ASIDE_SHARE))


def _spent(call: Call, budget: str) -> Refused:
    secret = f"{call.account.agent}/{call.name}"
    return Refused(
        "budget-spent",
        f"The call would exceed the budget of {budget} for {secret}.",
        f"The owner can raise it, or run `enclave broker budgets --reset {secret}`.",
    )
