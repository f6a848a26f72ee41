"""A pipe that the supervisor keeps, so that any number of processes can read and write it."""

import errno
from collections.abc import Callable
from contextlib import suppress
from socket import socket

_CAPACITY = 256 * 1024
_ATOMIC_BYTES = 4096  # PIPE_BUF


class Reader:
    """The end that holds the data. Each process polls a stand-in of its own for it."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.writer: Writer | None = None
        self._stand_ins: dict[int, socket] = {}
        self._signalled: set[int] = set()

    def attach(self, process: int, stand_in: socket) -> None:
        self._stand_ins[process] = stand_in
        self.signal()

    def detach(self, process: int) -> None:
        self._signalled.discard(process)
        if stand_in := self._stand_ins.pop(process, None):
            stand_in.close()

    def close(self) -> None:
        if self.writer:
            self.writer.break_off()

    def signal(self) -> None:
        """Make every stand-in readable, if a read would not block."""
        for process in list(self._stand_ins):
            if not self.writer:
                self.detach(process)
            elif self.data and process not in self._signalled:
                self._signalled.add(process)
                with suppress(OSError):  # that process has just died
                    self._stand_ins[process].send(b".")

    def read(self, process: int, length: int) -> tuple[bytes | None, bool]:
        """The data, or None if it would block; and whether to take the stand-in's byte back."""
        data = bytes(self.data[:length])
        del self.data[:length]
        takes_back = not self.data and process in self._signalled
        if takes_back:
            self._signalled.remove(process)
        return data if data or not self.writer else None, takes_back

    def take(self, data: bytes, overfills: bool) -> int:
        room = len(data) if overfills else _CAPACITY - len(self.data)
        if room < min(len(data), _ATOMIC_BYTES):
            raise BlockingIOError(errno.EAGAIN, "the pipe is full")
        self.data += data[:room]
        self.signal()
        return min(room, len(data))


class Writer:
    """The end that is written to. `take` returns how much it took, and `end` follows the last."""

    def __init__(self, take: Callable[[bytes, bool], int], end: Callable[[], None]) -> None:
        self._take: Callable[[bytes, bool], int] | None = take
        self._end = end
        self._stand_in: socket | None = None

    def attach(self, _process: int, stand_in: socket) -> None:
        self._stand_in = stand_in

    def write(self, _offset: int, data: bytes, overfills: bool) -> int:
        if not self._take:
            raise BrokenPipeError(errno.EPIPE, "no reader is left")
        return self._take(data, overfills)

    def break_off(self) -> None:
        self._take = None
        if self._stand_in:
            self._stand_in.close()

    def close(self) -> None:
        self.break_off()
        self._end()


def new_pipe() -> tuple[Reader, Writer]:
    """Both ends of an empty pipe."""
    reader = Reader()

    def end() -> None:
        reader.writer = None
        reader.signal()

    reader.writer = Writer(reader.take, end)
    return reader, reader.writer
