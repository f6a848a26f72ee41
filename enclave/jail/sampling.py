"""Counts a jail's memory and processes through its own /proc, where no control group does."""

import os
import re
from collections.abc import Iterable

__all__ = [
    "jail_proc",
    "jailed_processes",
    "memory_in_use",
    "processes_in_use",
    "read_mounts",
    "threads_of",
]

_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB$", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+) kB$", re.MULTILINE)
_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def processes_in_use(root: int, limit: int) -> int:
    """Threads count too, as they do in a control group. `root` is the jail's root folder."""
    processes = jailed_processes(root)
    if len(processes) > limit:
        return len(processes)  # a fork loop must not wait for an exact answer
    return sum(len(threads_of(process)) for process in processes)


def memory_in_use(root: int, scratch: Iterable[str], limit: int) -> int:
    """Bytes held by the processes and the scratch folders."""
    folders = [os.statvfs(f"/proc/self/fd/{root}{path}") for path in scratch]
    in_files = sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in folders)
    resident = {process: _resident(process) for process in jailed_processes(root)}
    if (rough := in_files + sum(resident.values())) <= limit:
        return rough
    # That counted a page once for each fork that shares it. The exact figure costs far more.
    return in_files + sum(
        _total(f"{process}/smaps_rollup", _PROPORTIONAL) or _resident(process)
        for process in resident
    )


def jail_proc(root: int) -> str:
    return f"/proc/self/fd/{root}/proc"


def read_mounts(root: int) -> bytes:
    with open(f"{jail_proc(root)}/1/mountinfo", "rb") as file:
        return file.read()


def jailed_processes(root: int) -> list[str]:
    """The folder in /proc of each but process 1."""
    proc = jail_proc(root)
    return [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit() and name != "1"]


def threads_of(process: str) -> list[str]:
    try:
        return [f"{process}/task/{name}" for name in os.listdir(f"{process}/task")]
    except _GONE_OR_HIDDEN:
        return []


def _resident(process: str) -> int:
    """Any thread can speak for the process, and the first may have exited."""
    sizes = (_total(f"{each}/status", _RESIDENT) for each in threads_of(process))
    return next(filter(None, sizes), 0)


def _total(path: str, fields: re.Pattern[bytes]) -> int:
    try:
        with open(path, "rb") as file:
            return 1024 * sum(int(size) for size in fields.findall(file.read()))
    except _GONE_OR_HIDDEN:
        return 0
