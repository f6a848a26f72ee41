"""One relayed call, from end to end.

1. The request names a lease by a token for each secret that it spends, and is unambiguous.
2. The lease is in good standing, and each secret's rule allows the host, method and path.
3. Each budget pays for it, and the audit log has it.
4. The keys, read afresh, go to the rule's host alone, over verified TLS.
5. The response comes back as it arrives, less the keys, for as long as 2 and 3 hold.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

from aiohttp import web

from attest.base.rate_limits import TokenBucket
from attest.base.serving import FAILURE_DELAY, json_response
from attest.errors import Problem, Refused
from attest.relay import local
from attest.relay.access_tokens import AccessTokens
from attest.relay.active import ActiveCall, Use, Watch
from attest.relay.admission import admit
from attest.relay.body import Body, Memory
from attest.relay.credentials import find_credential
from attest.relay.credentials.header_key import HeaderKey
from attest.relay.credentials.kind import CredentialKind
from attest.relay.forwarding import forward
from attest.relay.ledger import Call, Ledger
from attest.relay.refusals import as_refusal, refusal_response, unavailable
from attest.relay.screening import Head, other_credential, screen
from attest.relay.upstream import Upstreams

MAX_CALLS = 1024  # at once
MAX_CALLS_PER_BUDGET = 256
MAX_SECRETS = 4  # in one request
_FLUSH_EVERY = 0.1
REFUSALS_PER_SECOND = 20
REFUSALS_BURST = 200


class Peer(Protocol):
    """An agent's connection, as the listener keeps it."""

    server_name: str  # from the TLS handshake

    def drop(self) -> None:
        """Close the connection at once."""

    def note_failure(self) -> None:
        """Make this connection one of the first to be closed when the listener is full."""

    def spared(self) -> AbstractContextManager[None]:
        """Keep the connection open during the block, even if the listener is full."""

    async def read_body(self, request: web.BaseRequest, limit: int) -> bytes:
        """Read a stranger's body, within the listener's own bounds on time and memory."""


class Relay:
    """The HTTP handler for connections to relayed hosts."""

    def __init__(self, ledger: Ledger, upstreams: Upstreams) -> None:
        self._ledger, self._upstreams = ledger, upstreams
        self._watch, self._memory = Watch(), Memory()
        self._tokens = AccessTokens(upstreams)
        self._busy: Counter[Hashable] = Counter()  # calls in progress, by account
        self._capacity = MAX_CALLS
        self._refusals = TokenBucket(REFUSALS_PER_SECOND, REFUSALS_BURST)
        self._tasks = [asyncio.create_task(run()) for run in (self._watch.run, self._flush_ledger)]

    async def close(self) -> None:
        """Cut the calls in progress, and write their last records."""
        self._capacity = 0
        while self._busy:
            for each in self._watch.calls:
                each.cut(unavailable("The relay is stopping."))
            await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._tokens.close()
        await self._upstreams.close()
        await self._ledger.flush()

    async def __call__(self, request: web.BaseRequest, peer: Peer) -> web.StreamResponse:
        try:
            return await self._answer(request, peer)
        except Exception as error:  # noqa: BLE001 (whatever went wrong, the answer is no)
            refusal = as_refusal(error)
        peer.note_failure()
        if not self._refusals.spend():
            await asyncio.sleep(FAILURE_DELAY)  # so a flood fills the audit log only slowly
        for_s3 = "/s3/aws4_request" in request.headers.get("Authorization", "")
        for_mcp = "Mcp-Protocol-Version" in request.headers
        return refusal_response(refusal, for_s3=for_s3, for_mcp=for_mcp)

    async def _answer(self, request: web.BaseRequest, peer: Peer) -> web.StreamResponse:
        headers = [*request.headers.items()]
        head = Head(peer.server_name, request.method, request.raw_path, request.version, headers)
        address = request.remote or ""
        uses: list[Use] = []
        try:
            while credential := find_credential(head):
                uses.append(await self._authenticate(address, head, credential, uses))
                head = credential.remove_token(head)
            if not uses:
                return json_response(await self._answer_locally(request, peer, head, uses))
            screened = screen(head)
            for use in uses:
                use.call.request = screened
            body = Body(request, screened.length, self._memory, uses[0].entry.account)
            with self._counted(uses), peer.spared():
                active = ActiveCall(request, screened, body, uses, self._watch)
                return await self._relay(active, peer)
        except Refused as refusal:
            if not uses:
                await self._ledger.record_unauthenticated(address, refusal)
            for use in uses:
                if not use.admitted:
                    use.call.refusal = refusal
                    await use.entry.record_refusal()
            raise

    async def _answer_locally(
        self, request: web.BaseRequest, peer: Peer, head: Head, uses: list[Use]
    ) -> object:
        """For a request with no token in a key's place. Adds to `uses` if one is elsewhere."""
        if configuration := local.discovery(head):
            return configuration
        body, limit = b"", local.MAX_TOKEN_REQUEST_BYTES
        if 0 < (request.content_length or 0) <= limit and not head.values("expect"):
            body = await peer.read_body(request, limit)
        if not (token := local.stray_token(head, body)):
            raise Refused(
                "no-token",
                "The request carries no lease token.",
                "Send the value that the manifest's secret delivers, in the key's place.",
            )
        use = await self._authenticate(request.remote or "", head, HeaderKey(token, ()), uses)
        uses.append(use)
        return local.token_reply(head, token, await use.entry.current_rules())

    async def _authenticate(
        self, address: str, head: Head, credential: CredentialKind, earlier: list[Use]
    ) -> Use:
        """The first token names the lease. Any other must be that lease's, for another secret."""
        if len(earlier) == MAX_SECRETS:
            raise other_credential(f"more than {MAX_SECRETS} lease tokens")
        call = Call(address, head.server_name, credential)
        entry = await self._ledger.authorise(call)
        if earlier and entry.lease != earlier[0].entry.lease:
            raise other_credential("another lease's token")
        if any(use.entry.holder == entry.holder for use in earlier):
            raise other_credential("the same lease token in another form")
        return Use(call, entry)

    @contextmanager
    def _counted(self, uses: list[Use]) -> Iterator[None]:
        busy, accounts = self._busy, Counter(use.entry.account for use in uses)
        is_over = any(busy[account] >= MAX_CALLS_PER_BUDGET for account in accounts)
        if is_over or busy.total() >= self._capacity:
            raise Refused("too-many-calls", "Too many calls are in progress.", "Try again.")
        busy += accounts
        try:
            yield
        finally:
            busy -= accounts

    async def _relay(self, active: ActiveCall, peer: Peer) -> web.StreamResponse:
        admitted = []
        try:
            for use in active.uses:
                use.checked = time.monotonic()
                admitted.append(await admit(active, use))
                use.admitted = True
            async with active.watched():
                return await forward(active, admitted, self._upstreams, self._tokens)
        except Exception as error:  # noqa: BLE001 (it becomes the call's refusal)
            # It outlasts the call in a cycle, and the frames behind it would keep the body.
            refusal = as_refusal(error).with_traceback(None)
            refusal.__context__ = None
            for use in active.uses:
                use.call.refusal = refusal
        finally:
            active.body.release()
            for use in active.uses:
                if use.admitted:
                    use.entry.record_end()
        if active.response is not None:
            peer.drop()  # with no last chunk, so that the client cannot take a part for the whole
        if admitted:
            await self._flush()  # the agent may exit now, and its runner ask for the denials
        if active.response is None:
            raise refusal
        return active.response

    async def _flush_ledger(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_EVERY)
            await self._flush()

    async def _flush(self) -> None:
        with suppress(Problem):  # the records are kept for the next try
            await asyncio.shield(self._ledger.flush())
