"""Brings connections to the endpoint: callers from the runner, and the agent's own to others."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from enclave.contract import service
from enclave.contract.config import Listen
from enclave.contract.service import Address, Reason, Route
from enclave.guest.service.draining import drain
from enclave.guest.service.endpoint import Endpoint
from enclave.guest.service.hop import Dial, Hop
from enclave.guest.service.streams import readable

_SPARES = 4  # for each port
_PAUSE_SECONDS = 0.05


class Front:
    """`dial` reaches the gateway, and `spare` opens a spare connection for one of the ports."""

    def __init__(
        self,
        listen: Sequence[Listen],
        connections: int | None,
        hop: Hop,
        dial: Dial,
        spare: Callable[[int], Awaitable[socket.socket]],
        on_refusal: Callable[[Reason, int, str], None],
    ) -> None:
        self.endpoint = Endpoint(listen, hop, connections or service.CONNECTIONS, on_refusal)
        self._ports = [each["port"] for each in listen]
        self._hop, self._dial, self._spare, self._on_refusal = hop, dial, spare, on_refusal
        self._offers: list[asyncio.Task[None]] = []

    def work(
        self, routes: Mapping[Address, Route], as_server: ssl.SSLContext | None
    ) -> Coroutine[Any, Any, None]:
        """Listen at once, and return what carries connections until it is cancelled."""
        listeners = [(self._hop.listen(address), route) for address, route in routes.items()]

        async def carry() -> None:
            async with asyncio.TaskGroup() as tasks:
                self._offers = [tasks.create_task(self._serve(port)) for port in self._ports]
                for listener, route in listeners:
                    assert as_server  # noqa: S101 (for the type checker)
                    tasks.create_task(self._forward(listener, route, as_server))

        return carry()

    async def drain(self, seconds: float) -> None:
        """Let the requests under way finish."""
        if self._offers:  # they end once no caller whom the runner has accepted is on the way
            await asyncio.wait(self._offers, timeout=service.LAST_CALLERS_SECONDS)
        for offer in self._offers:
            offer.cancel()
        await drain(self.endpoint.connections, seconds)

    async def finish(self) -> None:
        """The agent has ended. Take no more callers, and deliver what it wrote last."""
        for offer in self._offers:
            offer.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(service.DRAIN_SECONDS):
                await asyncio.sleep(0.001)  # for a connection that it made just before it ended
                while self.endpoint.push():  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
        self.endpoint.close()

    async def _serve(self, port: int) -> None:
        """Until the server listens, callers wait at the host, where another run may take them."""
        loop, wait = asyncio.get_running_loop(), service.SERVER_WAIT_SECONDS
        late = loop.call_later(wait, self._on_refusal, "no-server", port, "")
        try:
            while not self._hop.is_listening(port):  # noqa: ASYNC110 (nothing signals it)
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            late.cancel()
        await asyncio.gather(*(self._offer(port) for _ in range(_SPARES)))

    async def _offer(self, port: int) -> None:
        """Keep one spare connection at the runner, until that has no more callers for this run."""
        while True:
            word = b""
            with suppress(OSError), ExitStack() as unless_taken:
                spare = await self._spare(port)
                unless_taken.callback(spare.close)
                word = await asyncio.get_running_loop().sock_recv(spare, 1)
                if word == service.CALLER:
                    unless_taken.pop_all()
                    self.endpoint.answer(spare, port)
            if word == service.NO_MORE:
                return
            if word != service.CALLER:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _forward(
        self, listener: socket.socket, route: Route, as_server: ssl.SSLContext
    ) -> None:
        while True:
            await readable(listener)
            try:
                client, _ = listener.accept()
            except BlockingIOError:
                continue
            except OSError:  # out of descriptors, say, and the listener stays readable
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            client.setblocking(False)
            self.endpoint.call(client, route, self._dial, as_server)
