"""The relay's `Ledger`. All of it is in the store, so any process can relay.

A request, its bytes and its tokens are paid for before they pass, and what a call did not use is
refunded at its end. So concurrent calls cannot overspend together, and a crash can only waste.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence

from attest.base.net.relayed import RelayRule
from attest.broker.core import Core
from attest.broker.leases import approvals, relaying
from attest.broker.leases.budgets import UNLIMITED, Budget, Room, budgets_of, periods_of, room_in
from attest.broker.leases.call_records import CallRecords
from attest.broker.leases.holders import once_rated, reload, require_standing
from attest.broker.secrets import SecretSource
from attest.broker.store import relay as tables
from attest.broker.store import spending
from attest.broker.store.encryption import digest
from attest.broker.store.leases import Lease, lease_by_id
from attest.broker.store.schema import Queries, T
from attest.broker.store.spending import Account, Amounts
from attest.errors import Refused
from attest.relay.ledger import Call, Secret
from attest.relay.meaning.replies import Tokens
from attest.relay.meaning.terms import NO_TERMS, Terms, has_terms, terms_of

MAX_RESERVED = 256 * 1024  # bytes at a time, so that few of a stream's chunks wait for the disk
_RESERVED_SHARE = 64  # and no more than this part of what is left, which other calls may need
# A call that has ended, and is not yet settled, can be the cause of these.
_PASSING = ("budget-spent", "budget-reserved", "approval-used")


class StoreLedger:
    """The `attest.relay.ledger.Ledger` of one relay process."""

    def __init__(self, core: Core, secrets: SecretSource) -> None:
        self.core, self.secrets = core, secrets
        self.ended: list[_Entry] = []
        self._id, self._settled = os.urandom(16).hex(), 0  # calls before the first in `ended`
        self._flushing = asyncio.Lock()
        self._revision, self._with_terms = "", set[tuple[str, str]]()

    async def authorise(self, call: Call) -> "_Entry":
        def find(db: Queries) -> _Entry:
            if not (row := tables.find_token(db, digest(call.credential.token))):
                raise Refused("unknown-token", "This broker has issued no such lease token.")
            lease, name = lease_by_id(db, row[0]), row[1]
            plain = lease.max_tokens is None and not self._has_terms(db, lease.facts.agent, name)
            return _Entry(self, call, lease, name, plain=plain)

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
            if refusal.code not in _PASSING:
                raise
        await asyncio.shield(self.flush())  # the next flush must not overtake it
        return await self.core.store.write(work)

    def _has_terms(self, db: Queries, agent: str, name: str) -> bool:
        """Whether any grant has terms for the secret. If none does, a call needs no extra read."""
        if (settings := self.core.settings(db)).revision != self._revision:
            self._revision = settings.revision
            self._with_terms = {
                (grant.agent, secret)
                for grant in settings.policy.grants
                for secret, rule in grant.relay.items()
                if has_terms(rule)
            }
        return (agent, name) in self._with_terms


class _Entry:
    """The `attest.relay.ledger.Entry` of one call."""

    def __init__(
        self, ledger: StoreLedger, call: Call, lease: Lease, name: str, *, plain: bool
    ) -> None:
        self._ledger, self._core = ledger, ledger.core
        self._call, self._lease, self._name, self._plain = call, lease, name, plain
        self._secret_name = f"{lease.facts.agent}/{name}"
        self.lease, self.holder = lease.id, (lease.id, name)
        # Never the lease itself: code in an enclave can get a fresh one whenever it likes.
        self.account = Account(lease.facts.agent, name, lease.job or lease.facts.measurement or "")
        self._records = CallRecords(ledger.core, call, lease, self.account)
        self._job_limits, self._terms = UNLIMITED, NO_TERMS
        self._budgets: Sequence[Budget] = ()
        self._paid = 0  # bytes
        self._requests_owed = 0  # those that no budget limits, which need not wait for the disk
        self._admitted: tuple[float, Sequence[float]] | None = None  # when, and in which periods

    async def terms(self) -> Terms:
        if not self._plain:
            self.apply(await self.current_rules())
        return self._terms

    async def tokens_left(self, wanted: int) -> int | None:
        def find(db: Queries) -> tuple[int, int] | None:
            if (room := self._room(db).get("tokens")) is None:
                return None
            return room.left, self._reserved(db) if room.left < wanted else 0

        if (found := await self._core.store.read(find)) and found[1]:
            await asyncio.shield(self._ledger.flush())  # some of those calls may have ended
            found = await self._core.store.read(find)
        return sum(found) if found else None

    async def hold(self, text: str, *, is_retry: bool) -> None:
        rated, records = self._lease, self._records

        def work(db: Queries) -> str:
            self._judge(db, rated, 0)  # so that the owner is not asked in vain
            request = records.approval_request(text, is_retry=is_retry)
            return approvals.ask(self._core, db, request, self._terms.approve_within)

        records.approval = await once_rated(self._core, rated, self._ledger.spend, work)

    async def is_approved(self) -> bool:
        core, approval = self._core, self._records.approval or ""
        return await core.store.read(lambda db: approvals.is_approved(core, db, approval))

    async def admit(self, length: int) -> RelayRule:
        rated, purchase = self._lease, self._call.purchase

        def work(db: Queries) -> tuple[RelayRule, int, tuple[float, Sequence[float]]]:
            rule, room = self._judge(db, rated, length)
            if purchase.needs_approval:
                approvals.use(self._core, db, self._records.approval or "")
            if "tokens" in room and purchase.reserve > max(0, room["tokens"].left):
                raise Refused(
                    "budget-reserved",
                    "Calls in progress have reserved the rest of the budget of "
                    f"{room['tokens'].budget}.",
                    f"Try again. {purchase.reserve_advice}",
                )
            paid = _reservation(room["bytes"].left, length) if "bytes" in room else 0
            when = self._charge(db, Amounts(1, paid, purchase.reserve))
            if purchase.reserve:
                spending.note_reserve(db, self.account, self._records.id, purchase.reserve, when[0])
            self._records.start(db)
            return rule, paid, when

        spend = self._ledger.spend
        rule, self._paid, self._admitted = await once_rated(self._core, rated, spend, work)
        return rule

    async def read_secret(self) -> Secret:
        secret = await self._ledger.secrets.read(self.account.agent, self._name, self._lease.job)
        if secret is None:
            raise Refused("secret-not-set", f"The secret {self._secret_name} has no value.")
        return Secret(self._secret_name, secret.version, secret.value)

    async def charge(self, size: int) -> None:
        while self._limits_bytes() and (short := self._owed() + size) > 0:

            def work(db: Queries, short: int = short) -> int:
                if (room := self._room(db).get("bytes")) is None:
                    return 0
                if (paid := _reservation(room.left, short)) <= 0:
                    raise room.refusal(self.account)
                self._charge(db, Amounts(bytes=paid))
                return paid

            paid = await self._ledger.spend(work)
            self._paid += paid

    async def charge_request(self) -> None:
        def work(db: Queries) -> None:
            if (room := self._room(db).get("requests")) and room.left < 1:
                raise room.refusal(self.account)
            self._charge(db, Amounts(requests=1))

        if any(budget.limits[0] is not None for budget in self._budgets):
            await self._ledger.spend(work)
        else:
            self._requests_owed += 1

    async def current_rules(self) -> list[RelayRule]:
        core, rated = self._core, self._lease
        return await once_rated(core, rated, core.store.read, lambda db: self._rules(db, rated))

    def apply(self, rules: Sequence[RelayRule]) -> RelayRule:
        rule = self._call.choose_rule(rules)
        self._budgets = budgets_of(rules, self._job_limits)
        self._terms = terms_of(rules, job_counts_tokens=self._job_limits[2] is not None)
        if self._admitted or self._records.approval:  # or else its body may be yet to come
            self._call.purchase.require_allowed(self._terms, admitted=bool(self._admitted))
        return rule

    async def record_refusal(self) -> None:
        await self._core.store.write(self._records.refusal)

    def record_end(self) -> None:
        self._ledger.ended.append(self)

    def settle(self, db: Queries) -> None:
        call, sent = self._call, self._call.version is not None
        # No refund after an overrun, or the last few bytes would pay for calls without end.
        overran = call.refusal and call.refusal.code == "budget-spent"
        size = max(0, self._owed()) if overran else self._owed()
        tokens = call.purchase.tokens() if sent else Tokens()
        refund = call.purchase.reserve
        if refund and not spending.release_reserve(db, self.account, self._records.id):
            refund = 0
        amounts = Amounts(self._requests_owed if sent else -1, size, sum(tokens) - refund)
        since, periods = self._admitted or (0.0, ())
        spending.charge(db, self.account, amounts)
        spending.charge_periods(db, self.account, amounts, periods, self._core.clock(), since)
        if approval := self._records.approval:
            approvals.note_end(self._core, db, approval, sent=sent, answered=call.purchase.answered)
        self._records.end(db, tokens)

    def _judge(
        self, db: Queries, rated: Lease, length: int
    ) -> tuple[RelayRule, Mapping[str, Room]]:
        """By the rules and the budgets, were the calls in progress to use no tokens."""
        rule, purchase = self.apply(self._rules(db, rated)), self._call.purchase
        purchase.require_allowed(self._terms)
        relaying.require_no_budget_escaped(db, self._lease, self._name)
        room = self._room(db)
        for unit, needed in ("requests", 1), ("bytes", max(length, 1)):
            if unit in room and room[unit].left < needed:
                raise room[unit].refusal(self.account)
        tokens, needed = room.get("tokens"), purchase.reserve
        is_short = tokens and needed > max(0, tokens.left)
        if tokens and is_short and needed > (left := tokens.left + self._reserved(db)):
            why = f"It must reserve {needed:,} tokens, and {max(0, left):,} are left."
            raise tokens.refusal(self.account, f"{why} {purchase.reserve_advice}", needed)
        return rule, room

    def _reserved(self, db: Queries) -> int:
        return spending.reserved(db, self.account, self._core.clock())

    def _rules(self, db: Queries, rated: Lease) -> list[RelayRule]:
        """`rated` is the object that `once_rated` updates, which `_lease` is only at first."""
        lease = self._lease = reload(db, rated)
        grants = require_standing(self._core, db, lease)
        self._job_limits = relaying.job_limits(lease.limits, grants, self._name)
        return relaying.rules_for(lease, grants, self._name)

    def _room(self, db: Queries) -> dict[str, Room]:
        return room_in(db, self.account, self._budgets, self._core.clock())

    def _charge(self, db: Queries, amounts: Amounts) -> tuple[float, Sequence[float]]:
        now, periods = self._core.clock(), periods_of(self._budgets)
        spending.charge(db, self.account, amounts)
        spending.charge_periods(db, self.account, amounts, periods, now, now)
        return now, periods

    def _limits_bytes(self) -> bool:
        return any(budget.limits[1] is not None for budget in self._budgets)

    def _owed(self) -> int:
        return self._call.sent + self._call.received - self._paid


def _reservation(left: int, needed: int) -> int:
    return min(left, needed + min(MAX_RESERVED, left // _RESERVED_SHARE))
