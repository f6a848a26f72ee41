"""Sizes what is in a run's writable folders, and what it has deleted there but still holds.

The agent arranges all of this, and changes it meanwhile. So no link is followed, nothing but a
folder is opened, the work is bounded, and a scan that cannot size something is marked incomplete.
"""

import errno
import os
import re
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from attest.base.files import opened
from enclave.jail.sampling import IN_FLIGHT, has_exited, jailed_processes, read_maps, threads_of

MAX_DEPTH = 64

_GONE = (errno.ENOENT, errno.ESRCH, errno.ENOTDIR, errno.ELOOP)
_DELETED_MAPPING = re.compile(rb"^(?:\S+ ){4}(\d+) +(/.*) \(deleted\)$", re.MULTILINE)


class _OutOfTime(Exception):
    pass


class Scan:
    """One scan, made by `take`. It gives up after `budget` seconds of CPU, or upon `abandon`."""

    def __init__(self, budget: float, abandon: threading.Event) -> None:
        self.allocated = 0  # bytes in blocks
        self.apparent = 0  # the same, with the holes of sparse files
        self.files = 0  # names of every kind
        self.largest = 0
        self.open_files = 0  # of the process that has the most
        self.threads = 0  # of all processes
        self.complete = True  # False if the run has something that could not be sized
        self.gave_up = False
        self.cost = 0.0  # seconds of CPU
        self._budget, self._abandon = budget, abandon
        self._began = 0.0
        self._counted: set[tuple[int, int]] = set()
        self._held: set[int] = set()

    def take(self, folders: Mapping[str, int], root: int | None) -> None:
        """`folders` are open, by their path in the jail. With its `root`, processes count too."""
        self._began = time.thread_time()
        try:
            for folder in folders.values():
                with self._attempt():
                    self._walk(folder, ".", 0)
            if root is not None:
                with self._attempt():
                    self._search_processes(root, tuple(f"{path}/" for path in folders))
        except _OutOfTime:
            self.complete, self.gave_up = False, True
        self._counted.clear()
        self.cost = time.thread_time() - self._began

    def _walk(self, parent: int, name: str, depth: int) -> None:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        with opened(name, flags, parent) as folder, os.scandir(folder) as entries:
            for entry in entries:
                with self._attempt():
                    self._visit(folder, entry, depth)

    def _visit(self, folder: int, entry: os.DirEntry[str], depth: int) -> None:
        found = entry.stat(follow_symlinks=False)
        self.files += 1
        if not (self._add(found) and stat.S_ISDIR(found.st_mode)):
            return
        if depth == MAX_DEPTH:
            self.complete = False
        # Another user's closed folder, such as lost+found, is closed to the agent as well.
        elif found.st_uid == os.geteuid() or os.access(entry.name, os.X_OK, dir_fd=folder):
            self._walk(folder, entry.name, depth + 1)

    def _add(self, found: os.stat_result) -> bool:
        """Count a file once, by however many names or descriptors it is reached."""
        if (found.st_dev, found.st_ino) in self._counted:
            return False
        self._counted.add((found.st_dev, found.st_ino))
        self.allocated += 512 * found.st_blocks
        self.apparent += max(512 * found.st_blocks, found.st_size)
        self.largest = max(self.largest, found.st_size)
        return True

    def _search_processes(self, root: int, folders: tuple[str, ...]) -> None:
        mapped: set[int] = set()
        for process in jailed_processes(root):
            # A thread can have descriptors of its own, and can outlive the first thread.
            threads = threads_of(process)
            self.threads += len(threads)
            for thread in threads if folders else threads[:1]:
                with self._attempt(thread):
                    self._search_descriptors(thread, folders)
            with self._attempt():
                mapped.update(_deleted_but_mapped(threads if folders else (), folders))
        self.complete &= mapped <= self._held

    def _search_descriptors(self, thread: str, folders: tuple[str, ...]) -> None:
        numbers = os.listdir(f"{thread}/fd")
        self.open_files = max(self.open_files, len(numbers))
        for number in numbers if folders else ():
            with self._attempt(thread):
                target = os.readlink(f"{thread}/fd/{number}")
                if target.startswith(folders) and target.endswith(" (deleted)"):
                    found = os.stat(f"{thread}/fd/{number}")
                    self.files += self._add(found)
                    self._held.add(found.st_ino)
                elif target.startswith("socket:"):  # descriptors can be parked in its queue
                    about = Path(f"{thread}/fdinfo/{number}").read_bytes()
                    self.complete &= not IN_FLIGHT.search(about)

    @contextmanager
    def _attempt(self, thread: str | None = None) -> Iterator[None]:
        if self._abandon.is_set() or time.thread_time() - self._began > self._budget:
            raise _OutOfTime
        try:
            yield
        except OSError as error:
            if error.errno not in _GONE and not (thread and has_exited(thread)):
                self.complete = False


def _deleted_but_mapped(threads: Iterable[str], folders: tuple[str, ...]) -> list[int]:
    """A mapping keeps all of a file, and shows only its inode."""
    maps = next(filter(None, map(read_maps, threads)), b"")
    found = _DELETED_MAPPING.findall(maps)
    return [int(inode) for inode, path in found if os.fsdecode(path).startswith(folders)]
