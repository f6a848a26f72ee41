"""In a confidential VM, ends a service's TLS in the runner, so that the jail never has the key.

The guest only carries requests to the broker and back. The runner checks each answer itself, so a
hijacked agent can at most let the certificate run out.
"""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec

from attest.wire import certification
from attest.wire.keys import from_jwk
from enclave.base.accepting import next_connection
from enclave.base.messages import MessageDecoder
from enclave.base.tasks import Tasks
from enclave.contract import service
from enclave.contract.config import Listen as Port
from enclave.contract.messages import Failed, Message
from enclave.events.report import Ending
from enclave.guest.service.endpoint import Certified
from enclave.guest.service.front import Front
from enclave.guest.service.hop import LoopbackHop, dial
from enclave.jail.address_plan import NetworkPlan
from enclave.jail.libc import system_call
from enclave.jail.spec import Listen
from enclave.services import Plan, Run, RunService
from enclave.services.gateway.server import Gateway
from enclave.services.gateway.service import GatewayService
from enclave.services.ingress.refusals import refusal

MAX_MESSAGE_BYTES = 2 * 2**20  # a certification, which lists callers
MAX_CONNECTIONS = 16
_REQUEST_SECONDS = 20
_HOLDER = Listen(*service.HOLDER_ADDRESS)
_NETWORK_NAMESPACE = 0x40000000
_DECODER = MessageDecoder(
    service.KeyProof,
    service.Certify,
    service.Begin,
    service.Drain,
    service.Finish,
    service.WhoCalled,
)


class KeyHolder(RunService):
    """Does nothing unless the site has a `held_key`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._config = plan.bundle.config
        self._routes = NetworkPlan(self._config.network).routes
        if plan.site.held_key:
            self.listeners = [_HOLDER, *(Listen(*address) for address in self._routes)]
        self._asked: tuple[dict[str, Any], float] | None = None
        self._front: Front | None = None
        self._has_begun = False

    @asynccontextmanager
    async def serving(self, run: Run) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if held := self.plan.site.held_key:
                self._run, self._held, self._tasks = run, held, Tasks()
                make = stack.enter_context(_JailsSockets(run.jail.pid)).make
                listeners = {at: run.jail.sockets[Listen(*at)] for at in self._routes}
                hop = LoopbackHop(listeners, make, process=str(run.jail.pid))
                ports = [
                    Port(port=each.port, allow=list(each.allow), public=each.public)
                    for each in self._config.listen
                ]
                most, to_gateway = self._config.limits.connections, partial(dial, make=make)
                self._front = Front(ports, most, hop, to_gateway, self._spare, self._record)
                stack.callback(self.cut)
                stack.push_async_callback(self._tasks.cancel)
                for _ in range(MAX_CONNECTIONS):
                    self._tasks.start(
                        self._answer_guest(self._front, run.jail.sockets[_HOLDER].dup())
                    )
            yield

    def cut(self) -> None:
        if self._front:
            self._front.endpoint.close()

    async def _spare(self, port: int) -> socket.socket:
        spare = _Counted(fileno=self._held.spare(port).detach())
        spare.setblocking(False)
        spare.gateway = self._run.service(GatewayService).gateway
        return spare

    def _record(self, reason: service.Reason, port: int, name: str) -> None:
        if event := refusal(self._config, reason, port, name, "gateway"):
            self._run.recorder.record(event)

    async def _answer_guest(self, front: Front, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with listener:
            while True:
                connection, line = await next_connection(listener), bytearray()
                with connection, suppress(OSError):
                    async with asyncio.timeout(_REQUEST_SECONDS):
                        while not line.endswith(b"\n") and len(line) < MAX_MESSAGE_BYTES:
                            line += await loop.sock_recv(connection, 2**16) or b"\n"
                    reply = await self._reply(front, bytes(line))
                    await loop.sock_sendall(connection, msgspec.json.encode(reply) + b"\n")

    async def _reply(self, front: Front, line: bytes) -> object:
        try:
            return await self._obey(front, _DECODER.decode(line))
        except (ValueError, RecursionError):
            return Failed(error="The runner refused that message about the TLS key.", remedy="")

    async def _obey(self, front: Front, message: Message[Any]) -> object:
        broker = self._config.broker
        match message:
            case service.KeyProof():
                nonce = os.urandom(16).hex()
                asked = certification.ask(self._held.key, broker.fingerprint, message.lease, nonce)
                self._asked = asked, time.monotonic()
                return asked
            case service.Certify() if self._asked:
                (asked, began), self._asked = self._asked, None
                signer = from_jwk(broker.statement_key)
                answer = certification.Certification(message.statement, signer, asked)
                if answer.agent != self._config.agent.name:  # the jail chose the lease
                    raise ValueError("it certifies another agent")
                front.endpoint.certify(Certified.of(answer, self._held.key), began + answer.seconds)
            case service.Begin() if not self._has_begun:
                return {"local": self._begin(front)}
            case service.Drain():
                await front.drain(self._config.agent.drain)
            case service.Finish():
                await front.finish()
            case service.WhoCalled():
                with suppress(KeyError):
                    identity = front.endpoint.callers.at((message.host, message.port))
                    return {"known": True, "identity": identity}
                return {"known": False, "identity": None}
            case _:
                raise ValueError("it is out of turn")
        return {}

    def _begin(self, front: Front) -> str:
        def halt_if_failed(work: asyncio.Task[None]) -> None:
            if not work.cancelled() and work.exception():
                reason = "The runner failed while it carried connections."
                self._run.halt(Ending("killed", "runner-failed", reason))

        self._has_begun, certificate, as_server = True, "", None
        if self._routes:
            from enclave.guest.service.local import local_server

            certificate, as_server = local_server(self._routes.values(), None)
        self._tasks.start(front.work(self._routes, as_server)).add_done_callback(halt_if_failed)
        return certificate


class _Counted(socket.socket):
    """A caller's connection. What it is sent counts as egress, inside the VM as at the host."""

    gateway: Gateway

    def send(self, data: Any, flags: int = 0, /) -> int:
        if not self.gateway.may_send(len(data)):
            raise ConnectionAbortedError
        self.gateway.usage.bytes_sent += (sent := super().send(data, flags))
        return sent


class _JailsSockets(ThreadPoolExecutor):
    """One thread in the jail's network namespace, where a socket stays whoever then holds it."""

    def __init__(self, pid: int) -> None:
        super().__init__(1)
        with open(f"/proc/{pid}/ns/net", "rb") as namespace:
            self.submit(system_call, "setns", namespace.fileno(), _NETWORK_NAMESPACE).result()

    def make(self, family: int) -> socket.socket:
        return self.submit(socket.socket, family).result()
