"""Carries one connection's bytes, in the kernel, from socket to pipe to socket.

A direction reads again only when all that it last read is written. That is the back-pressure, and
why a stream of any length takes no memory.
"""

import asyncio
import fcntl
import os
import select
import socket
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress

from attest.errors import Refused
from enclave.events.network import NetworkUsage
from enclave.services.gateway.tls import ACCESS_DENIED, OpeningCheck

_SPLICE_BYTES = 1 << 20  # an upper bound: the pipe takes what its slots hold
_BULK_BYTES = 16 * 1024  # a read of this size may have filled the 16 slots of a usual pipe
_WIDE_PIPE_BYTES = 256 * 1024
_COPY_BYTES = 16 * 1024
_SPLICE_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK
_LINGER_SECONDS = 5.0
_KEEPALIVE_SECONDS = 60

Pipe = tuple[int, int]


class Pipes:
    """A direction needs a pipe only while bytes are in it, so most of the time one serves all.

    Only one is widened for bulk, because the kernel limits the size of all of a user's pipes.
    """

    def __init__(self) -> None:
        self._spare: Pipe | None = None
        self._wide: Pipe | None = None

    def take(self) -> Pipe:
        pipe, self._spare = self._spare, None
        return pipe or os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def widen(self, pipe: Pipe) -> None:
        if not self._wide:
            self._wide = pipe
            with suppress(OSError):  # at that limit, it only stays slower
                fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, _WIDE_PIPE_BYTES)

    def give_back(self, empty: Pipe) -> None:
        if not self._spare:
            self._spare = empty
        elif empty is self._wide:
            self.close()
            self._spare = empty
        else:
            self.discard(empty)

    def discard(self, pipe: Pipe | None) -> None:
        if pipe is self._wide:
            self._wide = None
        for end in pipe or ():
            os.close(end)

    def close(self) -> None:
        self.discard(self._spare)
        self._spare = None


def reset(connection: socket.socket) -> None:
    """Close so that the peer sees an error, and cannot take a cut stream for a whole one."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def is_readable(connection: socket.socket) -> bool:
    """Whether a read would return at once."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def hung_up(connections: Iterable[socket.socket]) -> list[socket.socket]:
    """Those that have been reset, or shut in both directions."""
    poller, by_number = select.poll(), {each.fileno(): each for each in connections}
    for number in by_number:
        poller.register(number, 0)
    return [by_number[number] for number, _ in poller.poll(0)]


class Tunnel:
    """Owns both sockets. `on_close` is called once, with the refusal if the check made one."""

    def __init__(
        self,
        client: socket.socket,
        server: socket.socket,
        check: OpeningCheck | None,
        pipes: Pipes,
        usage: NetworkUsage,
        on_close: Callable[[Refused | None], None],
        may_send: Callable[[int], bool] = lambda _: True,
        *,
        ends_with_client: bool = False,
    ) -> None:
        """With `ends_with_client`, the client never half-closes, and the server is not awaited."""
        self._ends_with_client = ends_with_client
        self.loop = asyncio.get_running_loop()
        self.pipes = pipes
        self._client = client
        self.usage, self.may_send = usage, may_send
        self._on_close = on_close
        self._deadline: asyncio.TimerHandle | None = None
        self.was_reset = self._has_bulk = False
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The client's own keep-alives end at the gateway, and a NAT forgets a silent connection.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        self._up = _Flow(self, client, server, check, is_up=True)
        self._down = _Flow(self, server, client, None, is_up=False)

    def start(self) -> None:
        self._up.read()  # most clients have spoken by now, but in some protocols the server starts
        for flow in (self._down, self._up):
            if not (flow.ended or flow.stalled):
                flow.await_input()

    @property
    def sending(self) -> bool:
        """Whether bytes from the client, or its end of stream, have yet to be passed on."""
        return not self._up.ended and (self._up.stalled or is_readable(self._client))

    def read_client(self) -> None:
        """Take what the client has sent, ahead of the loop. That may close the tunnel."""
        if not (self._up.ended or self._up.stalled):
            self._up.read()

    def note_bulk(self, pipe: Pipe) -> None:
        self.pipes.widen(pipe)
        if not self._has_bulk:
            self._has_bulk = True
            with suppress(OSError):  # the client is on loopback, where BBR's pacing only costs time
                self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def flow_ended(self, flow: "_Flow") -> None:
        if self._up.ended and self._down.ended:
            self.close()
        elif flow.whole:
            with suppress(OSError):
                flow.sink.shutdown(socket.SHUT_WR)
            if flow is self._up and self._ends_with_client:
                self._close_soon()

    def sink_failed(self, flow: "_Flow", error: OSError) -> None:
        """Still deliver what that peer sent before it closed, such as HTTP's 413."""
        self.was_reset |= not isinstance(error, BrokenPipeError)
        self._close_soon()
        self.flow_ended(flow)

    def _close_soon(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(_LINGER_SECONDS, self.close)

    def close(self, refusal: Refused | None = None) -> None:
        if self._deadline:
            self._deadline.cancel()
        if refusal:
            with suppress(OSError):
                self._client.send(ACCESS_DENIED)
        self._up.stop()
        self._down.stop()
        for flow in (self._up, self._down):
            if flow.whole:
                flow.sink.close()
            else:
                reset(flow.sink)
            del flow.tunnel  # or each connection would be left for the collector, which runs seldom
        self._on_close(refusal)


class _Flow:
    """One direction. It waits either for its source to be readable or its sink to be writable."""

    def __init__(
        self,
        tunnel: Tunnel,
        source: socket.socket,
        sink: socket.socket,
        check: OpeningCheck | None,
        *,
        is_up: bool,
    ) -> None:
        self.tunnel = tunnel
        self._source, self.sink = source, sink
        self._from, self._to = source.fileno(), sink.fileno()
        self._check = check
        self._is_up = is_up  # from the client, whose bytes alone are checked and limited
        self._pipe: Pipe | None = None
        self._in_pipe = 0
        self._copied = b""
        self.stalled = False
        self.ended = False
        self.whole = False  # the source's end of stream was passed on

    def await_input(self) -> None:
        self.tunnel.loop.add_reader(self._from, self.read)

    def read(self) -> None:
        try:
            more = (self._check is None and self._splice_in()) or self._copy_in()
        except BlockingIOError:
            return
        except Refused as refusal:
            self.tunnel.close(refusal)
        except OSError:
            self.tunnel.close()
        else:
            if more:
                self._write()
            else:
                self.stop()
                # A failed write takes the error that this read would otherwise have given.
                self.whole = not self.tunnel.was_reset
                self.tunnel.flow_ended(self)

    def _splice_in(self) -> int:
        """Zero also when TCP's urgent byte is next, which only an ordinary read steps over."""
        pipes = self.tunnel.pipes
        pipe = pipes.take()
        try:
            self._in_pipe = os.splice(self._from, pipe[1], _SPLICE_BYTES, None, None, _SPLICE_FLAGS)
        except BlockingIOError:
            pass
        finally:
            if self._in_pipe:
                self._pipe = pipe
            else:
                pipes.give_back(pipe)
        if self._in_pipe >= _BULK_BYTES:
            self.tunnel.note_bulk(pipe)
        return self._in_pipe

    def _copy_in(self) -> bool:
        data = self._source.recv(_COPY_BYTES, socket.MSG_DONTWAIT)
        self._copied = self._check.feed(data) if self._check else data
        if self._check and self._check.done:
            self._check = None
        return bool(data)

    def _write(self) -> None:
        tunnel, pipe = self.tunnel, self._pipe
        if self._is_up and not tunnel.may_send(self._in_pipe or len(self._copied)):
            tunnel.close()
            return
        moved = 0
        try:
            if pipe:
                moved = os.splice(pipe[0], self._to, self._in_pipe, None, None, _SPLICE_FLAGS)
                self._in_pipe -= moved
                if not self._in_pipe:
                    self._pipe = None
                    tunnel.pipes.give_back(pipe)
            elif self._copied:
                moved = self.sink.send(self._copied)
                self._copied = self._copied[moved:]
        except BlockingIOError:
            pass
        except OSError as error:
            self.stop()
            tunnel.sink_failed(self, error)
            return
        if self._is_up:
            tunnel.usage.bytes_sent += moved
        else:
            tunnel.usage.bytes_received += moved
        if self.stalled != bool(self._pipe or self._copied):
            self._stop_waiting()
            self.stalled = not self.stalled
            if self.stalled:
                tunnel.loop.add_writer(self._to, self._write)
            else:
                self.await_input()

    def _stop_waiting(self) -> None:
        if self.stalled:
            self.tunnel.loop.remove_writer(self._to)
        else:
            self.tunnel.loop.remove_reader(self._from)

    def stop(self) -> None:
        if not self.ended:
            self.ended = True
            self._stop_waiting()
            # It is never given back, because it holds this connection's bytes.
            self.tunnel.pipes.discard(self._pipe)
            self._pipe = None
