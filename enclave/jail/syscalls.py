"""The system calls that a jailed program may make, and why, and their filter.

Any other fails with ENOSYS, as on an older kernel, so libraries take their fall-backs. That is how
`clone3` and `openat2` are handled: a filter cannot see their arguments.
"""

import ctypes
import errno
import functools
import os
import socket
import stat
import termios
from collections.abc import Iterator

import msgspec

from attest.base.memfd import memfd_create
from attest.errors import Unavailable

_PLAIN = {
    "Descriptors": """read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2
        lseek close close_range dup dup2 dup3 flock pipe pipe2 sendfile copy_file_range
        fsync fdatasync sync_file_range fadvise64 readahead ftruncate memfd_create""",
    "Files, which the mounts confine": """stat fstat lstat newfstatat statx statfs fstatfs access
        faccessat faccessat2 getdents getdents64 getcwd chdir fchdir mkdir mkdirat rmdir rename
        renameat link linkat unlink unlinkat symlink symlinkat readlink readlinkat truncate umask
        utime utimes utimensat futimesat chown fchown lchown fchownat
        getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
        inotify_init inotify_init1 inotify_add_watch inotify_rm_watch""",
    "Memory": """brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock
        mlockall munlockall membarrier pkey_alloc pkey_free pkey_mprotect""",
    "Processes and threads": """fork vfork execve execveat exit exit_group wait4 waitid getpid
        getppid gettid getpgid getpgrp setpgid getsid setsid pidfd_open arch_prctl set_tid_address
        set_robust_list rseq futex futex_waitv getrlimit setrlimit getrusage times""",
    "Scheduling": """sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_getattr
        sched_get_priority_max sched_get_priority_min sched_rr_get_interval getpriority getcpu""",
    "Identity, of which the namespace maps just one": """getuid geteuid getgid getegid getresuid
        getresgid getgroups setuid setgid setreuid setregid setresuid setresgid setgroups capget""",
    "Signals, which the PID namespace confines": """kill tkill tgkill pidfd_send_signal
        rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait
        rt_sigqueueinfo rt_tgsigqueueinfo sigaltstack signalfd signalfd4 pause restart_syscall""",
    "Clocks and timers": """time gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep
        alarm getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun
        timer_delete timerfd_create timerfd_settime timerfd_gettime""",
    "Event loops": """select pselect6 poll ppoll epoll_create epoll_create1 epoll_ctl epoll_wait
        epoll_pwait epoll_pwait2 eventfd eventfd2""",
    "Sockets, which the network namespace confines": """bind listen accept accept4 connect
        shutdown getsockname getpeername getsockopt setsockopt sendto recvfrom sendmsg recvmsg
        sendmmsg recvmmsg""",
    "System V memory and semaphores, for numerical libraries": """shmget shmat shmdt shmctl semget
        semop semtimedop semctl""",
    "Facts about the machine": "uname sysinfo getrandom",
    "Further confinement, as Gramine and our process 1 add": """prctl seccomp
        landlock_create_ruleset landlock_add_rule landlock_restrict_self""",
}

# A program learns more from "not permitted" than from "not implemented".
_FORBIDDEN = """unshare setns mount umount2 pivot_root chroot ptrace process_vm_readv
    process_vm_writev pidfd_getfd bpf perf_event_open userfaultfd keyctl add_key request_key"""

# Extended attributes hold access lists, and file capabilities. `shutil.copy2` expects this errno.
# `fallocate` takes a whole disk between two samples, and can pass RLIMIT_FSIZE. On this errno,
# `posix_fallocate` writes the blocks instead.
_UNSUPPORTED = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"

# A lease on a file makes every other process's `open` wait, for 45 s: another run's of the same
# bundle, and the runner's. So of Linux's own `fcntl` commands, from 1024 up, only these:
_F_SETLEASE = 1024
_FILE_COMMANDS = (
    *(1030, 1031, 1032),  # F_DUPFD_CLOEXEC, F_SETPIPE_SZ, F_GETPIPE_SZ
    *(1033, 1034),  # F_ADD_SEALS and F_GET_SEALS, which some builds of Python do not name
)

# Without TIOCSTI and TIOCLINUX, which type on the user's terminal, and TIOCSETD.
_TERMINAL_REQUESTS = """TCGETS TCSETS TCSETSW TCSETSF TCSBRK TCXONC TCFLSH TIOCGWINSZ TIOCSWINSZ
    TIOCGPGRP TIOCSPGRP TIOCSCTTY TIOCNOTTY TIOCOUTQ TIOCPKT FIONREAD FIONBIO FIOASYNC FIOCLEX
    FIONCLEX"""
_OTHER_REQUESTS = (
    *(0x802C542A, 0x402C542B, 0x402C542C, 0x402C542D),  # TCGETS2 and the three TCSETS2
    *(0x80045430, 0x40045431, 0x5441),  # openpty: TIOCGPTN, TIOCSPTLCK, TIOCGPTPEER
    *(0x8910, 0x8912, 0x8913, 0x8915, 0x891B, 0x8921, 0x8927, 0x8933),  # SIOCGIF*: read interfaces
)
_FICLONE = 0x40049409  # `Path.copy` tries it first, and copies only after a file system's errno
_SGX_REQUESTS = (0xFF00, 0xA400)  # a mask and a value: all that /dev/sgx_enclave takes
_HYPERVISOR_REQUESTS = ((0xFF00, 0xAE00), (0xFFFF, 0x5300))  # and /dev/kvm, and /dev/sev

_INT = 0xFFFFFFFF  # the kernel ignores the upper half of an int, so we must too
_WORD = 2**64 - 1
_NEW_NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
_CREATES = (0o100, 0o20000000)  # O_CREAT and O_TMPFILE
_SET_ID = (stat.S_ISUID, stat.S_ISGID)
_RENAME_WHITEOUT = 4

# libseccomp's
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_OTHER_ARCHITECTURES = 2  # the attribute that says what 32-bit and x32 calls get
_MASKED_EQUAL = 7
_LAYOUT, _BINARY_TREE = 8, 2


class Rule(msgspec.Struct, frozen=True):
    """Applies when, for each (index, mask, value) of `where`, `argument[index] & mask == value`."""

    name: str
    where: tuple[tuple[int, int, int], ...] = ()
    error: int = 0  # 0 allows the call


def rules(*, pinned: bool, hypervisor: bool = False) -> Iterator[Rule]:
    """`pinned` means that a set of CPUs stands in for a limit, so the program must keep to it."""
    yield from (Rule(name) for names in _PLAIN.values() for name in names.split())
    yield from (Rule(name, error=errno.EPERM) for name in _FORBIDDEN.split())
    yield from (Rule(name, error=errno.ENOTSUP) for name in _UNSUPPORTED.split())
    # qemu frees a confidential VM's private pages with it, and has no disk to write to.
    yield Rule("fallocate", error=0 if hypervisor else errno.ENOTSUP)
    yield Rule("sched_setaffinity", error=errno.EPERM if pinned else 0)
    yield from _process_rules()
    yield from _file_rules()
    yield Rule("fcntl", ((1, _INT & -_F_SETLEASE, 0),))
    yield from (Rule("fcntl", ((1, _INT, command),)) for command in _FILE_COMMANDS)
    yield from _socket_rules()
    requests = [getattr(termios, name) for name in _TERMINAL_REQUESTS.split()]
    yield from (Rule("ioctl", ((1, _INT, each),)) for each in (*requests, *_OTHER_REQUESTS))
    yield Rule("ioctl", ((1, *_SGX_REQUESTS),))
    yield from (Rule("ioctl", ((1, *each),)) for each in _HYPERVISOR_REQUESTS if hypervisor)
    yield Rule("ioctl", ((1, _INT, _FICLONE),), errno.ENOTSUP)


def _process_rules() -> Iterator[Rule]:
    yield from _without_bits("clone", 0, _NEW_NAMESPACES)
    # A process may change its own limits and priority, and not those of process 1.
    yield Rule("prlimit64", ((0, _INT, 0),))
    yield Rule("prlimit64", ((2, _WORD, 0),))
    yield Rule("setpriority", ((0, _INT, 0), (1, _INT, 0)))
    # Ask, or switch address randomisation on or off, as Gramine does.
    yield from (Rule("personality", ((0, _INT, each),)) for each in (_INT, 0, 0x40000))


def _file_rules() -> Iterator[Rule]:
    """Leave nothing in a writable folder that is set-id or a device on the host."""
    for name, mode in (("chmod", 1), ("fchmod", 1), ("fchmodat", 2), ("creat", 1)):
        yield from _without_bits(name, mode, _SET_ID)
    for name, flags in (("open", 1), ("openat", 2)):
        yield Rule(name, ((flags, sum(_CREATES), 0),))  # then the mode is unused
        yield Rule(name, ((flags + 1, sum(_SET_ID), 0),))
    for name, mode in (("mknod", 1), ("mknodat", 2)):
        for kind in (0, stat.S_IFREG, stat.S_IFIFO):
            yield Rule(name, ((mode, 0o170000 | sum(_SET_ID), kind),))
    yield from _without_bits("renameat2", 4, (_RENAME_WHITEOUT,))


def _socket_rules() -> Iterator[Rule]:
    """Unix, TCP and UDP, and the routing socket that getaddrinfo reads."""
    yield Rule("socket", ((0, _INT, socket.AF_UNIX),))
    yield Rule("socketpair", ((0, _INT, socket.AF_UNIX),))
    yield Rule("socket", ((0, _INT, socket.AF_NETLINK), (2, _INT, socket.NETLINK_ROUTE)))
    kinds = {socket.SOCK_STREAM: socket.IPPROTO_TCP, socket.SOCK_DGRAM: socket.IPPROTO_UDP}
    for family in (socket.AF_INET, socket.AF_INET6):
        for kind, usual in kinds.items():
            for protocol in (0, usual):
                yield Rule("socket", ((0, _INT, family), (1, 0xF, kind), (2, _INT, protocol)))


def _without_bits(name: str, index: int, bits: tuple[int, ...]) -> Iterator[Rule]:
    yield Rule(name, ((index, sum(bits), 0),))
    yield from (Rule(name, ((index, bit, bit),), errno.EPERM) for bit in bits)


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("index", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@functools.cache
def compile_filter(*, pinned: bool, hypervisor: bool = False) -> bytes:
    """A BPF program for x86-64. It refuses with errors and never kills, as Gramine needs."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise Unavailable(
            "libseccomp is not installed, so the jail cannot filter system calls.",
            "Install it: sudo apt-get install libseccomp2",
        ) from None
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ERRNO | errno.ENOSYS))
    try:
        _check(library.seccomp_attr_set(context, _OTHER_ARCHITECTURES, _ERRNO | errno.ENOSYS))
        _check(library.seccomp_attr_set(context, _LAYOUT, _BINARY_TREE))
        for rule in rules(pinned=pinned, hypervisor=hypervisor):
            number = library.seccomp_syscall_resolve_name(rule.name.encode())
            if number < 0:
                continue  # newer than this libseccomp, so it stays denied
            where = [_Comparison(index, _MASKED_EQUAL, *test) for index, *test in rule.where]
            action = _ERRNO | rule.error if rule.error else _ALLOW
            array = (_Comparison * len(where))(*where)
            _check(library.seccomp_rule_add_array(context, action, number, len(where), array))
        with open(memfd_create("seccomp"), "rb") as exported:
            _check(library.seccomp_export_bpf(context, exported.fileno()))
            exported.seek(0)
            return exported.read()
    finally:
        library.seccomp_release(context)


def _check(result: int) -> None:
    if result < 0:
        raise Unavailable(
            f"libseccomp could not build the jail's filter: {os.strerror(-result)}.",
            "Install libseccomp 2.5 or later.",
        )
