"""Where a child's stdout and stderr go: masked to the host, or kept in memory."""

import os
from collections.abc import Mapping
from typing import Protocol

from enclave.guest.masking import Masker


class Sink(Protocol):
    """Where a stream goes."""

    def take(self, data: bytes) -> int:
        """Take all of `data`, and return its length. Empty data ends the stream."""


class Masked:
    """The host's end of a stream. `secrets` has each name by its value, and may grow."""

    def __init__(self, descriptor: int, secrets: Mapping[bytes, str]) -> None:
        self._descriptor, self._masker = descriptor, Masker(secrets)

    def take(self, data: bytes) -> int:
        rest = memoryview(self._masker.feed(data, last=not data))
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        return len(data)


class Kept:
    """The first `head` and the last `tail` bytes of a stream, in memory."""

    def __init__(self, head: int, tail: int = 0) -> None:
        self._head, self._tail = head, tail
        self.start, self._end, self.dropped = bytearray(), bytearray(), 0

    def take(self, data: bytes) -> int:
        room = self._head - len(self.start)
        self.start += data[:room]
        self._end += data[room:]
        excess = max(0, len(self._end) - self._tail)
        del self._end[:excess]
        self.dropped += excess
        return len(data)

    def content(self) -> bytes:
        gap = f"\n[enclave: {self.dropped:,} bytes are left out here]\n" if self.dropped else ""
        return b"".join([self.start, gap.encode(), self._end])
