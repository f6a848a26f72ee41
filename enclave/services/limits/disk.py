"""Watches what a run adds to its scratch and writable folders, in bytes and in files.

An ordinary user can set no quota on a host's folder, so this samples. Asking a file system how
much room it has is cheap, and is done often. Scanning the folders is slow, so it is done only now
and then, or when the file system has lost enough room for the run to be at its limit.
"""

import asyncio
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Literal, NamedTuple

from attest.base.files import opened
from enclave.config import Limits
from enclave.jail import defaults
from enclave.jail.limits import DEFAULT_SAMPLE_SECONDS, SAMPLE_SECONDS
from enclave.jail.running import Jail
from enclave.services.limits.scan import Scan

SCAN_SECONDS = 2.0  # the usual pause between scans, which short runs work up to
SCAN_BUDGET = 2.0  # seconds of CPU, beyond what the folders' first contents take
FIRST_SCAN_BUDGET = 0.25  # under the defaults; fuller folders are not scanned at all
RESERVE = 2**30  # a file system is nearly full below this, and below a tenth of its first room

_IDLE_RATIO = 100  # routine scans get a hundredth of a CPU
_QUICK_SECONDS = 0.02
_LEAST_DEFAULT = 2**20


class Amount(NamedTuple):
    """A use of disk, in bytes and in number of files."""

    bytes: int = 0
    files: int = 0

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self.bytes + other.bytes, self.files + other.files)

    def above(self, other: "Amount") -> "Amount":
        return Amount(max(0, self.bytes - other.bytes), max(0, self.files - other.files))

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(max(self.bytes, other.bytes), max(self.files, other.files))


class _Reading(NamedTuple):
    added: Amount  # to the writable folders, by the run
    used: Amount  # of their file systems at that moment, by anyone


class DiskWatch:
    """Made when a run is given its order, so that a pool's earlier runs do not count against it."""

    def __init__(self, chosen: Limits, jail: Jail, held: ExitStack) -> None:
        def hold(path: str) -> int:  # open, so that the last scan can come after the jail's end
            return held.enter_context(opened(f".{path}", os.O_PATH | os.O_NOFOLLOW, jail.root))

        self._chosen, self._jail = chosen, jail
        self._exact = bool(chosen.disk or chosen.files)
        self._scratch = [hold(path) for path in jail.scratch]
        self._folders = {m.target: hold(m.target) for m in jail.spec.mounts if m.writable}
        self._systems = [*{os.fstat(each).st_dev: each for each in self._folders.values()}.values()]
        self._abandon = threading.Event()
        held.callback(self._abandon.set)
        # Not the loop's shared threads, which a few runs with crowded folders could keep busy.
        self._thread = ThreadPoolExecutor(1, "scan")
        held.callback(self._thread.shutdown, wait=False)
        self._room = [os.statvfs(each) for each in self._systems]
        self._first = self._certain = self._latest = _Reading(Amount(), _used(self._systems))
        self._baseline: Scan | None = None
        self._cost = 0.0
        self.interval = SAMPLE_SECONDS if self._exact else DEFAULT_SAMPLE_SECONDS
        halves = (max(_LEAST_DEFAULT, room.f_bavail * room.f_frsize // 2) for room in self._room)
        default_bytes = min(halves, default=sum(jail.scratch.values()))
        default_files = min([defaults.FILES, *(r.f_favail // 2 for r in self._room if r.f_favail)])
        self.limit = Amount(chosen.disk or default_bytes, chosen.files or default_files)
        self.peak = Amount()
        self.peak_open_files: int | None = None
        self.peak_threads: int | None = None
        self.filled: set[str] = set()  # the scratch folders that were seen full
        self.reached: Literal["disk", "files"] | None = None

    async def prepare(self) -> None:
        """Note what is there already. Only a limit that the manifest sets is worth a wait."""
        if self._exact or not self._folders:
            baseline = await self._take_baseline()
            if self._chosen.disk:
                self._jail.cap_file_size(self._chosen.disk + baseline.largest)

    async def watch(self) -> None:
        """Return once a limit is reached."""
        await self._take_baseline()
        pause, due = SAMPLE_SECONDS, 0.0
        while not self.reached:
            await asyncio.sleep(self.interval)
            if time.monotonic() >= due or self._exceeded(self._at_most(self._latest)):
                await self._scan(self._jail.root)
                pause = min(2 * pause, SCAN_SECONDS)
                due = time.monotonic() + max(pause, _IDLE_RATIO * self._cost)
            self._judge()

    async def conclude(self) -> None:
        """Scan once more, because a run may fill a folder and exit between two samples."""
        if self._baseline and self._folders and (self._exact or self._cost < _QUICK_SECONDS):
            await self._scan(None)
        self._judge()

    async def _take_baseline(self) -> Scan:
        if self._baseline is None:
            scan = Scan(float("inf") if self._exact else FIRST_SCAN_BUDGET, self._abandon)
            if self._folders:
                await asyncio.wrap_future(self._thread.submit(scan.take, self._folders, None))
            if scan.gave_up:
                self._folders, scan = {}, Scan(0, self._abandon)
            self._baseline, self._cost = scan, scan.cost
        return self._baseline

    async def _scan(self, root: int | None) -> None:
        baseline, before = await self._take_baseline(), _used(self._systems)
        scan = Scan(SCAN_BUDGET + 4 * baseline.cost, self._abandon)
        await asyncio.wrap_future(self._thread.submit(scan.take, self._folders, root))
        self._cost = scan.cost
        if scan.open_files:
            self.peak_open_files = max(self.peak_open_files or 0, scan.open_files)
        if scan.threads:
            self.peak_threads = max(self.peak_threads or 0, scan.threads)
        # Both, because a run can make holes, and can fill the holes that it found.
        grown = max(scan.apparent - baseline.apparent, scan.allocated - baseline.allocated)
        added = Amount(grown, scan.files - baseline.files).at_least(Amount())
        if scan.complete:
            self._certain = _Reading(added, before)
        elif self._folders:  # assume that it hides all that the file systems have lost since
            added = added.at_least(self._at_most(self._certain))
        if self._nearly_full():
            added = added.at_least(self._at_most(self._first))
        self._latest = _Reading(added, before)

    def _at_most(self, since: _Reading) -> Amount:
        return since.added.plus(_used(self._systems).above(since.used))

    def _nearly_full(self) -> bool:
        """The last resort, in case the agent holds a file in a way that no scan sees."""
        return any(
            os.statvfs(each).f_bavail < min(RESERVE // first.f_frsize, first.f_bavail // 10)
            for each, first in zip(self._systems, self._room, strict=True)
        )

    def _judge(self) -> None:
        self.peak = self.peak.at_least(self._latest.added.plus(_used(self._scratch)))
        for path, folder in zip(self._jail.scratch, self._scratch, strict=True):
            if not os.statvfs(folder).f_bavail:
                self.filled.add(path)
        self.reached = self.reached or self._exceeded(self._latest.added)

    def _exceeded(self, added: Amount) -> Literal["disk", "files"] | None:
        total = added.plus(_used(self._scratch))
        # The default is a share of the host's disk, of which scratch takes nothing.
        if (total if self._chosen.disk else added).bytes >= self.limit.bytes:
            return "disk"
        return "files" if total.files > self.limit.files else None


def _used(systems: Iterable[int]) -> Amount:
    total = Amount()
    for room in map(os.statvfs, systems):
        blocks, inodes = room.f_blocks - room.f_bfree, room.f_files - room.f_ffree
        total = total.plus(Amount(blocks * room.f_frsize, max(0, inodes - 1)))  # less its root
    return total
