"""Counts a jail's memory and processes through its own /proc, where no control group does."""

import os
import re
from collections.abc import Iterable

__all__ = ["memory_in_use", "processes_in_use"]

_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB$", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+) kB$", re.MULTILINE)
_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def processes_in_use(root: int, limit: int) -> int:
    """Threads count too, as they do in a control group. `root` is the jail's root folder."""
    processes = _processes(root)
    if len(processes) > limit:
        return len(processes)  # a fork loop must not wait for an exact answer
    return sum(len(_threads(process)) for process in processes)


def memory_in_use(root: int, scratch: Iterable[str], limit: int) -> int:
    """Bytes held by the processes and the scratch folders."""
    folders = [os.statvfs(f"/proc/self/fd/{root}{path}") for path in scratch]
    in_files = sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in folders)
    resident = {process: _resident(process) for process in _processes(root)}
    if (rough := in_files + sum(resident.values())) <= limit:
        return rough
    # That counted a page once for each fork that shares it. The exact figure costs far more.
    return in_files + sum(
        _total(f"{process}/smaps_rollup", _PROPORTIONAL) or _resident(process)
        for process in resident
    )


def _processes(root: int) -> list[str]:
    proc = f"/proc/self/fd/{root}/proc"
    return [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit() and name != "1"]


def _threads(process: str) -> list[str]:
    try:
        return os.listdir(f"{process}/task")
    except _GONE_OR_HIDDEN:
        return []


def _resident(process: str) -> int:
    """Any thread can speak for the process, and the first may have exited."""
    sizes = (_total(f"{process}/task/{each}/status", _RESIDENT) for each in _threads(process))
    return next(filter(None, sizes), 0)


def _total(path: str, fields: re.Pattern[bytes]) -> int:
    try:
        with open(path, "rb") as file:
            return 1024 * sum(int(size) for size in fields.findall(file.read()))
    except _GONE_OR_HIDDEN:
        return 0
