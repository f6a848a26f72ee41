"""The system calls at which a rehearsal stops the agent, and the filter that does it."""

import ctypes
import errno
import fcntl
import functools
import mmap
import signal
import socket
import struct
import time
from collections.abc import Iterable

from enclave.guest.shim.differences import DIFFERENCES

# The jail allows these, and neither Gramine nor the shim has them. A test compares this with the
# real thing. `rseq` is left out: glibc has already registered it, and aborts if a thread cannot.
LACKING = """capget epoll_pwait2 execveat faccessat2 futex_waitv futimesat inotify_add_watch
    inotify_rm_watch landlock_add_rule landlock_create_ruleset landlock_restrict_self membarrier
    mremap personality pidfd_open pidfd_send_signal pkey_alloc pkey_free pkey_mprotect prctl
    readahead rt_sigqueueinfo rt_tgsigqueueinfo sched_getattr seccomp semctl semop semtimedop shmat
    shmctl shmdt statx sync_file_range timer_create timer_delete timer_getoverrun timer_gettime
    timer_settime timerfd_gettime timerfd_settime utime utimes"""

# Those that fail whatever their arguments: for each, its row of the table and its errno.
ALWAYS_REFUSED = {
    **dict.fromkeys(LACKING.split(), ("optional_calls", errno.ENOSYS)),
    "copy_file_range": ("optional_calls", errno.EXDEV),
    **{call: (name, row.error) for name, row in DIFFERENCES.items() for call in row.system_calls},
}

# A call's name. With (index, mask, value), it counts only if `argument[index] & mask == value`.
Stop = str | tuple[str, int, int, int]
_INT, _NEGATIVE = 0xFFFFFFFF, 0x80000000
_SHARES_MEMORY = 0x100  # CLONE_VM, as of a thread or of `posix_spawn`
_PTY_NUMBER = 0x80045430  # TIOCGPTN

# Enough to see most of what would fail aloud. Programs seldom make these, so they are not slowed.
RARE: list[Stop] = [
    *(call for row in DIFFERENCES.values() for call in row.system_calls),
    *("execve", "link", "linkat", "symlink", "symlinkat", "mknod", "mknodat", "socketpair"),
    ("socket", 0, _INT, socket.AF_UNIX),
    ("sendmsg", 2, _INT, 0),  # network libraries pass MSG_NOSIGNAL, and descriptors come with none
    ("mmap", 3, mmap.MAP_SHARED, mmap.MAP_SHARED),
    *("fork", ("clone", 0, _SHARES_MEMORY, 0)),
]
ALL: list[Stop] = [
    *("read", "readv", "pread64", "write", "writev", "pwrite64", "lseek", "ftruncate", "sendfile"),
    *("sendto", "recvfrom", "sendmsg", "sendmmsg", "recvmsg", "shutdown", "poll", "epoll_ctl"),
    *("open", "openat", "mmap", "pipe", "pipe2", "flock", "rename", "renameat", "renameat2"),
    *("utimensat", "getrusage", "times", "socket", "bind", "connect", "accept", "accept4"),
    *ALWAYS_REFUSED,
    *RARE,
    *(("fcntl", 1, _INT, each) for each in (fcntl.F_SETLK, fcntl.F_SETLKW)),
    *(("setitimer", 0, _INT, each) for each in (signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)),
    ("ioctl", 1, _INT, _PTY_NUMBER),
    ("clock_gettime", 0, _INT, time.CLOCK_PROCESS_CPUTIME_ID),
    ("clock_gettime", 0, _INT, time.CLOCK_THREAD_CPUTIME_ID),
    ("clock_gettime", 0, _NEGATIVE, _NEGATIVE),  # that of another thread or process
]


@functools.cache
def number_of(name: str) -> int:
    """Negative if libseccomp is older than the call, which the jail then refuses itself."""
    return int(ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name(name.encode()))


def compile_filter(stops: Iterable[Stop]) -> tuple[bytes, dict[int, str]]:
    """Return a BPF program and its calls' names. The jail's filter refuses other architectures."""
    load, mask_with, if_equal, answer, allow, trace = 0x20, 0x54, 0x15, 0x06, 0x7FFF0000, 0x7FF00000
    steps, names = [], {}
    for stop in stops:
        name = stop if isinstance(stop, str) else stop[0]
        if (number := number_of(name)) < 0:
            continue
        names[number], then = name, [(answer, 0, 0, trace)]
        if not isinstance(stop, str):
            _, index, mask, value = stop
            then[:0] = (
                (load, 0, 0, 16 + 8 * index),
                (mask_with, 0, 0, mask),
                (if_equal, 0, 1, value),
            )
        steps += [(load, 0, 0, 0), (if_equal, 0, len(then), number), *then]
    steps.append((answer, 0, 0, allow))
    return b"".join(struct.pack("<HBBI", *step) for step in steps), names
