"""Joins each caller to one of the guest's spare connections. Only ciphertext passes here."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress

from enclave.base.tasks import Tasks
from enclave.contract import service
from enclave.events.report import LISTENING
from enclave.guest.service.streams import readable
from enclave.jail.address_plan import NetworkPlan
from enclave.jail.spec import Exit, Listen
from enclave.services import Plan, Run, RunService
from enclave.services.gateway.service import GatewayService
from enclave.services.gateway.tunnel import Pipes, Tunnel, is_readable, reset
from enclave.services.ingress.ports import Publish, Published, open_ports
from enclave.services.ingress.refusals import MAX_NOTICE_BYTES, read_notice, refusal

UNREAD_SECONDS = 300  # for which a caller may leave a reply unread
NOTICES_PER_SECOND = 1000
_NOTICES = Listen(*service.NOTICES_ADDRESS, udp=True)
_PAUSE_SECONDS = 0.1


class IngressService(RunService):
    """Until the guest offers a connection, callers wait in the published socket's backlog."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._config = config = plan.bundle.config
        self._spares = {
            each.port: Listen(*service.spare_address(n)) for n, each in enumerate(config.listen)
        }
        self.listeners = [_NOTICES, *self._spares.values()]
        if not plan.launch.library_os:  # under Gramine, these sockets would be the host's
            routes = NetworkPlan(config.network).routes
            self.listeners += [Listen(*address, inherited=True) for address in routes]
        admitted = config.limits.connections or service.CONNECTIONS
        # More than the guest holds, because it is the guest that knows which of them to drop.
        self._most = admitted + 2 * service.most_handshakes(admitted)
        self.grace = service.LAST_CALLERS_SECONDS + config.agent.drain if config.listen else 0.0
        self.ready = asyncio.Event()  # the agent listens on every port
        self._unready = set(self._spares)
        self._published: list[Published] = []
        self._accepting: dict[int, asyncio.Task[None]] = {}
        self._tunnels: dict[socket.socket, Tunnel] = {}

    @asynccontextmanager
    async def serving(self, run: Run) -> AsyncIterator[None]:
        self._run, self._gateway = run, run.service(GatewayService).gateway
        self._tasks, self._pipes = Tasks(), Pipes()
        self._tasks.start(self._hear_notices())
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
        for port in self._spares:
            self._accepting[port] = self._tasks.start(self._accept(port))

    @property
    def open_connections(self) -> int:
        return len(self._tunnels)

    def stop_accepting(self) -> None:
        """Leave the callers who wait, and all later ones, to another run on the same socket."""
        for port, accepting in self._accepting.items():
            accepting.cancel()
            self._tasks.start(self._dismiss_spares(port, accepting))
        self._accepting = {}

    async def drain(self) -> None:
        self.stop_accepting()

    def cut(self) -> None:
        for accepting in self._accepting.values():
            accepting.cancel()
        for tunnel in list(self._tunnels.values()):
            tunnel.close()

    async def conclude(self, ended: Exit) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(service.DRAIN_SECONDS):
                while any(each.sending for each in self._tunnels.values()):  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
        self.cut()
        self._read_notices()

    async def _accept(self, port: int) -> None:
        listeners = [each.socket for each in self._published if each.port == port]
        began = time.monotonic()
        while True:
            spare = await _next_connection(self._run.jail.sockets[self._spares[port]])
            self._unready.discard(port)
            if not (self._unready or self.ready.is_set()):
                self.ready.set()
                self._run.progress.record(LISTENING, time.monotonic() - began)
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

    async def _dismiss_spares(self, port: int, accepting: asyncio.Task[None]) -> None:
        await asyncio.wait([accepting])  # it was watching the same socket
        for each in self._published:  # so that callers are refused, unless another run has it
            if each.port == port:
                each.socket.close()
        while True:
            _dismiss(await _next_connection(self._run.jail.sockets[self._spares[port]]))

    async def _hear_notices(self) -> None:
        while await readable(self._run.jail.sockets[_NOTICES]):
            self._read_notices()
            await asyncio.sleep(_PAUSE_SECONDS)  # the kernel drops what a flood sends meanwhile

    def _read_notices(self) -> None:
        notices = self._run.jail.sockets[_NOTICES]
        with suppress(OSError):  # there are no more
            for _ in range(int(NOTICES_PER_SECOND * _PAUSE_SECONDS)):
                if event := read_notice(self._config, notices.recv(MAX_NOTICE_BYTES)):
                    self._run.recorder.record(event)


def _dismiss(spare: socket.socket) -> None:
    with spare, suppress(OSError):
        spare.send(service.NO_MORE)


async def _accepted(listener: socket.socket) -> socket.socket | None:
    try:
        connection, _ = listener.accept()
    except (BlockingIOError, ConnectionError):  # another run took it, or it has gone
        return None
    except OSError:  # out of descriptors, say, and the listener stays readable
        await asyncio.sleep(_PAUSE_SECONDS)
        return None
    connection.setblocking(False)
    return connection


async def _next_connection(listener: socket.socket) -> socket.socket:
    while True:
        if connection := await _accepted(await readable(listener)):
            return connection


async def _next_caller(
    listeners: Sequence[socket.socket], spare: socket.socket
) -> socket.socket | None:
    """None if the guest withdraws its spare connection first."""
    while (ready := await readable(spare, *listeners)) is not spare and not is_readable(spare):
        if caller := await _accepted(ready):
            return caller
    return None
