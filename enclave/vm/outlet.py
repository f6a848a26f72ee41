"""The VM's ways out: each connection, stream and folder of the run, as a stream of the carrier."""

import asyncio
import os
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypedDict

import msgspec

from attest.base.files import opened
from attest.errors import Unavailable
from enclave.base.tasks import Tasks
from enclave.carrier import messages
from enclave.carrier.frames import Carrier, Stream
from enclave.carrier.pumps import copy_from, copy_to, in_thread, join, settle, tcp_pair
from enclave.host.quotes import Evidence, QuoteSource, Subject
from enclave.services import Run, RunService

MAX_CONNECTIONS = 16  # at one listener that leads to the host
SYNC_SECONDS = 2.0  # between the copies of a writable folder's changes
_IDLE_RATIO = 20  # those copies get at most this fraction of the time
_RETRY_SECONDS = 0.1


class Outlet:
    """Opens the streams. `tasks` carry them."""

    def __init__(self, carrier: Carrier, tasks: Tasks) -> None:
        self._carrier, self._tasks = carrier, tasks
        self._dialled: set[Stream] = set()

    def open(self, purpose: messages.OpenedByVm) -> Stream:
        """A new stream to the host."""
        return self._carrier.open(messages.encode(purpose))

    def dial(self, host: str, port: int) -> socket.socket:
        """For the gateway: a connection that the host is asked to lead to an allowed host."""
        ours, gateways = tcp_pair()
        self.carry(ours, self.open(messages.Dial(host, port)))
        return gateways

    def spare(self, port: int) -> socket.socket:
        """For the holder of a service's key: a connection on which a caller may arrive."""
        ours, holders = tcp_pair()
        self.carry(ours, self.open(messages.Spare(port)))
        return holders

    def carry(self, connection: socket.socket, stream: Stream) -> None:
        """Join the two, and have `flush` wait for what the agent sends there."""
        self._dialled.add(stream)
        joined = self._tasks.start(join(connection, stream))
        joined.add_done_callback(lambda _: self._dialled.discard(stream))

    async def flush(self) -> bool:
        """Once the gateway has closed: whether the host took all that the agent had sent."""
        return await settle(self._dialled, lambda s: not (s.has_ended or s.closed.is_set()))

    async def forward(self, listener: socket.socket, purpose: messages.OpenedByVm) -> None:
        """Lead each connection at `listener` to the host, until cancelled."""
        loop, places = asyncio.get_running_loop(), asyncio.Semaphore(MAX_CONNECTIONS)
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors, say
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await places.acquire()
            joined = self._tasks.start(join(connection, self.open(purpose)))
            joined.add_done_callback(lambda _: places.release())

    @asynccontextmanager
    async def output(self, descriptor: int) -> AsyncIterator[BinaryIO]:
        """A file for the agent's stdout or stderr. All of it is sent before the block ends."""
        ours, theirs = os.pipe()

        async def send() -> None:
            # If the host's reader leaves, the pipe closes, as in a shell's pipeline.
            with os.fdopen(ours, "rb"), self.open(messages.Standard(descriptor)) as stream:
                with suppress(OSError):
                    await copy_from(ours, stream)
                stream.end()

        sending = self._tasks.start(send())
        with os.fdopen(theirs, "wb", 0) as file:
            yield file
        await sending

    def input(self) -> BinaryIO:
        """A file with the host's stdin."""
        theirs, ours = os.pipe()

        async def receive() -> None:
            with (
                os.fdopen(ours, "wb"),
                self.open(messages.Standard(0)) as stream,
                suppress(OSError),
            ):
                await copy_to(ours, stream)

        self._tasks.start(receive())
        return open(theirs, "rb", 0)

    @asynccontextmanager
    async def folder(self, path: str, place: Path, *, writable: bool) -> AsyncIterator[list[str]]:
        """Fill `place` from the host. Send its changes back during the block, and at its end.

        The jail would follow a link of the host's to a secret or a sealed file. So each link that
        leads out of the folder is left out, and their paths are yielded.
        """
        from enclave.carrier.folders import Names, Receiver, Sender, stays_inside

        ours, threads = socket.socketpair()
        joined = self._tasks.start(join(ours, self.open(messages.Folder(path))))
        over, mount, left_out = threading.Event(), os.fsencode(path), list[str]()

        def admits_link(names: Names, target: bytes) -> bool:
            if not (stays := stays_inside(mount, names, target)):
                left_out.append(os.fsdecode(b"/".join((mount, *names))))
            return stays

        def send_back() -> None:
            pause = SYNC_SECONDS
            while not over.wait(pause):
                began = time.monotonic()
                with suppress(OSError, ValueError):  # the last copy is the one that counts
                    sender.send_changes()
                pause = max(SYNC_SECONDS, _IDLE_RATIO * (time.monotonic() - began))
            with suppress(OSError, ValueError):  # the host then misses the end, and says so
                sender.send_changes()  # first what is quick to find: a killed VM has little time
                sender.send_changes(last=True)
                sender.finish()

        with ExitStack() as held:
            held.enter_context(threads)
            held.callback(over.set)
            folder = held.enter_context(opened(place, os.O_RDONLY | os.O_DIRECTORY))
            with threads.makefile("rb") as source:
                receiver = Receiver(folder, source, sys.maxsize, sys.maxsize, admits_link)
                await in_thread(receiver.receive)
            if writable:
                sender = Sender(folder, sink := threads.makefile("wb"))
                held.callback(_close_quietly, sink)
                await in_thread(sender.skip_present)
                sending = self._tasks.start(in_thread(send_back))
            yield left_out
            over.set()
            if writable:
                await sending
        await joined


def _close_quietly(file: BinaryIO) -> None:
    with suppress(OSError):
        file.close()


class Forwarded(RunService):
    """Takes the place of a service that runs on the host, and leads its listeners there."""

    def __init__(self, service: RunService, outlet: Outlet) -> None:
        self.listeners, self.files = service.listeners, service.files
        self.in_memory, self.grace = service.in_memory, service.grace
        self._outlet = outlet

    @asynccontextmanager
    async def serving(self, run: Run) -> AsyncIterator[None]:
        tasks = Tasks()
        for at in self.listeners:
            purpose = messages.Service(at.address, at.port)
            tasks.start(self._outlet.forward(run.jail.sockets[at], purpose))
        try:
            yield
        finally:
            await tasks.cancel()


class _Quote(TypedDict):
    """The part that the supervisor reads, to see whether a PCR has changed."""

    tpm_quote: "_Pcrs"


class _Pcrs(TypedDict):
    pcrs: list[str]


class HostsTpm(QuoteSource):
    """The host's enrolled TPM, which vouches for the host and never for the VM."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet

    async def open(self) -> None:
        """The host has opened it."""

    async def quote(self, report_data: bytes, subject: Subject) -> Evidence:
        kinds = messages.Quoted | messages.Failed
        with (
            suppress(ConnectionError, ValueError, RecursionError),
            self._outlet.open(messages.TpmQuote(report_data)) as stream,
        ):
            answer = await messages.receive(stream, kinds, messages.MAX_ORDER_BYTES)
            if isinstance(answer, messages.Failed):
                raise Unavailable(answer.cause, answer.remedy)
            msgspec.json.decode(answer.evidence, type=_Quote)
            return msgspec.json.decode(answer.evidence, type=Evidence)
        raise Unavailable("The host's TPM gave no quote.")
