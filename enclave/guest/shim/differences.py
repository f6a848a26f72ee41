"""Everything that an agent can find failing or different under Gramine, in one table.

The shim's messages, the build's warnings and the table in docs/reference/gramine.md all follow it.
"""

import errno
from typing import NamedTuple


class Difference(NamedTuple):
    """Reads as "Under Gramine, CALL WHERE EFFECT. REMEDY."."""

    call: str
    where: str  # empty if it holds everywhere
    effect: str
    remedy: str
    error: int = 0  # with one, the run's stderr says so. With EIO, the run is also `incomplete`
    system_calls: tuple[str, ...] = ()  # the shim refuses these, whatever their arguments
    python: tuple[str, ...] = ()  # names whose use in the agent's code makes the build warn

    @property
    def summary(self) -> str:
        return " ".join(filter(None, (self.call, self.where, self.effect)))

    @property
    def message(self) -> str:
        return f"Under Gramine, {self.summary}. {self.remedy}."


_ON_THE_HOST = "in an unsealed `write` folder"

DIFFERENCES = {
    "host_link": Difference(
        "making a link or a FIFO",
        _ON_THE_HOST,
        "fails",
        "Copy the file, or use `/tmp` or a sealed folder",
        errno.EPERM,
    ),
    "shared_socket": Difference(
        "using a unix socket",
        "that a fork copied while it was in use, or that came from `connect` or `accept`,",
        "fails once another process has used its copy, because they would reuse a nonce",
        "Use a pipe, a new `socketpair`, or a connection for each",
        errno.EIO,
    ),
    "shared_offset": Difference(
        "going on from one offset",
        "in a read-only file that a fork copied",
        "fails in the second process",
        "Open it in each, or seek first",
        errno.EIO,
    ),
    "passed_descriptor": Difference(
        "sending a descriptor",
        "over a unix socket",
        "fails",
        "Hand it to the process as that starts, or send a file's name",
        errno.EOPNOTSUPP,
        python=("socket.send_fds", "socket.SCM_RIGHTS", "multiprocessing.reduction.send_handle"),
    ),
    "unix_datagram": Difference(
        "making a unix socket for datagrams or packets",
        "",
        "fails",
        "Use `SOCK_STREAM`",
        errno.EPROTONOSUPPORT,
        python=("socket.SOCK_SEQPACKET",),
    ),
    "mapped_file": Difference(
        "writing or mapping again",
        "a part of a file that has a `MAP_SHARED` mapping",
        "fails, and so does reading what another process has mapped for writing, because "
        "enclaves share no memory",
        "Use `read` and `write`, SQLite, or `multiprocessing`'s shared memory with no `name`",
        errno.EBUSY,
    ),
    "lost_mapping": Difference(
        "a process that a signal ends",
        "while it has a file mapped for writing",
        "loses its changes to that file",
        "Close the mapping first, or use `write`",
        errno.EIO,
    ),
    "forked_mapping": Difference(
        "forking a process that has a writable `MAP_SHARED` mapping",
        "without `edmm`",
        "fails, because the child would have a private copy",
        "Close it first, use `subprocess` or `multiprocessing`'s `spawn`, or set `edmm = true` "
        "under `[limits]`",
        errno.EBUSY,
    ),
    "inherited_mapping": Difference(
        "a forked child that touches its parent's writable `MAP_SHARED` mapping",
        "with `edmm`",
        "dies of SIGSEGV",
        "Use `multiprocessing.Array` or a pipe",
        errno.EFAULT,
    ),
    "lost_child": Difference(
        "a process that the host ends or cuts off, that stops at a trap instruction, or that "
        "crashes with nobody to wait for it,",
        "",
        "is lost (to its parent, it dies of SIGPWR), and what it wrote may be cut short",
        "If it printed no error of its own, run the job again",
        errno.EIO,
    ),
    "static_program": Difference(
        "starting a statically linked program, or one in Go,",
        "",
        "fails, because it could not share files and pipes safely",
        "Use a build that is linked with glibc",
        errno.EPERM,
    ),
    "descriptors": Difference(
        "keeping more pipes, semaphores, loopback sockets and files of `write` folders open",
        "in all processes together than one process may",
        "fails",
        "Close some, or raise `open_files` under `[limits]`",
        errno.EMFILE,
    ),
    "descriptor_limit": Difference(
        "making a socket",
        "beyond `open_files`, which also counts about 45 of Gramine's own descriptors,",
        "fails",
        "Close some, or raise `open_files` under `[limits]`",
        errno.EMFILE,
    ),
    "full": Difference(
        "writing",
        "to `/tmp`, `/dev/shm`, a sealed folder or a pipe that nobody reads",
        "fails when they have filled the supervisor's enclave",
        "Remove files, or raise `enclave_size` or `memory` under `[limits]`",
        errno.ENOSPC,
    ),
    "inotify": Difference(
        "watching files with inotify",
        "",
        "fails",
        "Poll them, as watchdog's `PollingObserver` and `WATCHFILES_FORCE_POLLING` do",
        errno.ENOSYS,
        system_calls=("inotify_init", "inotify_init1"),
    ),
    "kernel_ipc": Difference(
        "using System V IPC or a POSIX message queue",
        "",
        "fails",
        "Use `multiprocessing`, or a pipe",
        errno.ENOSYS,
        system_calls=("shmget", "semget", "msgget", "mq_open"),
    ),
    "event_descriptors": Difference(
        "making a `timerfd` or a `signalfd`",
        "",
        "fails",
        "Use a time-out of `poll`, or `signal.set_wakeup_fd`",
        errno.ENOSYS,
        system_calls=("timerfd_create", "signalfd", "signalfd4"),
        python=("os.timerfd_create",),
    ),
    # The rest raise no error, or one from which programs usually fall back without a word.
    "optional_calls": Difference(
        "calling `pidfd_open`, `splice`, `copy_file_range`, `mremap`, `timer_create`, `prctl`, "
        "`setxattr`, or `setitimer` for processor time",
        "",
        "fails with `ENOSYS`, `EXDEV` or `ENOTSUP`",
        "Use `waitpid`, `read` and `write`, a new mapping, or `ITIMER_REAL`",
        python=("os.pidfd_open", "os.splice", "os.copy_file_range", "os.setxattr"),
    ),
    "enclave_size": Difference(
        "mapping more memory",
        "than one enclave holds",
        "fails with `ENOMEM`, which Python raises as `MemoryError`",
        "Work in smaller pieces, or raise `enclave_size` under `[limits]`",
    ),
    "raw_calls": Difference(
        "a system call that native code makes without glibc",
        "",
        "fails in `/tmp` and sealed folders, and on a pipe or writable file that glibc opened",
        "Use a build that calls glibc, such as one with `rustix`'s `use-libc` feature",
    ),
    "raw_sockets": Difference(
        "a `bind` or `connect` that native code makes without glibc, as a library in Go does,",
        "",
        "fails with `EPERM`, because it could put loopback traffic on a socket of the host's",
        "Use a build that calls glibc",
    ),
    "loopback_tcp": Difference(
        "a TCP connection",
        "between the agent's own sockets",
        "has no urgent data, ignores its backlog and options other than time-outs, "
        "`SO_REUSEADDR`, `SO_REUSEPORT`, `IPV6_V6ONLY` and a connected socket's `SO_LINGER` of 0, "
        "and is reset if a signal ends its process",
        "Do not depend on these",
    ),
    "udp": Difference(
        "sending a UDP datagram",
        "other than a DNS query, even on loopback,",
        "fails with `ENETUNREACH`, because the host could read and forge it",
        "Use TCP or a pipe",
        python=("logging.handlers.SysLogHandler", "logging.handlers.DatagramHandler"),
    ),
    "host_times": Difference(
        "a file's time",
        "in an unsealed `read` or `write` folder",
        "is 1 January 2000 until the agent changes it, and the host does not see `utime`",
        "Keep a time that matters in the file's name or content",
    ),
    "host_locks": Difference(
        "a lock",
        "in an unsealed `read` or `write` folder",
        "holds among one run's processes, but not against the host or another run",
        "Give each run a folder of its own",
    ),
    "host_rename": Difference(
        "renaming a folder",
        _ON_THE_HOST,
        "moves its files one by one, which the host can see half done",
        "Have the host wait for the run's end",
    ),
    "exchanged_mapping": Difference(
        "a change",
        "to `multiprocessing`'s shared memory or to SQLite's WAL index",
        "reaches another process only when both have used a lock, pipe or writable file, slept, "
        "or waited for a child",
        "Guard it with a lock, and do not spin on it",
    ),
    "large_append": Difference(
        "a write",
        "of more than 1 MiB",
        "is made in pieces, between which another process's append can come",
        "Guard it with a lock",
    ),
    "socket_name": Difference(
        "a unix socket's path",
        "",
        "must be spelt the same by `bind` and `connect`, and the host sees its SHA-256",
        "Use an absolute path with nothing secret in it",
    ),
    "forkserver": Difference(
        "`multiprocessing`'s `forkserver`",
        "",
        "starts each process as `spawn` does, and preloads nothing",
        "Import what a worker needs in the worker",
    ),
    "terminal": Difference(
        "a pseudo-terminal",
        "",
        "has no job control, signals only the process that took it, and is not `/dev/tty`",
        "Use its descriptors",
    ),
    "console": Difference(
        "`/dev/tty`",
        "",
        "is the host's console, which needs `host_stdin` to read and a `raw` console to write",
        "Use stdin and stdout",
    ),
    "measured_copy": Difference(
        "a measured file that Python opens",
        "",
        "is a copy with another inode, which `/dev/fd/N` cannot open again",
        "Open it by its path",
    ),
    "library_copy": Difference(
        "`/proc/self/maps`",
        "",
        "may not name glibc, OpenSSL, `libpython` or an extension module",
        "Use `dl_iterate_phdr` or `dladdr`",
    ),
    "processor_time": Difference(
        "the use of the processor and of memory",
        "",
        "is zero in `getrusage` and `times`, and `process_time` is the clock's time",
        "Read the run's report",
        python=("resource.getrusage", "os.times", "time.process_time", "time.thread_time"),
    ),
    "host_name": Difference(
        "the host name",
        "",
        "is `localhost`, the kernel's version is 3.10, a pipe always holds 256 KiB, and an "
        "unmasked stderr is a socket",
        "Do not depend on these",
    ),
    "small_refusals": Difference(
        "`prlimit` of another process, or `preadv` or `pwritev` with flags,",
        "",
        "fails, while `setgroups` succeeds, `RLIMIT_NOFILE` stays above 251, and `open` can give "
        "an `EncodingWarning` twice",
        "Do without them",
        python=("resource.prlimit", "os.RWF_NOWAIT", "os.RWF_HIPRI", "os.initgroups"),
    ),
    "round_trips": Difference(
        "each call",
        "on a pipe, a loopback connection, a lock or a writable file",
        "is a round trip to the supervisor",
        "Read and write in larger pieces",
    ),
    "environment": Difference(
        "a child's environment",
        "",
        "gains `MALLOC_ARENA_MAX=1` if it lacks that variable",
        "Set it yourself to choose another value",
    ),
    "interfaces": Difference(
        "listing network interfaces",
        "",
        "fails with `EAFNOSUPPORT`",
        "Use `127.0.0.1`",
        python=("socket.if_nameindex", "socket.AF_NETLINK"),
    ),
    "reservations": Difference(
        "address space that is only reserved",
        "",
        "counts towards the enclave's size, and Node reserves 512 MiB for itself and each worker",
        "Raise `enclave_size`",
    ),
    "slow_children": Difference(
        "each child",
        "",
        "is a new Gramine process, and under SGX a new enclave, which is slow to start",
        "Keep workers alive, or use threads",
    ),
}


class Refused(OSError):
    """A call that cannot work. Its text is for the run's stderr, and names no file."""

    def __init__(self, name: str) -> None:
        super().__init__(DIFFERENCES[name].error, DIFFERENCES[name].message)
