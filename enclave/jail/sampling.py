"""Looks at a jail's processes through its own /proc."""

import os
import re
from pathlib import Path

IN_FLIGHT = re.compile(rb"^scm_fds:\s*[1-9]", re.MULTILINE)  # in a socket's fdinfo

_GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def processes_in_use(root: int, limit: int) -> int:
    """Threads count too, as they do in a control group. `root` is the jail's root folder."""
    processes = jailed_processes(root)
    if len(processes) > limit:
        return len(processes)  # a fork loop must not wait for an exact answer
    return sum(len(threads_of(process)) for process in processes)


def live_processes(root: int) -> dict[str, int]:
    """The number of threads in each process that still has its memory."""
    threads = {process: threads_of(process) for process in jailed_processes(root)}
    return {each: len(own) for each, own in threads.items() if not all(map(has_exited, own))}


def jail_proc(root: int) -> str:
    """The path of the jail's own /proc, from a descriptor of its root folder."""
    return f"/proc/self/fd/{root}/proc"


def read_mounts(root: int) -> bytes:
    """The jail's mountinfo."""
    return Path(f"{jail_proc(root)}/1/mountinfo").read_bytes()


def jailed_processes(root: int) -> list[str]:
    """The folder in /proc of each but process 1."""
    proc = jail_proc(root)
    return [f"{proc}/{name}" for name in os.listdir(proc) if name.isdigit() and name != "1"]


def threads_of(process: str) -> list[str]:
    """The folder in /proc of each of a process's threads."""
    try:
        return [f"{process}/task/{name}" for name in os.listdir(f"{process}/task")]
    except _GONE_OR_HIDDEN:
        return []


def read_proc(path: str) -> bytes:
    """A file of /proc, or nothing if its process is gone or hidden."""
    try:
        return Path(path).read_bytes()
    except _GONE_OR_HIDDEN:
        return b""


def has_exited(thread: str) -> bool:
    """Whether a thread has no memory left. The kernel may hide a zombie's /proc folder."""
    try:
        return Path(f"{thread}/statm").read_bytes().startswith(b"0 ")
    except OSError:
        return True


def read_sizes(path: str, *fields: str) -> int:
    """The sum, in bytes, of the named fields of a file such as /proc/meminfo."""
    pattern = rf"(?m)^(?:{'|'.join(fields)}):\s+(\d+) kB$".encode()
    return 1024 * sum(map(int, re.findall(pattern, read_proc(path))))
