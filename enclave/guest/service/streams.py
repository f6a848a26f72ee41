"""The two ends of a connection, plain or TLS, and the pump that carries bytes between them.

asyncio's own TLS cannot half-close, so this drives `ssl.SSLObject` directly. A direction reads
again only when all that it last read is written, which is the back-pressure.
"""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress

from enclave.contract import service
from enclave.guest.service.turns import Turns

_READ_BYTES = 64 * 1024
_RECORD_BYTES = 16 * 1024
# Python's `ssl` takes a missing close_notify, and even a reset, for a clean end. This it cannot.
_BAD_RECORD = b"\x17\x03\x03\x00\x11" + bytes(0x11)
_IDLE_CHECKS = 60  # counting them spares each read a look at the clock, which leaves an enclave


class LongHandshake(OSError):
    """The peer has sent more than any handshake needs."""


async def readable(*sockets: socket.socket) -> socket.socket:
    """Wait for one of them. Nothing is read, so cancelling this loses nothing."""
    loop = asyncio.get_running_loop()
    first: asyncio.Future[socket.socket] = loop.create_future()

    def wake(ready: socket.socket) -> None:
        if not first.done():
            first.set_result(ready)

    numbers = {each.fileno(): each for each in sockets}
    for number, each in numbers.items():
        loop.add_reader(number, wake, each)
    try:
        return await first
    finally:
        for number in numbers:
            loop.remove_reader(number)


class Plain:
    """A non-blocking stream, which must not leave the enclave."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_inside = True  # so the socket's own end and its reset can be believed
        self.early = b""  # received before the pump started
        self.at_end = False  # the peer has ended its stream, and nothing was cut off

    def receive(self) -> bytes:
        data = self.socket.recv(_READ_BYTES)
        self.at_end = not data
        return data

    def encode(self, data: bytes, is_last: bool) -> bytes:
        return data

    def half_close(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    def cut(self) -> None:
        """Close so that the peer sees an error, and cannot take a cut stream for a whole one."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


class Tls(Plain):
    """A client's end if `server_name` is given, or else a server's.

    Only TLS's own close_notify ends its stream, because a host can close a socket at any point.
    That does not hold for one that `is_inside` the enclave.
    """

    def __init__(
        self,
        connection: socket.socket,
        context: ssl.SSLContext,
        server_name: str | None = None,
        *,
        is_inside: bool = False,
    ) -> None:
        super().__init__(connection)
        self.is_inside = is_inside
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = context.wrap_bio(self._in, self._out, server_name is None, server_name)

    async def handshake(self, received: bytes = b"") -> None:
        """Raises `ssl.SSLError`, or another `OSError` if the peer goes away."""
        loop, total = asyncio.get_running_loop(), 0
        while True:
            total += self._in.write(received)
            try:
                self.session.do_handshake()
                break
            except ssl.SSLWantReadError:
                await loop.sock_sendall(self.socket, self._out.read())
            # A read that need not wait gives the loop no turn, so a time limit is not enough.
            if total > service.HANDSHAKE_BYTES:
                raise LongHandshake
            if not (received := await loop.sock_recv(self.socket, _READ_BYTES)):
                raise ConnectionResetError
        await loop.sock_sendall(self.socket, self._out.read())
        self.early = self._decrypt()

    def receive(self) -> bytes:
        if data := self.socket.recv(_READ_BYTES):
            self._in.write(data)
            return self._decrypt()
        if not self.is_inside:
            raise ConnectionResetError
        self.at_end = True
        return b""

    def _decrypt(self) -> bytes:
        """Leave no whole record unread, because `unwrap` would take one for an error."""
        records = []
        try:
            while self._in.pending and not self.at_end:  # OpenSSL takes one record at a time
                records.append(self.session.read(_RECORD_BYTES))
                self.at_end = not records[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.at_end = True
        return b"".join(records)

    def encode(self, data: bytes, is_last: bool) -> bytes:
        view = memoryview(data)
        while view:
            view = view[self.session.write(view) :]
        if is_last:
            with suppress(ssl.SSLWantReadError):  # the peer may go on sending
                self.session.unwrap()
        return self._out.read()

    def half_close(self) -> None:
        """close_notify has said it. The runner takes the socket's end for the connection's."""

    def cut(self) -> None:
        alert = self._out.read()  # which tells the peer why
        with suppress(OSError):
            self.socket.send(alert or (_BAD_RECORD if self.is_inside else b""))
        if self.is_inside:
            super().cut()
        else:
            self.socket.close()


class Pump:
    """Owns both ends. `on_close` is called once, and is told whether the idle limit did it."""

    def __init__(
        self,
        agent: Plain,
        peer: Plain,
        on_close: Callable[[bool], None],
        turns: Turns | None = None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.quiet_checks = 0
        self._on_close, self._turns = on_close, turns
        self._outward, self._inward = _Flow(self, agent, peer), _Flow(self, peer, agent)
        if turns:
            self._outward.passing, self._inward.passing = turns.to_caller, turns.from_caller
        self._timer: asyncio.Handle = self.loop.call_soon(self._check_idle)
        self._is_closed = False

    def start(self) -> None:
        for flow in (self._inward, self._outward):
            if not self._is_closed:
                flow.start()

    def push(self) -> bool:
        """Pass on some of what the agent has written. Return whether there may be more."""
        flow = self._outward
        return not flow.has_ended and (bool(flow.unsent) or flow.read())

    @property
    def is_stalled(self) -> bool:
        """Whether the peer has yet to take some of what the agent wrote."""
        return bool(self._outward.unsent)

    def finish(self) -> None:
        """Close an idle connection, so that both ends see a whole stream."""
        self._inward.is_whole = True
        if not self._outward.has_ended:
            self._outward.source.at_end = True
            self._outward.read(is_early=True)
        self.close()

    def source_reset(self, flow: "_Flow") -> None:
        """Many HTTP clients leave with no close_notify, and servers treat a reset as a fault."""
        if flow is self._inward and self._turns and self._turns.is_between_requests:
            self.finish()
        else:
            self.close()

    def flow_ended(self) -> None:
        if self._inward.has_ended and self._outward.has_ended:
            self.close()

    def sink_failed(self, flow: "_Flow", error: OSError) -> None:
        """Still deliver what that end sent before it closed, such as HTTP's 413."""
        other = self._inward if flow is self._outward else self._outward
        # A failed write takes the error that the next read would have given.
        other.was_reset |= flow.sink.is_inside and not isinstance(error, BrokenPipeError)
        self.flow_ended()

    def close(self, *, is_idle: bool = False) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._timer.cancel()
        for flow in (self._inward, self._outward):
            flow.stop()
        for flow in (self._inward, self._outward):
            if flow.is_whole:
                flow.sink.socket.close()
            else:
                flow.sink.cut()
            del flow.pump  # so that a connection's buffers need not wait for the collector
        self._on_close(is_idle)

    def _check_idle(self) -> None:
        self.quiet_checks += 1
        self._timer = self.loop.call_later(service.IDLE_SECONDS / _IDLE_CHECKS, self._check_idle)
        if self.quiet_checks > _IDLE_CHECKS:
            self.close(is_idle=True)


class _Flow:
    """One direction. It waits either for its source to be readable or its sink to be writable."""

    def __init__(self, pump: Pump, source: Plain, sink: Plain) -> None:
        self.pump, self.source, self.sink = pump, source, sink
        self.unsent = b""
        self.passing: Callable[[bytes], bytes] = bytes  # sees each piece of plain text
        self.has_ended = self.was_reset = False
        self.is_whole = False  # the source's end of stream was passed on
        self._is_stalled = False

    def start(self) -> None:
        self.pump.loop.add_reader(self.source.socket.fileno(), self.read)
        if self.source.early or self.source.at_end:
            self.read(is_early=True)

    def read(self, *, is_early: bool = False) -> bool:
        """Return whether there was anything to read."""
        source = self.source
        try:
            data, source.early = source.early if is_early else source.receive(), b""
            if source.at_end and self.was_reset:
                raise ConnectionResetError
            self.unsent = self.sink.encode(data and self.passing(data), source.at_end)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            self.pump.source_reset(self)
            return False
        except (OSError, MemoryError):  # to go on would leave a hole in the stream
            self.pump.close()
            return False
        self._write()
        return True

    def _write(self) -> None:
        pump, sink = self.pump, self.sink
        pump.quiet_checks = 0
        try:
            if self.unsent:
                self.unsent = self.unsent[sink.socket.send(self.unsent) :]
            if self.source.at_end and not self.unsent:
                sink.half_close()
                self.is_whole = True
        except BlockingIOError:
            pass
        except OSError as error:
            self.stop()
            pump.sink_failed(self, error)
            return
        except MemoryError:  # what was sent is no longer known
            pump.close()
            return
        if self.is_whole:
            self.stop()
            pump.flow_ended()
        elif self._is_stalled != bool(self.unsent):
            self._stop_waiting()
            self._is_stalled = not self._is_stalled
            if self._is_stalled:
                pump.loop.add_writer(sink.socket.fileno(), self._write)
            else:
                pump.loop.add_reader(self.source.socket.fileno(), self.read)

    def _stop_waiting(self) -> None:
        if self._is_stalled:
            self.pump.loop.remove_writer(self.sink.socket.fileno())
        else:
            self.pump.loop.remove_reader(self.source.socket.fileno())

    def stop(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._stop_waiting()
