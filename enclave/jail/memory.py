"""Samples a jail's memory, where no control group counts it."""

import os
import re
from collections.abc import Iterable

__all__ = ["memory_in_use"]

_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB$", re.MULTILINE)
_PROPORTIONAL = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+) kB$", re.MULTILINE)


def memory_in_use(root: int, scratch: Iterable[str], limit: int) -> int:
    """Bytes held by the processes and the scratch folders of the jail whose root is `root`."""
    proc = f"/proc/self/fd/{root}/proc"
    folders = [os.statvfs(f"/proc/self/fd/{root}{path}") for path in scratch]
    in_files = sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in folders)
    resident = {pid: _resident(f"{proc}/{pid}") for pid in os.listdir(proc) if pid.isdigit()}
    if (rough := in_files + sum(resident.values())) <= limit:
        return rough
    # That counted a page once for each fork that shares it. The exact figure costs far more.
    return in_files + sum(
        _total(f"{proc}/{pid}/smaps_rollup", _PROPORTIONAL) or size
        for pid, size in resident.items()
        if size
    )


def _resident(process: str) -> int:
    """Any thread can speak for the process, and the first may have exited."""
    try:
        sizes = (
            _total(f"{process}/task/{t}/status", _RESIDENT) for t in os.listdir(f"{process}/task")
        )
        return next(filter(None, sizes), 0)
    except OSError:
        return 0


def _total(path: str, fields: re.Pattern[bytes]) -> int:
    try:
        with open(path, "rb") as file:
            return 1024 * sum(int(size) for size in fields.findall(file.read()))
    except OSError:
        return 0  # it has exited, or hides its map
