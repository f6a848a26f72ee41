"""`MAP_SHARED` among enclaves, which share no memory: each process has a copy.

In general a copy that may be written must be the only one, and what it would miss is refused. But
SQLite and `multiprocessing` guard their shared memory with locks, which the supervisor also keeps.
So their copies are *exchanged*: a process publishes its changes before each request, and fetches
the others' after it. Programs that use atomic instructions in place of locks would go wrong.
"""

import errno
import os
import re

from enclave.guest.shim import BLOCK_BYTES
from enclave.guest.shim.differences import Refused
from enclave.guest.shim.nodes import Content, Node, fail
from enclave.guest.shim.process import Kept, Process

# SQLite's WAL index; `multiprocessing`'s heap, and its `SharedMemory`.
_EXCHANGED = re.compile(rb".*-shm|pym-\d+-\w+|psm_[0-9a-f]+")
_NONZERO_TO_ONES = b"\0" + b"\xff" * 255


class Mapping(Kept):
    """A part of a file that is mapped. It holds `file` open, to have its content."""

    def __init__(self, file: Kept, content: Content, start: int, end: int, writable: bool) -> None:
        super().__init__(file.node, os.O_PATH)
        self.start, self.end, self.writable = start, end, writable
        self.is_exchanged = bool(_EXCHANGED.fullmatch(file.node.name))
        self.is_inherited = self.is_exchanged or not writable
        self.stale: dict[Process, set[int]] = {}  # each holder's blocks that it must fetch
        self._file, self.content = file, content
        for other in _overlapping(self.node, start, end):
            if (writable or other.writable) and not (self.is_exchanged and other.is_exchanged):
                raise Refused("mapped_file")
        file.holders += 1
        self.node.mappings.append(self)

    def inherit(self, parent: Process, child: Process) -> None:
        self.stale[child] = set(self.stale[parent])
        child.is_stale = child.is_stale or bool(self.stale[child])

    def release(self, process: Process) -> None:
        del self.stale[process]

    def close(self) -> None:
        self.node.mappings.remove(self)
        self._file.holders -= 1
        if not self._file.holders:
            self.node.locks[:] = [each for each in self.node.locks if each.owner is not self._file]
            self._file.close()

    def write_back(self, offset: int, data: bytes) -> int:
        """Write the copy to the file, as far as the file goes."""
        rest = data[: max(0, self.content.size - offset)]
        while rest:
            written = self.content.write(offset, rest) or fail(errno.EIO)
            rest, offset = rest[written:], offset + written
        return len(data)

    def merge(self, process: Process, offset: int, both: bytes) -> None:
        """`both` is a block as it is in the copy, then as it was. Take the bytes that differ."""
        size, start = len(both) // 2, self.start + offset
        block, before = both[:size], both[size:]
        current = self.content.read(start, size).ljust(size, b"\0")
        if current != before:
            new, old, theirs = map(int.from_bytes, (block, before, current))
            mask = int.from_bytes((new ^ old).to_bytes(size).translate(_NONZERO_TO_ONES))
            block = (new & mask | theirs & ~mask).to_bytes(size)
        self.write_back(start, block)
        for each in _overlapping(self.node, start, start + size):
            each.outdate(start, start + size, but_for=process if each is self else None)

    def outdate(self, start: int, end: int, but_for: Process | None = None) -> None:
        first, last = max(start, self.start) - self.start, min(end, self.end) - self.start
        for process, blocks in self.stale.items():
            if process is not but_for:
                blocks.update(range(first - first % BLOCK_BYTES, last, BLOCK_BYTES))
                process.is_stale = True


def fetch(process: Process) -> tuple[int, int, bytes]:
    """The mapping, offset and bytes of the next block that is out of date.

    All are of one moment. The last comes first, because SQLite's header vouches for the rest.
    """
    if not process.fetching:
        found = []
        for it in process.held.values():
            if isinstance(it, Mapping):
                found += [(it.start + offset, it.number, it) for offset in it.stale[process]]
                it.stale[process].clear()
        for start, number, it in sorted(found):
            size = min(BLOCK_BYTES, it.end - start)
            data = it.content.read(start, size).ljust(size, b"\0")
            process.fetching.append((number, start - it.start, data))
        process.is_stale = False
    return process.fetching.pop() if process.fetching else (0, 0, b"")


def require_readable(node: Node, start: int, end: int, process: Process) -> None:
    """Refuse to read what another process's copy would later overwrite."""
    for each in _overlapping(node, start, end):
        if not each.is_inherited and process not in each.stale:
            raise Refused("mapped_file")


def note_change(node: Node, start: int, end: int) -> None:
    """These bytes are about to change. Refuse that if a copy would miss it."""
    for each in _overlapping(node, start, end):
        if not each.is_exchanged:
            raise Refused("mapped_file")
        each.outdate(start, end)


def _overlapping(node: Node, start: int, end: int) -> list[Mapping]:
    return [each for each in node.mappings if max(start, each.start) < min(end, each.end)]
