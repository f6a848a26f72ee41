"""System calls that the standard library lacks, in every build of Python or in some.

A build has only the calls that the headers of its build machine had. conda-forge's has no pidfds.
"""

import ctypes
import os

_NUMBERS = {
    "capset": 126,
    "mount": 165,
    "unshare": 272,
    "setns": 308,
    "pidfd_send_signal": 424,
    "pidfd_open": 434,
    "openat2": 437,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
}
_syscall = ctypes.CDLL(None, use_errno=True).syscall


def system_call(name: str, *arguments: int | bytes | None) -> int:
    """Make the call and return its result, or raise OSError."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = _syscall(ctypes.c_long(_NUMBERS[name]), *words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def pidfd_open(pid: int) -> int:
    """A descriptor that names this process for good, and is readable once it has ended."""
    return system_call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    """Signal that process, and never another that has since been given its id."""
    system_call("pidfd_send_signal", pidfd, number, None, 0)


def drop_capabilities() -> None:
    """Of this thread alone, and for good. Root then has no rights to other users' files."""
    version_3 = (0x20080522).to_bytes(8, "little")
    system_call("capset", version_3, bytes(24))
