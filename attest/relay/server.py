"""One relayed call, from end to end.

1. The request names a lease by its token, and is unambiguous.
2. The lease is in good standing, and a rule of the policy allows the host, method and path.
3. The budget pays for it, and the audit log has it.
4. The key, read afresh, goes to the rule's host alone, over verified TLS.
5. The response comes back as it arrives, less the key, for as long as 2 and 3 hold.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractContextManager, suppress
from typing import Protocol

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError

from attest.base.rate_limits import TokenBucket
from attest.base.serving import FAILURE_DELAY, json_response, log, log_crash
from attest.errors import Problem, Refused
from attest.relay.credentials import find_credential
from attest.relay.ledger import Call, Entry, Ledger
from attest.relay.screening import Head, Screened, screen
from attest.relay.scrubbing import Scrubber
from attest.relay.upstream import Upstreams, failure

MAX_CALLS = 1024  # at once
MAX_CALLS_PER_BUDGET = 256
CHECK_EVERY = 0.2  # seconds between checks of the leases of calls in progress
CHECK_HOLDS = 1.0  # a call pauses while its last successful check is older than this
_CHECK_TIMEOUT = 2.0
_FLUSH_EVERY = 0.1
REFUSALS_PER_SECOND = 20
REFUSALS_BURST = 200

_STATUSES = {
    "ambiguous-request": 400,
    "host-mismatch": 421,
    **dict.fromkeys(["no-token", "unknown-token", "other-credential", "token-misplaced"], 401),
    **dict.fromkeys(["budget-spent", "too-many-calls"], 429),
    **dict.fromkeys(["upstream-unreachable", "upstream-failed", "upstream-unverified"], 502),
    **dict.fromkeys(["upstream-not-public", "unscrubbable-response", "proxy-failed"], 502),
    "relay-unavailable": 503,
}
_WORTH_RETRYING = (
    *("too-many-calls", "relay-unavailable"),
    *("upstream-unreachable", "upstream-failed", "proxy-failed"),
)
_BROKEN = (aiohttp.ClientError, HttpProcessingError, web.RequestPayloadError, OSError)


class Peer(Protocol):
    """An agent's connection, as the listener keeps it."""

    server_name: str  # from the TLS handshake

    def drop(self) -> None:
        """Close the connection at once."""

    def note_failure(self) -> None:
        """Make this connection one of the first to be closed when the listener is full."""

    def spared(self) -> AbstractContextManager[None]:
        """Keep the connection open during the block, even if the listener is full."""


class _ActiveCall:
    """A call in progress, and the means to end it from outside."""

    def __init__(self, call: Call, entry: Entry, request: web.BaseRequest) -> None:
        self.call, self.entry, self.request = call, entry, request
        self.admitted = False
        self.scope = asyncio.timeout(None)
        self.response: web.StreamResponse | None = None
        self.over = False
        self.checked = time.monotonic()  # when the last successful check began

    async def wait_for_check(self) -> None:
        """Pause while the store is slow, so that no call outlasts a revocation by over a second."""
        began = time.monotonic()
        while (now := time.monotonic()) - self.checked > CHECK_HOLDS:
            if now - began > _CHECK_TIMEOUT:
                raise _unavailable("The lease cannot be checked.")
            await asyncio.sleep(CHECK_EVERY / 4)

    def cut(self, refusal: Refused) -> None:
        if not self.over:
            self.over = True
            self.call.refusal = refusal
            self.scope.reschedule(0)


class Relay:
    """The HTTP handler for connections to relayed hosts."""

    def __init__(self, ledger: Ledger, upstreams: Upstreams) -> None:
        self._ledger, self._upstreams = ledger, upstreams
        self._open: set[_ActiveCall] = set()
        self._busy: Counter[Hashable] = Counter()  # calls in progress, by account
        self._capacity = MAX_CALLS
        self._refusals = TokenBucket(REFUSALS_PER_SECOND, REFUSALS_BURST)
        self._tasks = [asyncio.create_task(loop()) for loop in (self._watch, self._flush_ledger)]

    async def close(self) -> None:
        """Cut the calls in progress, and write their last records."""
        self._capacity = 0
        while self._busy:
            for each in self._open:
                each.cut(_unavailable("The relay is stopping."))
            await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._upstreams.close()
        await self._ledger.flush()

    async def __call__(self, request: web.BaseRequest, peer: Peer) -> web.StreamResponse:
        try:
            return await self._answer(request, peer)
        except Exception as error:  # noqa: BLE001 (whatever went wrong, the answer is no)
            refusal = _as_refusal(error)
        peer.note_failure()
        if not self._refusals.spend():
            await asyncio.sleep(FAILURE_DELAY)  # so a flood fills the audit log only slowly
        return _refusal_response(refusal)

    async def _answer(self, request: web.BaseRequest, peer: Peer) -> web.StreamResponse:
        headers = [*request.headers.items()]
        head = Head(peer.server_name, request.method, request.raw_path, request.version, headers)
        address = request.remote or ""
        try:
            call = Call(address, head.server_name, find_credential(head))
            entry = await self._ledger.authorise(call)
        except Refused as refusal:
            await self._ledger.record_unauthenticated(address, refusal)
            raise
        active = _ActiveCall(call, entry, request)
        try:
            call.request = screen(call.credential.remove_token(head))
            busy = self._busy
            if busy.total() >= self._capacity or busy[entry.account] >= MAX_CALLS_PER_BUDGET:
                raise Refused("too-many-calls", "Too many calls are in progress.", "Try again.")
            self._busy[entry.account] += 1
            try:
                with peer.spared():
                    return await self._relay(active, call.request, peer)
            finally:
                self._busy -= Counter([entry.account])
        except Refused as refusal:
            if not active.admitted:
                call.refusal = refusal
                await entry.record_refusal()
            raise

    async def _relay(
        self, active: _ActiveCall, screened: Screened, peer: Peer
    ) -> web.StreamResponse:
        call, entry = active.call, active.entry
        rule = await entry.admit(screened.length or 0)
        active.admitted = True
        try:
            async with active.scope:
                self._open.add(active)
                name, version, secret = await entry.read_secret()
                request, scrub = await call.credential.authorise(screened, name, secret)
                body = await self._body(active, screened)
                await active.wait_for_check()

                def on_sending() -> None:  # a call that never gets this far is refunded
                    call.version = version
                    call.sent += len(body) if isinstance(body, bytes) else 0

                async with await self._upstreams.send(rule, request, body, on_sending) as reply:
                    return await self._pass_back(active, reply, Scrubber(scrub))
        except Exception as error:  # noqa: BLE001 (it becomes the call's refusal)
            call.refusal = call.refusal or _as_refusal(error)
            if active.response is None:
                raise call.refusal from None
            peer.drop()  # with no last chunk, so that the client cannot take a part for the whole
            return active.response
        finally:
            active.over = True
            self._open.discard(active)
            entry.record_end()

    async def _body(self, active: _ActiveCall, screened: Screened) -> bytes | AsyncIterator[bytes]:
        request = active.request
        if "Expect" in request.headers and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if screened.length is not None and request.content.total_bytes == screened.length:
            # It is all here and paid for, and can leave in one write with the head.
            return await request.content.read()
        return self._upload(active)

    async def _upload(self, active: _ActiveCall) -> AsyncIterator[bytes]:
        try:
            while data := await active.request.content.readany():
                await active.entry.charge(len(data))
                await active.wait_for_check()
                active.call.sent += len(data)
                yield data
        except Exception as error:  # this runs in a task of the HTTP client's
            active.cut(_as_refusal(error))
            raise

    async def _pass_back(
        self, active: _ActiveCall, reply: aiohttp.ClientResponse, scrubber: Scrubber
    ) -> web.StreamResponse:
        call, content = active.call, reply.content
        call.status = reply.status
        headers = scrubber.headers(reply.status, [*reply.headers.items()])
        if not content.at_eof():
            await active.entry.charge(reply.content_length or 0)
        await active.wait_for_check()
        # Both have the standard reason phrase: the upstream's could quote the key.
        if content.is_eof() and not content.at_eof() and reply.content_length:
            call.received = reply.content_length
            body = scrubber.feed(content.read_nowait(), last=True)
            return web.Response(status=reply.status, headers=headers, body=body)  # in one write
        response = active.response = web.StreamResponse(status=reply.status, headers=headers)
        await response.prepare(active.request)
        while not content.at_eof():
            data = await content.readany()
            await active.entry.charge(len(data))
            call.received += len(data)
            await active.wait_for_check()
            if clean := scrubber.feed(data, last=content.at_eof()):
                await response.write(clean)
        await response.write_eof(scrubber.feed(b"", last=True))
        return response

    async def _watch(self) -> None:
        """Poll the ledger, so that a revocation by any process reaches every relay."""
        while True:
            await asyncio.sleep(CHECK_EVERY)
            alike: dict[Hashable, list[_ActiveCall]] = {}
            for each in self._open:
                if each.request.transport is None:
                    each.cut(Refused("hung-up", "The agent closed the connection."))
                alike.setdefault(each.entry.holder, []).append(each)
            await asyncio.gather(*map(self._check, alike.values()))

    async def _check(self, alike: list[_ActiveCall]) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT):
                rules = await alike[0].entry.current_rules()
        except Exception as error:  # noqa: BLE001 (what cannot be checked must not go on)
            late = isinstance(error, TimeoutError)
            refusal = _unavailable("The lease cannot be checked.") if late else _as_refusal(error)
            for each in alike:
                each.cut(refusal)
            return
        for each in alike:
            try:
                each.entry.apply(rules)
                each.checked = began
            except Refused as refusal:
                each.cut(refusal)

    async def _flush_ledger(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_EVERY)
            with suppress(Problem):  # the records are kept for the next try
                await asyncio.shield(self._ledger.flush())


def _as_refusal(error: Exception) -> Refused:
    if isinstance(error, Refused):
        return error
    if isinstance(error, _BROKEN):
        return failure(error)
    if isinstance(error, Problem):
        log.warning("The relay cannot work: %s", error.cause)
    else:
        log_crash("relay", error)
    return _unavailable("The relay failed.")


def _unavailable(cause: str) -> Refused:
    return Refused("relay-unavailable", cause, "See the broker's log.")


def _refusal_response(refusal: Refused) -> web.Response:
    """In the shape from which the openai and anthropic SDKs take their messages."""
    message = f"enclave-runner relay: {refusal.cause} {refusal.remedy}".rstrip()
    error = {"type": "relay_refusal", "code": refusal.code, "message": message}
    response = json_response({"type": "error", "error": error}, _STATUSES.get(refusal.code, 403))
    response.headers["X-Should-Retry"] = str(refusal.code in _WORTH_RETRYING).lower()
    response.force_close()  # whatever follows a refused request is not read as another
    return response
