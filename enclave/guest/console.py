"""Where a child's stdout and stderr go: masked to the host, or kept in memory."""

import os
from collections.abc import Mapping
from typing import Protocol

from enclave.guest.masking import Masker

__all__ = ["MAX_KEPT_BYTES", "Kept", "Masked", "Sink"]

MAX_KEPT_BYTES = 16 * 2**20  # of each stream of a sealed console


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
    """A stream's start and end, in memory. A traceback is at the end."""

    def __init__(self) -> None:
        self._start, self._end, self._dropped = bytearray(), bytearray(), 0

    def take(self, data: bytes) -> int:
        room = MAX_KEPT_BYTES // 2 - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        excess = max(0, len(self._end) - MAX_KEPT_BYTES // 2)
        del self._end[:excess]
        self._dropped += excess
        return len(data)

    def content(self) -> bytes:
        gap = f"\n[enclave: {self._dropped:,} bytes are left out here]\n" if self._dropped else ""
        return b"".join([self._start, gap.encode(), self._end])
