"""Admits a call for one of its secrets, and says what must then follow its traffic.

Under a rule on what the call buys:

1. Its body is read whole, and judged.
2. If it needs approval, it waits for that.
3. One transaction judges it again, uses up the approval and reserves its tokens.
4. A meter follows the reply, for the usage that replaces the reserve.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from attest.base.net.relayed import RelayRule
from attest.relay.active import ActiveCall, Use
from attest.relay.body import MAX_WHOLE
from attest.relay.meaning import approving
from attest.relay.meaning.bodies import edited
from attest.relay.meaning.purchase import Purchase, needs_body, read_purchase
from attest.relay.meaning.terms import NO_TERMS, Terms
from attest.relay.screening import Headers

T = TypeVar("T")

APPROVAL_POLL = 0.1  # seconds; the store is all that replicas share
_INLINE_BYTES = 64 * 1024  # a larger body is read in a thread, so that other calls go on
_READER = ThreadPoolExecutor(1, "relay-body")  # one, for a parsed body is many times its size
_RETRIED = (408, 409, 429)  # by SDKs, as is any status from 500


class Observer:
    """Follows one admitted call, less the secrets. Raising Refused from a method cuts the call."""

    def on_response(self, status: int, headers: Headers) -> None:
        """The response's head, before the agent has it. For a WebSocket, the status is 101."""

    def on_data(self, data: bytes, *, last: bool) -> bytes:
        """A piece of the response's body. Returns what the agent gets. A cut body has no last."""
        return data

    async def on_agent_message(self, message: str | bytes) -> str | bytes:
        """A whole WebSocket message from the agent. Returns what the upstream gets."""
        return message

    async def on_upstream_message(self, message: str | bytes) -> None:
        """A whole WebSocket message from the upstream, before the agent has it."""


class _PurchaseObserver(Observer):
    def __init__(self, active: ActiveCall, purchase: Purchase) -> None:
        self._active, self._purchase = active, purchase
        self._invites_retry = False

    def on_response(self, status: int, headers: Headers) -> None:
        self._invites_retry = status in _RETRIED or status >= 500
        self._purchase.answered = status == 101
        if meter := self._purchase.meter:
            meter.start(status, headers)

    def on_data(self, data: bytes, *, last: bool) -> bytes:
        if last and self._active.request.transport and not self._invites_retry:
            self._purchase.answered = True
        meter = self._purchase.meter
        return meter.feed(data, last=last) if meter else data


class Admitted(NamedTuple):
    """The rule that allows the call, and what follows it."""

    rule: RelayRule
    observer: Observer


async def admit(active: ActiveCall, use: Use) -> Admitted:
    """Judge the call, charge it and record it, or raise Refused with nothing charged."""
    observer = Observer()
    if (terms := await use.entry.terms()) != NO_TERMS:
        purchase = use.call.purchase = await _read(active, terms)
        purchase.require_allowed(terms)
        as_asked = active.body.data or b""
        await _make_countable(active, use)
        if purchase.needs_approval:
            await _await_approval(active, use, as_asked)
        observer = _PurchaseObserver(active, purchase)
    return Admitted(await use.entry.admit(active.body.length or 0), observer)


async def _read(active: ActiveCall, terms: Terms) -> Purchase:
    body = await _whole(active, MAX_WHOLE) if needs_body(terms, active.screened) else b""
    return await _computed(active, partial(read_purchase, terms, active.screened, body))


async def _whole(active: ActiveCall, limit: int) -> bytes:
    if active.body.has_arrived:
        return await active.body.whole(limit)
    async with active.watched():
        return await active.body.whole(limit)


async def _computed(active: ActiveCall, work: Callable[[], T]) -> T:
    if len(active.body.data or b"") <= _INLINE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_READER, work)


async def _make_countable(active: ActiveCall, use: Use) -> None:
    """Have a stream report its usage, and cap the output if the budget needs that."""
    purchase = use.call.purchase
    if not (purchase.asked and purchase.meter):
        return
    edits = dict(purchase.asked.edits or {})
    if purchase.asked.cap is None:
        left = await use.entry.tokens_left(purchase.reserve)
        edits |= {} if left is None else purchase.fit_within(left)
    if edits:
        active.body.replace(
            await _computed(active, partial(edited, active.body.data or b"", edits))
        )
    # With several secrets, only the last meter may drop the usage, or the others would miss it.
    for other in (each.call.purchase.meter for each in active.uses if each.admitted):
        if other and other.hides_usage:
            other.hides_usage, purchase.meter.hides_usage = False, True


async def _await_approval(active: ActiveCall, use: Use, body: bytes) -> None:
    """`body` is the agent's own. What the relay adds may differ between tries, and only limits."""
    await _whole(active, approving.MAX_BODY)
    is_retry = approving.is_retry(use.call.request or active.screened)
    active.screened = approving.steady(active.screened)
    text = await _computed(active, partial(approving.as_text, active.screened, body))
    await use.entry.hold(text, is_retry=is_retry)
    del text  # the relay's bound on memory counts only the body
    async with active.watched():
        while not (await use.entry.is_approved() and active.request.transport):  # noqa: ASYNC110
            await asyncio.sleep(APPROVAL_POLL)
