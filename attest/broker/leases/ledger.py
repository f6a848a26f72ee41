"""The relay's `Ledger`. All of it is in the store, so any process can relay.

A request and its bytes are paid for before they pass, and what a call did not use is refunded at
its end. So concurrent calls cannot overspend together, and a crash can only waste a little.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence

from attest.base.net.relayed import RelayRule
from attest.broker.core import Core
from attest.broker.leases import relaying
from attest.broker.leases.holders import once_rated, reload, require_standing
from attest.broker.secrets import SecretSource
from attest.broker.store import relay as tables
from attest.broker.store.encryption import digest
from attest.broker.store.leases import Lease, lease_by_id
from attest.broker.store.schema import Queries, T, json_text
from attest.errors import Refused
from attest.relay.ledger import Call, Secret
from attest.relay.refusals import explanation

MAX_RESERVED = 256 * 1024  # bytes at a time, so that few of a stream's chunks wait for the disk
_RESERVED_SHARE = 64  # and no more than this part of what is left, which other calls may need
_MAX_PATH_RECORDED = 256


class StoreLedger:
    """The `attest.relay.ledger.Ledger` of one relay process."""

    def __init__(self, core: Core, secrets: SecretSource) -> None:
        self.core, self.secrets = core, secrets
        self.ended: list[_Entry] = []
        self._id, self._settled = os.urandom(16).hex(), 0  # calls before the first in `ended`
        self._flushing = asyncio.Lock()

    async def authorise(self, call: Call) -> "_Entry":
        def find(db: Queries) -> _Entry:
            if not (row := tables.find_token(db, digest(call.credential.token))):
                raise Refused("unknown-token", "This broker has issued no such lease token.")
            return _Entry(self, call, lease_by_id(db, row[0]), row[1])

        return await self.core.store.read(find)

    async def record_unauthenticated(self, peer: str, refusal: Refused) -> None:
        await self.core.refusals.write("relay", peer, refusal)

    async def flush(self) -> None:
        async with self._flushing:
            if not (ended := self.ended.copy()):
                return
            total = self._settled + len(ended)

            def settle(db: Queries) -> None:
                # An earlier try may have been committed without our knowing. Refund nothing twice.
                stored = tables.settled_calls(db, self._id) or self._settled
                for entry in ended[stored - self._settled :]:
                    entry.settle(db)
                tables.put_settled_calls(db, self._id, total, self.core.clock())

            await self.core.store.write(settle)
            del self.ended[: len(ended)]
            self._settled = total

    async def spend(self, work: Callable[[Queries], T]) -> T:
        """Run `work` in a write. If it finds a budget spent, pay the refunds due and try again."""
        try:
            return await self.core.store.write(work)
        except Refused as refusal:
            if refusal.code != "budget-spent":
                raise
        await asyncio.shield(self.flush())  # the next flush must not overtake it
        return await self.core.store.write(work)


class _Entry:
    """The `attest.relay.ledger.Entry` of one call."""

    def __init__(self, ledger: StoreLedger, call: Call, lease: Lease, name: str) -> None:
        self._ledger, self._core = ledger, ledger.core
        self._call, self._lease, self._name = call, lease, name
        self._id = os.urandom(8).hex()
        self._secret_name = f"{lease.facts.agent}/{name}"
        self._limits = relaying.UNLIMITED
        self._paid = 0  # bytes
        self.lease, self.holder = lease.id, (lease.id, name)
        # Never the lease itself: code in an enclave can get a fresh one whenever it likes.
        spender = lease.job or lease.facts.measurement or ""
        self.account = tables.Account(lease.facts.agent, name, spender)

    async def admit(self, length: int) -> RelayRule:
        rated = self._lease

        def work(db: Queries) -> tuple[RelayRule, int]:
            rule = self.apply(self._rules(db, rated))
            relaying.require_no_budget_escaped(db, self._lease, self._name)
            requests, size = tables.spent(db, self.account)
            max_requests, max_bytes = self._limits
            if max_requests is not None and requests >= max_requests:
                raise self._over_budget(f"{max_requests:,} requests")
            if max_bytes is not None and size + max(length, 1) > max_bytes:
                raise self._over_budget(f"{max_bytes:,} bytes")
            paid = 0 if max_bytes is None else _reservation(max_bytes - size, length)
            tables.charge(db, self.account, 1, paid)
            self._record_start(db, None)
            return rule, paid

        rule, self._paid = await once_rated(self._core, rated, self._ledger.spend, work)
        return rule

    async def read_secret(self) -> Secret:
        secret = await self._ledger.secrets.read(self.account.agent, self._name, self._lease.job)
        if secret is None:
            raise Refused("secret-not-set", f"The secret {self._secret_name} has no value.")
        return Secret(self._secret_name, secret.version, secret.value)

    async def charge(self, size: int) -> None:
        while (limit := self._limits[1]) is not None and (short := self._owed() + size) > 0:

            def work(db: Queries, limit: int = limit, short: int = short) -> int:
                if (paid := _reservation(limit - tables.spent(db, self.account)[1], short)) <= 0:
                    raise self._over_budget(f"{limit:,} bytes")
                tables.charge(db, self.account, 0, paid)
                return paid

            paid = await self._ledger.spend(work)
            self._paid += paid

    async def current_rules(self) -> list[RelayRule]:
        core, rated = self._core, self._lease
        return await once_rated(core, rated, core.store.read, lambda db: self._rules(db, rated))

    def apply(self, rules: Sequence[RelayRule]) -> RelayRule:
        self._limits = relaying.tightest(rules, self._lease.budget)
        return self._call.choose_rule(rules)

    async def record_refusal(self) -> None:
        await self._core.store.write(lambda db: self._record_start(db, self._outcome()))

    def record_end(self) -> None:
        self._ledger.ended.append(self)

    def settle(self, db: Queries) -> None:
        call = self._call
        # No refund after an overrun, or the last few bytes would pay for calls without end.
        overran = call.refusal and call.refusal.code == "budget-spent"
        size = max(0, self._owed()) if overran else self._owed()
        tables.charge(db, self.account, -1 if call.version is None else 0, size)
        self._audit(db, "relay-end", {"version": call.version, **self._counts()})
        tables.settle_call(db, self._lease.id, self._id, self._outcome())

    def _rules(self, db: Queries, rated: Lease) -> list[RelayRule]:
        """`rated` is the object that `once_rated` updates, which `_lease` is only at first."""
        lease = self._lease = reload(db, rated)
        return relaying.rules_for(lease, require_standing(self._core, db, lease), self._name)

    def _record_start(self, db: Queries, done: str | None) -> None:
        self._audit(db, "relay", {})
        asked = {"secret": self._name, "host": self._call.host, **self._method_and_path()}
        tables.note_call(db, self._lease.id, self._id, self._core.clock(), json_text(asked), done)

    def _audit(self, db: Queries, action: str, details: Mapping[str, object]) -> None:
        call, lease = self._call, self._lease
        about = {
            "peer": call.peer,
            "lease": lease.id,
            "job": lease.job,
            "measurement": lease.facts.measurement,
            "policy": self._core.settings(db).policy_version,
            "call": self._id,
            "secret": self._name,
            "upstream": call.host,
            **self._method_and_path(),
            **details,
            **({"remedy": call.refusal.remedy} if call.refusal and call.refusal.remedy else {}),
        }
        self._core.record(db, f"agent:{lease.facts.agent}", action, about, call.refusal)

    def _method_and_path(self) -> dict[str, object]:
        """No body, header or query is recorded: any of them may hold the owner's data."""
        if (request := self._call.request) is None:
            return {"method": None, "path": None}
        return {"method": request.method, "path": request.path[:_MAX_PATH_RECORDED]}

    def _counts(self) -> dict[str, object]:
        call = self._call
        return {"status": call.status, "sent": call.sent, "received": call.received}

    def _outcome(self) -> str:
        refusal = self._call.refusal
        why = {"why": explanation(refusal)} if refusal else {}  # for the run's denials alone
        return json_text({**self._counts(), "refusal": refusal and refusal.code, **why})

    def _owed(self) -> int:
        return self._call.sent + self._call.received - self._paid

    def _over_budget(self, budget: str) -> Refused:
        return Refused(
            "budget-spent",
            f"The call would exceed the budget of {budget} for {self._secret_name}.",
            f"The owner can raise it, or run `enclave broker budgets --reset {self._secret_name}`.",
        )


def _reservation(left: int, needed: int) -> int:
    return min(left, needed + min(MAX_RESERVED, left // _RESERVED_SHARE))
