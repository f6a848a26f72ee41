"""The agent's processes on Linux: stopping them all for a moment, and what they hold open."""

import os
import signal
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from enclave.guest.failures import Outage

Inode = tuple[int, int]  # with its device first

_ATTEMPTS = 5
_STOP_SECONDS = 2.0  # for each attempt
_POLL_SECONDS = 0.0002
_STOPPED, _STILL = b"T", (b"T", b"t", b"Z", b"X")  # "t" is for a traced thread, as in a rehearsal
_GONE = (FileNotFoundError, ProcessLookupError)


def others() -> list[int]:
    """Every process in the jail but its first and the supervisor."""
    return [int(n) for n in os.listdir("/proc") if n.isdigit() and int(n) not in (1, os.getpid())]


def while_paused(work: Callable[[], object], processes: Callable[[], list[int]] = others) -> None:
    """Call `work` with the processes stopped, and again if one of them ran after all."""
    for _ in range(_ATTEMPTS):
        stopped: list[int] = []
        try:
            if not _stop(processes, stopped):
                continue
            for _ in range(_ATTEMPTS):
                before = {pid: _threads(pid) for pid in processes()}
                work()
                after = {pid: _threads(pid) for pid in processes()}
                if before == after and all(map(_is_still, after.values())):
                    return
        finally:
            for pid in reversed(stopped):  # children first, so that no parent finds one stopped
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
    raise Outage("checkpoint-busy", "The agent's processes did not stop for a checkpoint.")


def _stop(processes: Callable[[], list[int]], stopped: list[int]) -> bool:
    """Parents first, because one that is in `vfork` cannot stop before its child has run."""
    deadline, done = time.monotonic() + _STOP_SECONDS, set[int]()
    while left := {pid: _parent(pid) for pid in processes() if pid not in done}:
        level = [pid for pid, parent in left.items() if parent not in left]
        for pid in level:
            # One that the agent has stopped must stay so.
            if any(state != _STOPPED for state, *_ in _threads(pid).values()):
                stopped.append(pid)
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
        while not all(_is_still(_threads(pid)) for pid in level):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        done.update(level)
    return True


def _parent(pid: int) -> int:
    with suppress(*_GONE):
        return int(_read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[1])
    return 0


def _threads(pid: int) -> dict[str, list[bytes]]:
    """Each one's state, and its counts of context switches, which grow if it runs."""
    found = {}
    with suppress(*_GONE):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(*_GONE):
                lines = _read(f"/proc/{pid}/task/{thread}/status").split(b"\n")
                wanted = (b"State:", b"voluntary_ctxt", b"nonvoluntary_ctxt")
                found[thread] = [line.split()[1] for line in lines if line.startswith(wanted)]
    return found


def _is_still(threads: dict[str, list[bytes]]) -> bool:
    return all(state in _STILL for state, *_ in threads.values())


def mappable(processes: Collection[int], devices: Collection[int]) -> dict[Inode, bool] | None:
    """The files that could be changed through memory, and whether each is mapped for writing.

    That is None if a process hides what it holds.
    """
    found: dict[Inode, bool] = {}
    try:
        for pid in processes:
            with suppress(*_GONE):
                # The first thread may have ended, and then it shows nothing.
                task = f"/proc/{pid}/task/{os.listdir(f'/proc/{pid}/task')[-1]}"
                if _read(f"{task}/maps"):  # or else the whole process has
                    for inode, writable in (*_open(task), *_mapped(task)):
                        if inode[0] in devices:
                            found[inode] = writable or found.get(inode, False)
    except (PermissionError, IndexError):
        return None
    return found


def _open(task: str) -> Iterator[tuple[Inode, bool]]:
    both = stat.S_IRUSR | stat.S_IWUSR  # a mapping needs a descriptor that reads and writes
    for number in os.listdir(f"{task}/fd"):
        with suppress(*_GONE):
            file = os.stat(link := f"{task}/fd/{number}")
            if stat.S_ISREG(file.st_mode) and os.lstat(link).st_mode & both == both:
                yield (file.st_dev, file.st_ino), False


def _mapped(task: str) -> Iterator[tuple[Inode, bool]]:
    for line in _read(f"{task}/maps").split(b"\n")[:-1]:
        _, access, _, device, inode = line.split(maxsplit=5)[:5]
        if access.endswith(b"s"):
            major, minor = (int(part, 16) for part in device.split(b":"))
            yield (os.makedev(major, minor), int(inode)), b"w" in access


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
