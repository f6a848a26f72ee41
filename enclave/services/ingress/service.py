"""Joins each caller to one of the guest's spare connections. Only ciphertext passes here."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress

from enclave.base.accepting import next_connection, try_accept
from enclave.base.tasks import Tasks
from enclave.contract import service
from enclave.events.report import LISTENING
from enclave.guest.service.streams import readable
from enclave.guest.tee import DEFAULT_TEE
from enclave.jail.spec import Exit, Listen
from enclave.services import Plan, Run, RunService
from enclave.services.gateway.service import GatewayService
from enclave.services.gateway.tunnel import Pipes, Tunnel, is_readable, reset
from enclave.services.ingress.ports import Publish, Published, open_ports
from enclave.services.ingress.refusals import refusal

UNREAD_SECONDS = 300  # for which a caller may leave a reply unread
MAX_SPARES = 16  # for each port


class IngressService(RunService):
    """Until the guest offers a connection, callers wait in the published socket's backlog."""

    on_host = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._config = config = plan.bundle.config
        self._spares = {
            each.port: asyncio.Queue[socket.socket](MAX_SPARES) for each in config.listen
        }
        # In a VM the offers come from its runner, and the jail gets no way to make one.
        ports = self._spares if plan.launch.tee == DEFAULT_TEE else ()
        self._offered_at = {port: Listen(*service.spare_address(n)) for n, port in enumerate(ports)}
        self.listeners = list(self._offered_at.values())
        admitted = config.limits.connections or service.CONNECTIONS
        # More than the guest holds, because it is the guest that knows which of them to drop.
        self._most = admitted + 2 * service.most_handshakes(admitted)
        self.grace = service.LAST_CALLERS_SECONDS + config.agent.drain if config.listen else 0.0
        self.ready = asyncio.Event()  # the agent listens on every port
        self._unready = set(self._spares)
        self._published: list[Published] = []
        self._accepting: list[asyncio.Task[None]] = []
        self._tunnels: dict[socket.socket, Tunnel] = {}
        self._is_stopped, self._began = False, time.monotonic()

    @asynccontextmanager
    async def serving(self, run: Run) -> AsyncIterator[None]:
        self._run, self._gateway = run, run.service(GatewayService).gateway
        self._tasks, self._pipes = Tasks(), Pipes()
        for port, at in self._offered_at.items():
            self._tasks.start(self._take_offers(port, run.jail.sockets[at]))
        with ExitStack() as self._held:
            self._held.callback(self._pipes.close)
            try:
                yield
            finally:
                self.cut()
                await self._tasks.cancel()

    def publish(self, wanted: Sequence[Publish]) -> list[Published]:
        """Bind these until the run ends. Call it before the guest gets its order."""
        self._published = open_ports(wanted, self._held, self._spares)
        return self._published

    async def prepare(self, job: str | None) -> None:
        self._began = time.monotonic()
        if not self._is_stopped:
            self._accepting = [self._tasks.start(self._accept(port)) for port in self._spares]

    def offer(self, port: int, spare: socket.socket) -> None:
        """Take over a spare connection, which shows that the agent listens on that port."""
        spare.setblocking(False)
        if self._is_stopped:
            _dismiss(spare)
        elif port not in self._spares or self._spares[port].full():
            spare.close()
        else:
            self._spares[port].put_nowait(spare)
            self._unready.discard(port)
            if not (self._unready or self.ready.is_set()):
                self.ready.set()
                self._run.progress.record(LISTENING, time.monotonic() - self._began)

    def stop_accepting(self) -> None:
        """Leave the callers who wait, and all later ones, to another run on the same socket."""
        self._is_stopped = True
        for accepting in self._accepting:
            accepting.cancel()
        for spares in self._spares.values():
            while not spares.empty():
                _dismiss(spares.get_nowait())

    async def drain(self) -> None:
        self.stop_accepting()

    def cut(self) -> None:
        self.stop_accepting()
        for tunnel in list(self._tunnels.values()):
            tunnel.close()

    async def conclude(self, ended: Exit) -> None:
        self.stop_accepting()
        with suppress(TimeoutError):
            async with asyncio.timeout(service.DRAIN_SECONDS):
                while any(each.sending for each in self._tunnels.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
        self.cut()

    async def _take_offers(self, port: int, listener: socket.socket) -> None:
        while True:
            self.offer(port, await next_connection(listener))

    async def _accept(self, port: int) -> None:
        listeners = [each.socket for each in self._published if each.port == port]
        try:
            await self._pair(port, listeners)
        finally:
            for listener in listeners:  # so that callers are refused, unless another run has it
                listener.close()

    async def _pair(self, port: int, listeners: list[socket.socket]) -> None:
        while True:
            spare = await self._spares[port].get()
            try:
                while caller := await _next_caller(listeners, spare):
                    if len(self._tunnels) < self._most:
                        break
                    reset(caller)
                    if event := refusal(self._config, "surplus", port, "", "runner"):
                        self._run.recorder.record(event)
            except asyncio.CancelledError:
                _dismiss(spare)
                raise
            if caller:
                self._join(spare, caller)
            else:
                spare.close()
            listeners = [*listeners[1:], *listeners[:1]]  # so that a busy one starves no other

    def _join(self, spare: socket.socket, caller: socket.socket) -> None:
        """Replies count as egress, because a hijacked agent could leak through them."""

        def on_close(_: object) -> None:
            del self._tunnels[caller]

        with suppress(OSError):  # then the tunnel finds it closed
            spare.send(service.CALLER)
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
        usage, may_send = self._gateway.usage, self._gateway.may_send
        self._tunnels[caller] = tunnel = Tunnel(
            spare, caller, None, self._pipes, usage, on_close, may_send, ends_with_client=True
        )
        tunnel.start()


def _dismiss(spare: socket.socket) -> None:
    with spare, suppress(OSError):
        spare.send(service.NO_MORE)


async def _next_caller(
    listeners: Sequence[socket.socket], spare: socket.socket
) -> socket.socket | None:
    """None if the guest withdraws its spare connection first."""
    while (ready := await readable(spare, *listeners)) is not spare and not is_readable(spare):
        if caller := await try_accept(ready):
            return caller
    return None
