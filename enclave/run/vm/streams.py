"""Answers the streams that a VM opens. An agent may have escaped its jail, so each is judged."""

import asyncio
import math
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import msgspec

from attest.base.net.hosts import canonical_host
from attest.errors import BadInput, Problem
from enclave.base.tasks import Period, Tasks, Throttle
from enclave.carrier import messages
from enclave.carrier.folders import Receiver, Sender
from enclave.carrier.frames import Stream
from enclave.carrier.pumps import copy_from, copy_to, in_thread, join, settle, tcp_pair
from enclave.events.report import Ending, limit_reached, one_line
from enclave.host.quotes import Subject
from enclave.jail import defaults
from enclave.jail.libc import drop_capabilities
from enclave.jail.spec import Listen, Mount
from enclave.run.supervisor import QUOTES_PER_SECOND
from enclave.services import Run
from enclave.services.gateway.server import MAX_CONNECTIONS
from enclave.services.gateway.service import GatewayService

MAX_REQUESTS = 32  # open at once, to the host's services and its TPM


class Streams:
    """No stream is taken until `is_ordered` is set."""

    def __init__(self, run: Run, folders: Mapping[Mount, int], tasks: Tasks) -> None:
        self._run, self._tasks = run, tasks
        self._limits = limits = run.plan.bundle.config.limits
        self._gateway = run.service(GatewayService).gateway
        # The VM learns of a connection's end before this gateway does, and may then open the next.
        most = 2 * (limits.connections or MAX_CONNECTIONS)
        self._gateway.restrict(most, limits.egress, partial(self._reached, "egress"))
        self._folders = {mount.target: (mount, folder) for mount, folder in folders.items()}
        self._standard = {0, 1, 2}
        # The default is for each period, and one of ours can overlap two of the VM's.
        self._output_left = self._most_output = limits.output or 2 * defaults.OUTPUT
        self._output_period = Period(math.inf if limits.output else defaults.OUTPUT_PERIOD)
        self._quote_rate = Throttle(QUOTES_PER_SECOND)
        self._requests = Tasks()
        self._results = Tasks()  # that carry something which must not be lost
        self._dialled: set[Stream] = set()
        self.is_ordered = False
        self.loss: Ending | None = None

    def accept(self, stream: Stream, encoded: bytes) -> None:
        """Raises ValueError for a stream that no honest VM opens."""
        purpose = messages.decode(encoded, messages.OpenedByVm)
        if not self.is_ordered:
            raise ValueError("it opened a stream before it had its order")
        try:
            self._answer(stream, purpose)
        except OSError:  # out of descriptors, say
            stream.close()

    def _answer(self, stream: Stream, purpose: messages.OpenedByVm) -> None:
        sockets = self._run.jail.sockets
        match purpose:
            case messages.Dial(host, port) if _is_canonical(host):
                self._gateway.admit(self.carry(stream), Listen(host, port))
            case messages.Broker():
                self._gateway.admit_to_broker(self.carry(stream))
            case messages.Spare(port) if self._run.plan.bundle.config.listen:
                from enclave.services.ingress.service import IngressService

                self._run.service(IngressService).offer(port, self.carry(stream))
            case messages.Service() | messages.TpmQuote() if len(self._requests) >= MAX_REQUESTS:
                stream.close()
            case messages.Service(address, port) if Listen(address, port) in sockets:
                connection = socket.socket(
                    socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK
                )
                connection.connect_ex(sockets[Listen(address, port)].getsockname())
                self._track(self._requests, self._tasks.start(join(connection, stream)))
            case messages.TpmQuote(data) if self._run.plan.tpm:
                self._track(self._requests, self._tasks.start(self._quote(stream, data)))
            case messages.Standard(0) if 0 in self._standard:
                self._standard.remove(0)
                self._tasks.start(self._feed(stream, os.dup(self._run.console.stdin.theirs)))
            case messages.Standard(number) if number in self._standard:
                self._standard.remove(number)
                output = self._run.console.stdout if number == 1 else self._run.console.stderr
                output.admit = self._admitter(asyncio.get_running_loop())
                showing = self._show(stream, os.dup(output.theirs))
                self._track(self._results, self._tasks.start(showing))
            case messages.Folder(path) if path in self._folders:
                sharing = self._share(stream, *self._folders.pop(path))
                self._track(self._results, self._tasks.start(sharing))
            case _:
                raise ValueError("it asked for a stream that this run does not have")

    def carry(self, stream: Stream) -> socket.socket:
        """A socket that stands for the stream."""
        ours, theirs = tcp_pair()
        self.join(ours, stream)
        return theirs

    def join(self, connection: socket.socket, stream: Stream) -> None:
        """Join the two, and have `flush` wait for what the VM sends there."""
        self._dialled.add(stream)
        joined = self._tasks.start(join(connection, stream))
        joined.add_done_callback(lambda _: self._dialled.discard(stream))

    async def flush(self) -> bool:
        """Once the VM is gone: hand on all that it sent. Return whether every peer took it."""
        await asyncio.gather(*self._results)
        return await settle(self._dialled, lambda stream: stream.unread)

    @staticmethod
    def _track(group: Tasks, task: asyncio.Task[None]) -> None:
        group.add(task)
        task.add_done_callback(group.discard)

    async def _feed(self, stream: Stream, pipe: int) -> None:
        with stream, os.fdopen(pipe, "rb"), suppress(OSError):
            await copy_from(pipe, stream)
            stream.end()

    async def _show(self, stream: Stream, pipe: int) -> None:
        with stream, os.fdopen(pipe, "wb"), suppress(OSError):
            await copy_to(pipe, stream)

    def _admitter(self, loop: asyncio.AbstractEventLoop) -> Callable[[bytes], bytes]:
        def admit(chunk: bytes) -> bytes:
            if self._output_period.has_passed():
                self._output_left = self._most_output
            self._output_left -= len(chunk)
            if self._output_left >= 0:
                return chunk
            loop.call_soon_threadsafe(self._reached, "output")
            return b""

        return admit

    def _reached(self, name: str) -> None:
        """The VM keeps to the same limits, unless the agent has taken it over."""
        self._run.halt(limit_reached(name, default=getattr(self._limits, name) is None))

    async def _quote(self, stream: Stream, qualifying_data: bytes) -> None:
        plan = self._run.plan
        assert plan.tpm  # noqa: S101 (for the type checker)
        with stream, suppress(ConnectionError):
            await self._quote_rate.wait()
            try:
                quoted = await plan.tpm.quote(qualifying_data, Subject(plan.launch.measurement))
            except Problem as problem:
                await messages.send(stream, messages.Failed.of(problem))
            else:
                await messages.send(stream, messages.Quoted(msgspec.json.encode(quoted)))

    async def _share(self, stream: Stream, mount: Mount, folder: int) -> None:
        """Send the folder and, if the agent may write to it, apply the changes that come back."""
        ours, threads = socket.socketpair()
        joined = self._tasks.start(join(ours, stream))
        copy, is_sent = os.dup(folder), False  # the thread may outlast a cancelled run

        def work() -> None:
            nonlocal is_sent
            try:
                drop_capabilities()  # so that the agent gets no more than it would in a jail here
                with threads, threads.makefile("rb") as source, threads.makefile("wb") as sink:
                    (sender := Sender(copy, sink)).send_changes()
                    sender.finish()
                    is_sent = True
                    if mount.writable:
                        room = os.statvfs(copy)
                        size = self._limits.disk or room.f_bavail * room.f_frsize // 2
                        Receiver(copy, source, size, self._limits.files or defaults.FILES).receive()
            finally:
                os.close(copy)

        try:
            await in_thread(work)
        except (OSError, ValueError) as error:
            name = getattr(error, "filename", None)
            why = one_line(f"{f'{name!r}: ' if name else ''}{getattr(error, 'strerror', error)}")
            if is_sent:
                reason = (
                    f"Part of what the agent wrote to {mount.target} was not copied back: {why}."
                )
                self.loss = self.loss or Ending("incomplete", "folder-lost", reason)
            elif not isinstance(error, ConnectionError):  # of which the VM tells
                reason = f"Cannot copy {mount.source} to the VM: {why}."
                self._run.halt(Ending("not-started", "", reason, "Make it readable to this user."))
        await joined


def _is_canonical(host: str) -> bool:
    try:
        return canonical_host(host) == host
    except BadInput:
        return False
