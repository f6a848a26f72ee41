"""What Gramine's processes cannot share: a unix socket's state, a file's offset, and memory.

This is a model of `descriptors.c`, `sockets.c` and `mappings.py` in the shim.
"""

import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from enclave.guest.shim.mappings import _EXCHANGED
from enclave.services.rehearsal.inspecting import OpenFile, Region, open_files, regions

Key = tuple[str, int]
_K = TypeVar("_K")
_MAX_REMEMBERED = 8192

# Under Gramine `multiprocessing` has other semaphores, and those of glibc look the same from here.
_SEMAPHORE = re.compile(r"/dev/shm/sem\..*")  # noqa: S108
_ANONYMOUS = ("/dev/zero (deleted)", "[anon_shmem:")


def make_room(table: dict[_K, Any]) -> None:
    """Forget the oldest entries, so that no agent can fill the runner's memory."""
    while len(table) >= _MAX_REMEMBERED:
        del table[next(iter(table))]


class _Copied:
    """An open file or socket that a fork has copied."""

    turn = 0  # how often any process has used it


class Copies:
    """After a fork, only the process that goes on from the newest state may use such a copy."""

    def __init__(self, is_served: Callable[[str], bool]) -> None:
        self._is_served = is_served
        self._held: dict[int, dict[Key, tuple[_Copied, int]]] = defaultdict(dict)
        self._unused: dict[Key, Key] = {}  # each end of a new socket pair, and its other end
        self._taken_over: dict[Key, None] = {}  # by the supervisor, as they were unused at a fork

    @property
    def has_unused_pair(self) -> bool:
        return bool(self._unused)

    def holds_a_file(self, process: int) -> bool:
        return any(path.startswith("/") for path, _ in self._held[process])

    def note_pair(self, one: OpenFile, other: OpenFile) -> None:
        make_room(self._unused)
        self._unused |= {one.key: other.key, other.key: one.key}

    def note_use(self, file: OpenFile) -> None:
        if other := self._unused.pop(file.key, None):
            self._unused.pop(other, None)

    def fork(self, parent: int, child: int) -> None:
        files, before = list(open_files(child)), self._held[parent]
        counts, held = Counter(file.key for file in files), {}
        for file in files:
            if self._unused.get(file.key) in counts:
                make_room(self._taken_over)
                self._taken_over |= dict.fromkeys((file.key, self._unused[file.key]))
            self.note_use(file)
            # Two descriptors of one file may or may not share an offset, and /proc does not say.
            has_offset = stat.S_ISREG(file.mode) and counts[file.key] == 1
            is_guarded = file.is_unix_socket or (has_offset and not self._is_served(file.path))
            if is_guarded and file.key not in self._taken_over:
                held[file.key] = before.get(file.key) or (_Copied(), 0)
        self._held[parent], self._held[child] = held, dict(held)

    def claim(self, process: int, file: OpenFile) -> bool:
        """Whether the process may use it, as no other has since it last did."""
        self.note_use(file)
        if not (known := self._held[process].get(file.key)):
            return True
        copied, turn = known
        if is_newest := turn == copied.turn:
            copied.turn += 1
            self._held[process][file.key] = copied, copied.turn
        return is_newest

    def detach(self, process: int, file: OpenFile) -> None:
        """It no longer depends on the offset that it inherited."""
        self._held[process].pop(file.key, None)

    def forget(self, process: int) -> None:
        self._held.pop(process, None)


def is_exchanged(path: str) -> bool:
    """Whether processes can share a mapping of this file under Gramine."""
    path = path.removesuffix(" (deleted)")
    name = os.fsencode(os.path.basename(path))
    return bool(_EXCHANGED.fullmatch(name) or _SEMAPHORE.fullmatch(path))


class Mappings:
    """The `MAP_SHARED` mappings of which each enclave would have its own copy."""

    def __init__(self, is_served: Callable[[str], bool]) -> None:
        self._is_served = is_served
        self._inodes: dict[int, None] = {}  # of all that were mapped: reading a map is slow

    def note(self, inode: int) -> None:
        make_room(self._inodes)
        self._inodes[inode] = None

    def writable(self, process: int, *, anonymous: bool) -> list[Region]:
        """Those that it can write to. With `anonymous`, also those of no file."""
        return [
            each
            for each in self._of(process)
            if "w" in each.access and (anonymous or not each.path.startswith(_ANONYMOUS))
        ]

    def may_cover(self, file: OpenFile) -> bool:
        return file.inode in self._inodes

    def covering(
        self, file: OpenFile, start: int, end: int, processes: Iterable[int]
    ) -> Iterator[Region]:
        """Those of any of `processes` that hold a part of these bytes."""
        for process in processes if self.may_cover(file) else ():
            for each in self._of(process):
                overlaps = max(start, each.offset) < min(end, each.offset + each.length)
                if overlaps and (each.path, each.inode) == file.key:
                    yield each

    def _of(self, process: int) -> Iterator[Region]:
        with suppress(OSError):  # it has just ended
            for each in regions(process) if self._inodes else ():
                is_copy = each.path.startswith(_ANONYMOUS) or self._is_served(each.path)
                if re.fullmatch("r..s", each.access) and is_copy and not is_exchanged(each.path):
                    yield each
