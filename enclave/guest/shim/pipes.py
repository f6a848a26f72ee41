"""Pipes that the supervisor keeps, so that any number of processes can read and write them."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from socket import SHUT_RD, SHUT_WR, socket

from enclave.guest.shim import PIPE_BYTES
from enclave.guest.shim.nodes import Node, fail, require_spare_memory
from enclave.guest.shim.process import Kept, Process

_ATOMIC_BYTES = 4096  # PIPE_BUF


class Channel:
    """Bytes on their way in one direction. One that `reopens` can get new ends later."""

    def __init__(self, *, reopens: bool = False) -> None:
        self.data, self.reopens = bytearray(), reopens
        self.readers: list[End] = []
        self.writers: list[End] = []
        self.had_writer = False
        self.is_reset = False  # then its end is an error, as that of a TCP connection can be

    @property
    def pending(self) -> int:
        return len(self.data)

    @property
    def is_readable(self) -> bool:
        return bool(self.pending) or (self.had_writer and not self.writers)

    def read(self, length: int, peeks: bool) -> bytes:
        if not self.data and (self.writers or self.is_reset):
            fail(errno.ECONNRESET if self.is_reset else errno.EAGAIN)
        data = bytes(self.data[:length])
        del self.data[: 0 if peeks else length]
        return data

    def write(self, data: bytes, overfills: bool) -> int:
        if not self.readers:
            fail(errno.EPIPE)
        self.data += (data := self.what_fits(data, overfills))
        return len(data)

    def what_fits(self, data: bytes, overfills: bool) -> bytes:
        room = PIPE_BYTES - self.pending
        if overfills:
            require_spare_memory(len(data) if len(data) > room else 0)
            return data
        return data[:room] if room >= min(len(data), _ATOMIC_BYTES) else fail(errno.EAGAIN)

    def signal(self) -> None:
        for reader in self.readers:
            reader.signal()


class Semaphore(Channel):
    """Counts its bytes in place of keeping them, so it is never full. See `semaphores.py`."""

    def __init__(self, value: int) -> None:
        super().__init__(reopens=True)
        self._value = value

    @property
    def pending(self) -> int:
        return self._value

    def read(self, length: int, peeks: bool) -> bytes:
        self._value = self._value - (not peeks) if self._value else fail(errno.EAGAIN)
        return b"."

    def write(self, data: bytes, overfills: bool) -> int:
        self._value += len(data)
        return len(data)


class Console(Channel):
    """Hands on what is written, at once."""

    def __init__(self, take: Callable[[bytes], int]) -> None:
        super().__init__(reopens=True)
        self._take = take

    def write(self, data: bytes, overfills: bool) -> int:
        return self._take(data)


class End(Kept):
    """Reads from `source` and writes to `sink`. Each process polls a stand-in for it.

    A stand-in is a connection that carries no data. The supervisor sends it one byte when a read
    would not block, and later says when to take that back. Closing it shows as a hang-up.
    """

    def __init__(self, node: Node, flags: int, source: Channel | None, sink: Channel | None):
        super().__init__(node, flags)
        self.has_peer = False  # until then, opening a FIFO waits
        self._stand_ins: dict[Process, socket] = {}
        self._signalled: set[Process] = set()
        self.join(source, sink)

    def join(self, source: Channel | None, sink: Channel | None) -> None:
        self.source, self.sink = source, sink
        if source:
            source.readers.append(self)
        if sink:
            sink.writers.append(self)
            sink.had_writer = True
        for peer in (*(source.writers if source else ()), *(sink.readers if sink else ())):
            peer.has_peer = self.has_peer = True

    def attach(self, process: Process, stand_in: socket) -> None:
        self._stand_ins[process] = stand_in
        self.signal()

    def is_attached(self, process: Process) -> bool:
        """Whether its stand-in is open at this end, so that a hang-up there is the host's doing."""
        return process in self._stand_ins

    def read(self, process: Process, length: int, peeks: bool) -> tuple[int, bool, bytes]:
        """The result, whether to take the stand-in's byte back, and the data."""
        source = self.source or fail(errno.EBADF)
        try:
            result = len(data := source.read(length, peeks))
        except BlockingIOError:
            result, data = -errno.EAGAIN, b""
        return result, self.takes_back(process), data

    def takes_back(self, process: Process) -> bool:
        """Whether it must now read its stand-in's byte, because a read would block again."""
        is_due = process in self._signalled and not (self.source and self.source.is_readable)
        if is_due:
            self._signalled.remove(process)
        return is_due

    def write(self, data: bytes, overfills: bool) -> int:
        is_shut = self.flags & os.O_ACCMODE == os.O_RDWR
        sink = self.sink or fail(errno.EPIPE if is_shut else errno.EBADF)
        written = sink.write(data, overfills)
        sink.signal()
        return written

    def signal(self) -> None:
        source, sink = self.source, self.sink
        more_to_read = source and (source.writers or source.reopens)
        if not more_to_read and not (sink and (sink.readers or sink.reopens)):
            self._hang_up(*self._stand_ins)
        for process in self._stand_ins.keys() - self._signalled:
            if source and source.is_readable:
                self._signalled.add(process)
                with suppress(OSError):  # that process has just died
                    self._stand_ins[process].send(b".")

    def signal_again(self, process: Process) -> None:
        self._signalled.discard(process)
        self.signal()

    def stop_writing(self) -> None:
        if sink := self.sink:
            self.sink = None
            sink.writers.remove(self)
            sink.signal()

    def shut_down(self, how: int) -> None:
        if how != SHUT_RD:
            self.stop_writing()
        if how != SHUT_WR and self.source:
            for writer in list(self.source.writers):
                writer.stop_writing()

    def release(self, process: Process) -> None:
        if self.source:  # an end that cannot read has one stand-in, which children inherit
            self._hang_up(process)

    def close(self) -> None:
        self._hang_up(*self._stand_ins)
        self.stop_writing()
        if source := self.source:
            source.readers.remove(self)
            if not source.readers and not source.writers:
                source.data.clear()
            for writer in source.writers:
                writer.signal()

    def _hang_up(self, *processes: Process) -> None:
        for process in processes:
            self._signalled.discard(process)
            if stand_in := self._stand_ins.pop(process, None):
                stand_in.close()


class Stream(Node):
    """A node that opens as an `End`: a pipe, a FIFO, the console or a terminal."""

    def __init__(self, mode: int, channel: Channel) -> None:
        super().__init__(mode)
        self.channel = channel

    def open(self, flags: int) -> End:
        access, channel = flags & os.O_ACCMODE, self.channel
        is_fifo = self.parent and not isinstance(channel, Console)
        if is_fifo and access == os.O_WRONLY and flags & os.O_NONBLOCK and not channel.readers:
            fail(errno.ENXIO)
        if not channel.readers and not channel.writers:
            channel.had_writer = False
        source = channel if access != os.O_WRONLY else None
        end = End(self, flags, source, channel if access != os.O_RDONLY else None)
        end.has_peer = end.has_peer or not is_fifo or bool(flags & os.O_NONBLOCK)
        return end


def new_pipe() -> tuple[End, End]:
    """The ends for reading and for writing."""
    node = Stream(stat.S_IFIFO | 0o600, Channel())
    return node.open(os.O_RDONLY), node.open(os.O_WRONLY)


def new_socket_pair() -> tuple[End, End]:
    """Two ends, each of which reads what the other writes."""
    there, back, mode = Channel(), Channel(), stat.S_IFSOCK | 0o777
    return End(Node(mode), os.O_RDWR, back, there), End(Node(mode), os.O_RDWR, there, back)
