"""System calls that the standard library lacks."""

import ctypes
import os

_NUMBERS = {
    "mount": 165,
    "unshare": 272,
    "setns": 308,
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
