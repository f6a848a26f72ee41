"""The supervisor's part: a key, its certificate at each renewal, and a thread for the traffic."""

import _thread
import asyncio
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import certification
from attest.wire.keys import CURVE
from enclave.contract import service
from enclave.contract.config import Config
from enclave.contract.service import Address, Route
from enclave.guest.broker import errors_as_outages
from enclave.guest.child import UNDER_GRAMINE
from enclave.guest.failures import Failure, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.link import stop
from enclave.guest.service.callers import Identity
from enclave.guest.service.contexts import tls_context
from enclave.guest.service.draining import drain
from enclave.guest.service.endpoint import Certified, Endpoint
from enclave.guest.service.hop import Hop, LoopbackHop, dial
from enclave.guest.service.inherited import inherited_listeners
from enclave.guest.service.notices import Notices
from enclave.guest.service.streams import readable

_SPARES = 4  # for each port
_TIMEOUT = 20.0
_PAUSE_SECONDS = 0.05


class Service:
    """Make it in the main thread. The TLS key is made here, and is never written to the host."""

    def __init__(self, config: Config, attester: Attester) -> None:
        self._config, self._attester = config, attester
        self._key = ec.generate_private_key(CURVE)
        self._folder: str | None = None
        self._hop: Hop
        if UNDER_GRAMINE:
            from enclave.guest.shim import hop

            self._hop = hop.Hop(config)
            self._folder = sys.modules["_enclave_importer"].PRIVATE_MEMORY
        else:
            self._hop = LoopbackHop(inherited_listeners())
        self._loop = asyncio.SelectorEventLoop(self._hop.selector())
        self._loop.set_exception_handler(lambda *_: None)  # its log could show the host a name
        self._notices = Notices(config)
        most = int(config["limits"]["connections"] or service.CONNECTIONS)
        self._endpoint = Endpoint(config["listen"], self._hop, most, self._notices.tell)
        self._offers: list[asyncio.Task[None]] = []
        self._tasks: list[asyncio.Task[None]] = []

    @errors_as_outages()
    def certify(self) -> None:
        """Ask for a certificate that lasts as long as the lease that was just granted."""
        attester, began = self._attester, time.monotonic()
        subject = attester.broker_digest, attester.lease["id"]
        asked = certification.ask(self._key, *subject, os.urandom(16).hex())
        request = certification.as_holder(asked, *subject, attester.sign)
        timeout = min(_TIMEOUT, max(attester.lease["renew"], 1.0))
        reply = attester.ask_as_holder(certification.PATH, request, timeout)
        answer = certification.Certification(reply["certification"], attester.statement_key, asked)
        certified = Certified.of(answer, self._key, self._folder)
        left = began + answer.seconds - time.monotonic()
        self._loop.call_soon_threadsafe(self._endpoint.certify, certified, left)

    def start(self) -> None:
        """Begin to carry connections. Call it just before the agent starts."""
        rules = self._config["network"]
        if routes := service.routes((r["host"], r["port"], r["agent"]) for r in rules):
            from enclave.guest.service import local

            key = ec.generate_private_key(CURVE)
            own = local.self_signed(key, {route.host for route in routes.values()})
            local.trust(own, self._config)
            self._as_server = tls_context(
                own, key, root=None, is_server=True, private_folder=self._folder
            )
        for address, route in routes.items():
            self._tasks.append(self._task(self._forward(self._hop.listen(address), route)))
        for index, each in enumerate(self._config["listen"]):
            self._offers.append(self._task(self._serve(each["port"], service.spare_address(index))))
        _thread.start_new_thread(self._run, ())

    def drain(self, then: Callable[[], None]) -> None:
        """Let the requests under way finish, and call `then` from the traffic's thread."""
        self._loop.call_soon_threadsafe(lambda: self._tasks.append(self._task(self._drain(then))))

    def finish(self) -> None:
        """The agent has ended. Take no more callers, and deliver what it wrote last."""
        asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result()

    def caller(self, address: Address) -> Identity | None:
        """Answers `enclave_agent.caller`."""
        try:
            return self._endpoint.callers.at(address)
        except KeyError:
            raise Refusal(
                "unknown-caller",
                "No caller's connection comes from that address.",
                "Give the peer's address as the socket has it, not one from a header.",
            ) from None

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the loop
        self._loop.run_forever()

    def _task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                stop(Failure("guest-failed", f"Serving failed with {type(error).__name__}."))

        task = self._loop.create_task(work)
        task.add_done_callback(check)
        return task

    async def _serve(self, port: int, runner: Address) -> None:
        """Until the server listens, callers wait at the host, where another run may take them."""
        late = self._loop.call_later(
            service.SERVER_WAIT_SECONDS, self._notices.tell, "no-server", port, ""
        )
        while not self._hop.is_listening(port):  # noqa: ASYNC110 (nothing signals it)
            await asyncio.sleep(_PAUSE_SECONDS)
        late.cancel()
        await asyncio.gather(*(self._offer(port, runner) for _ in range(_SPARES)))

    async def _offer(self, port: int, runner: Address) -> None:
        """Keep one spare connection at the runner, until that has no more callers for this run."""
        while True:
            word = b""
            with suppress(OSError), ExitStack() as unless_taken:
                spare = await dial(runner)
                unless_taken.callback(spare.close)
                word = await self._loop.sock_recv(spare, 1)
                if word == service.CALLER:
                    unless_taken.pop_all()
                    self._endpoint.answer(spare, port)
            if word == service.NO_MORE:
                return
            if word != service.CALLER:
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _forward(self, listener: socket.socket, route: Route) -> None:
        while await readable(listener):
            try:
                self._take(listener, route)
            except BlockingIOError:
                continue
            except OSError:  # out of descriptors, say, and the listener stays readable
                await asyncio.sleep(_PAUSE_SECONDS)

    def _take(self, listener: socket.socket, route: Route) -> None:
        client, _ = listener.accept()
        client.setblocking(False)
        self._endpoint.call(client, route, dial, self._as_server)

    async def _drain(self, then: Callable[[], None]) -> None:
        if self._offers:  # they end once no caller whom the runner has accepted is on the way
            await asyncio.wait(self._offers, timeout=service.LAST_CALLERS_SECONDS)
        for offer in self._offers:
            offer.cancel()
        await drain(self._endpoint.connections, self._config["agent"]["drain"])
        then()

    async def _finish(self) -> None:
        for offer in self._offers:
            offer.cancel()
        deadline = self._loop.time() + service.DRAIN_SECONDS
        await asyncio.sleep(0.001)  # for a connection that the agent made just before it ended
        while self._endpoint.push() and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        self._endpoint.close()
