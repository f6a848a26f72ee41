"""A call in progress, and the watch that ends it when its lease no longer holds."""

import asyncio
import time
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from attest.errors import Refused
from attest.relay.body import Body
from attest.relay.ledger import Call, Entry
from attest.relay.refusals import as_refusal, unavailable
from attest.relay.screening import Screened

CHECK_EVERY = 0.2  # seconds between checks of the leases of calls in progress
CHECK_HOLDS = 1.0  # a call pauses while its last successful check is older than this
_CHECK_TIMEOUT = 2.0


@dataclass
class Use:
    """One secret's part in a request. Each has its own rule, budget and records."""

    call: Call
    entry: Entry
    admitted: bool = False
    checked: float = 0.0  # when the last successful check of its lease began


class ActiveCall:
    """A request that has passed screening, with every secret that it spends."""

    def __init__(
        self,
        request: web.BaseRequest,
        screened: Screened,
        body: Body,
        uses: Sequence[Use],
        watch: "Watch",
    ) -> None:
        self.request, self.screened, self.body, self.uses = request, screened, body, uses
        self.response: web.StreamResponse | None = None  # once its head has gone to the agent
        self.refusal: Refused | None = None  # why it was cut
        self._watch = watch
        self._scope: asyncio.Timeout | None = None

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """A revocation, a change of policy or the agent's hanging up ends the block with Refused.

        Wait only in such a block. They do not nest.
        """
        try:
            async with asyncio.timeout(None) as self._scope:
                self._watch.calls.add(self)
                yield
        except Exception as error:  # noqa: BLE001 (it becomes the call's refusal)
            raise self.refusal or as_refusal(error) from None
        finally:
            self._scope = None
            self._watch.calls.discard(self)
        if self.refusal and self.response is None:  # it was cut just as the block ended
            raise self.refusal

    def cut(self, refusal: Refused) -> None:
        """End the `watched` block from another task."""
        if self._scope and not self.refusal:
            self.refusal = refusal
            self._scope.reschedule(0)

    async def wait_for_check(self) -> None:
        """Pause while the store is slow, so that no call outlasts a revocation by over a second."""
        began = time.monotonic()
        while (now := time.monotonic()) - min(use.checked for use in self.uses) > CHECK_HOLDS:
            if now - began > _CHECK_TIMEOUT:
                raise unavailable("The lease cannot be checked.")
            await asyncio.sleep(CHECK_EVERY / 4)

    async def pay(self, size: int) -> None:
        """Return once every secret's budget has paid for `size` more bytes."""
        for use in self.uses:
            await use.entry.charge(size)

    def count(self, *, sent: int = 0, received: int = 0) -> None:
        for use in self.uses:
            use.call.sent += sent
            use.call.received += received


class Watch:
    """Polls the ledger, so that a revocation by any process reaches every relay."""

    def __init__(self) -> None:
        self.calls: set[ActiveCall] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY)
            alike: dict[Hashable, list[tuple[ActiveCall, Use]]] = {}
            for active in self.calls:
                # A WebSocket notices that itself, and can tell it from an orderly close.
                is_socket = isinstance(active.response, web.WebSocketResponse)
                if active.request.transport is None and not is_socket:
                    active.cut(Refused("hung-up", "The agent closed the connection."))
                for use in active.uses:
                    alike.setdefault(use.entry.holder, []).append((active, use))
            await asyncio.gather(*map(_check, alike.values()))


async def _check(alike: list[tuple[ActiveCall, Use]]) -> None:
    began = time.monotonic()
    try:
        async with asyncio.timeout(_CHECK_TIMEOUT):
            rules = await alike[0][1].entry.current_rules()
    except Exception as error:  # noqa: BLE001 (what cannot be checked must not go on)
        late = isinstance(error, TimeoutError)
        refusal = unavailable("The lease cannot be checked.") if late else as_refusal(error)
        for active, _ in alike:
            active.cut(refusal)
        return
    for active, use in alike:
        try:
            use.entry.apply(rules)
            use.checked = began
        except Refused as refusal:
            active.cut(refusal)
