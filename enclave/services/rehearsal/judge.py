"""Decides what Gramine would do with each call, and names the row of the table that says so."""

import errno
import mmap
import os
import signal
import socket
import stat
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from enclave.backends.sim.rehearsal import Capacity
from enclave.contract import layout
from enclave.guest.shim.differences import DIFFERENCES
from enclave.services.rehearsal import inspecting, starting, udp
from enclave.services.rehearsal.calls import ALWAYS_REFUSED, number_of
from enclave.services.rehearsal.folders import Folders
from enclave.services.rehearsal.inspecting import OpenFile, as_int, open_file, place_of
from enclave.services.rehearsal.sharing import Copies, Mappings, is_exchanged, make_room
from enclave.services.rehearsal.tracing import Call, Injected, Verdict

# Is given a row, the call that met it, the path of the program, and whether that fails there.
Note = Callable[[str, str, str, bool], None]

# Of the path that a call makes or changes: its argument, and that of its folder's descriptor.
_PATHS = {
    **dict.fromkeys(("mknod", "open", "rename"), (0, None)),
    **dict.fromkeys(("mknodat", "openat", "renameat", "renameat2", "utimensat"), (1, 0)),
    **dict.fromkeys(("link", "symlink"), (1, None)),
    "linkat": (3, 2),
    "symlinkat": (2, 1),
}
_MAX_POLLED = 1024
_SOCKET_TYPE = 0xF
_FORKSERVER = b"from multiprocessing.forkserver import main"
_FORKSERVER_DESCRIPTORS = 4  # the fewest that it is sent at once; `send_handle` sends one


class _Differs(Exception):
    """With `error`, the call fails under Gramine. Without, it only has another effect."""

    def __init__(self, row: str, error: int | None = None, program: str = "") -> None:
        self.row, self.program = row, program
        self.error = DIFFERENCES[row].error if error is None else error


class Judge:
    """A `tracing.Observer`. Unless it `enforces`, it only notes, and changes nothing."""

    def __init__(
        self,
        first: int,
        names: dict[int, str],
        folders: Folders,
        capacity: Capacity,
        note: Note,
        *,
        enforces: bool,
    ) -> None:
        self._first, self._names, self._folders = first, names, folders
        self._capacity, self._note, self._enforces = capacity, note, enforces
        self._copies, self._mappings = Copies(folders.is_served), Mappings(folders.is_served)
        # For each live process, whether each address that has made a call lies in glibc.
        self._processes: dict[int, dict[int, bool]] = {first: {}}
        self._heirs: set[int] = set()  # children that have lost a mapping
        self._has_forkserver = False
        rules: dict[str, Callable[[str, Call], Verdict]] = {
            "read readv pread64 write writev pwrite64 ftruncate sendfile": self._transfer,
            "lseek recvfrom recvmsg": self._transfer,
            "sendto sendmmsg": self._send,
            "sendmsg": self._send_message,
            "shutdown poll epoll_ctl": self._wait,
            "socket socketpair": self._make_socket,
            "bind connect": self._address_socket,
            "pipe pipe2 accept accept4": self._make_pipe,
            "fork clone": self._fork,
            "open openat": self._open,
            "link linkat symlink symlinkat mknod mknodat": self._link,
            "rename renameat renameat2 utimensat flock fcntl": self._change_hosts_file,
            "mmap": self._map,
            "execve": self._execute,
            "getrusage times": partial(_differs, "processor_time", 0),
            "clock_gettime": _read_clock,
            "setitimer": partial(_differs, "processor_time", errno.ENOSYS),
            "ioctl": partial(_differs, "terminal", 0),
        }
        self._rules = {name: rule for calls, rule in rules.items() for name in calls.split()}

    def calling(self, call: Call) -> Verdict:
        name = self._names.get(call.number, "")  # the agent may load a filter of its own
        try:
            if name in ALWAYS_REFUSED:
                raise _Differs(*ALWAYS_REFUSED[name])
            return self._rules[name](name, call) if name else errno.ENOSYS
        except _Differs as found:
            self._tell(found.row, name, call.process, found.program, fails=bool(found.error))
            return found.error if self._enforces else None
        except (OSError, OverflowError, struct.error):  # a bad argument, for the kernel to refuse
            return None

    def forked(self, parent: int, child: int, *, shares_memory: bool) -> Sequence[Injected]:
        self._processes[child] = dict(self._processes.get(parent, {}))
        with suppress(OSError):
            if self._enforces:
                self._copies.fork(parent, child)
        lost = [] if shares_memory else self._mappings.writable(child, anonymous=True)
        if not (lost and self._enforces):
            return []
        self._heirs.add(child)
        return [(number_of("mprotect"), each.address, each.length, 0) for each in lost]

    def executed(self, process: int) -> None:
        self._processes[process] = {}
        self._heirs.discard(process)
        with suppress(OSError):
            if _FORKSERVER in Path(f"/proc/{process}/cmdline").read_bytes():
                self._has_forkserver = True
                self._tell("forkserver", "execve", process, fails=False)

    def ending(self, process: int, signalled: int) -> None:
        with suppress(OSError):  # with enforcement, the jail keeps it from growing so
            if inspecting.status(process, "VmHWM") * 1024 > self._capacity.address_space:
                self._tell("enclave_size", "mmap", process)
        if self._first not in self._processes:
            return  # the run is over, and the jail ends what is left
        if signalled == signal.SIGSEGV and process in self._heirs:
            self._tell("inherited_mapping", "fork", process)
        if signalled and self._mappings.writable(process, anonymous=False):
            self._tell("lost_mapping", "mmap", process)

    def ended(self, process: int) -> None:
        self._processes.pop(process, None)
        self._heirs.discard(process)
        self._copies.forget(process)

    def _tell(
        self, row: str, name: str, process: int, program: str = "", *, fails: bool = True
    ) -> None:
        with suppress(OSError):
            program = program or os.readlink(f"/proc/{process}/exe")
        self._note(row, name, program, fails)

    def _transfer(self, name: str, call: Call) -> Verdict:
        file = open_file(call.thread, call.arguments[0])
        if stat.S_ISREG(file.mode) and self._folders.is_served(file.path):
            self._use_served_file(name, call, file)
        elif stat.S_ISFIFO(file.mode):
            if as_int(call.arguments[0]) > 2 and self._evades_glibc(call):
                raise _Differs("raw_calls")  # it works if the pipe was made in the same way
        elif name == "lseek" and as_int(call.arguments[2]) == os.SEEK_SET:
            self._copies.detach(call.process, file)
        elif name != "pread64" and not self._copies.claim(call.process, file):
            raise _Differs("shared_socket" if stat.S_ISSOCK(file.mode) else "shared_offset")
        return None

    def _use_served_file(self, name: str, call: Call, file: OpenFile) -> None:
        in_memory = self._folders.is_in_memory(file.path)
        if self._evades_glibc(call):
            raise _Differs("raw_calls", errno.EBADF if in_memory else 0)
        writes = "write" in name or name == "sendfile"
        length = call.arguments[3 if name == "sendfile" else 2]
        length = 1 if name in ("readv", "writev", "sendfile") else length
        room = self._capacity.files - length
        if writes and in_memory and self._folders.bytes_in_memory(call.thread) > room:
            raise _Differs("full")
        if name == "lseek" or not self._mappings.may_cover(file):
            return
        start = call.arguments[3] if name.startswith("p") else file.offset
        if name == "ftruncate":
            start, length, writes = call.arguments[1], file.size, True
        end = start + length if writes and name != "ftruncate" else min(start + length, file.size)
        others = [each for each in self._processes if writes or each != call.process]
        for each in self._mappings.covering(file, start, end, others):
            if writes or "w" in each.access:
                raise _Differs("mapped_file")

    def _evades_glibc(self, call: Call) -> bool:
        known = self._processes.setdefault(call.process, {})
        if call.address not in known:
            make_room(known)
            known[call.address] = any(
                0 <= call.address - each.address < each.length
                for each in inspecting.regions(call.thread)
                if each.path.startswith(f"{layout.GLIBC_FOLDER}/")
            )
        return not known[call.address]

    def _send_message(self, name: str, call: Call) -> Verdict:
        read = partial(inspecting.read_memory, call.thread)
        control, length = struct.unpack("<32x2Q", read(call.arguments[1], 48))
        if length:
            size, level, kind = struct.unpack("<Q2i", read(control, 16))
            # Gramine has `spawn` in the fork server's place, and that sends none.
            starts = self._has_forkserver and size >= socket.CMSG_LEN(4 * _FORKSERVER_DESCRIPTORS)
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS) and not starts:
                raise _Differs("passed_descriptor")
        return self._send(name, call)

    def _send(self, name: str, call: Call) -> Verdict:
        if udp.sends_away(name, call):
            raise _Differs("udp", errno.ENETUNREACH)
        return self._transfer(name, call)

    def _wait(self, name: str, call: Call) -> Verdict:
        if self._copies.has_unused_pair:
            descriptors: Iterable[int] = [call.arguments[2 if name == "epoll_ctl" else 0]]
            if name == "poll":
                length = 8 * min(call.arguments[1], _MAX_POLLED)
                polled = inspecting.read_memory(call.thread, call.arguments[0], length)
                descriptors = (each for (each,) in struct.iter_unpack("<i4x", polled))
            for each in descriptors:
                self._copies.note_use(open_file(call.thread, each))
        return None

    def _make_socket(self, name: str, call: Call) -> Verdict:
        family, kind, _, ends, *_ = call.arguments
        if as_int(family) == socket.AF_NETLINK:
            raise _Differs("interfaces", errno.EAFNOSUPPORT)
        if as_int(family) == socket.AF_UNIX and kind & _SOCKET_TYPE != socket.SOCK_STREAM:
            raise _Differs("unix_datagram")

        def note_pair(result: int) -> None:
            with suppress(OSError):
                if result == 0:
                    pair = struct.unpack("<2i", inspecting.read_memory(call.thread, ends, 8))
                    self._copies.note_pair(*(open_file(call.thread, each) for each in pair))

        if not self._enforces:
            return None
        return note_pair if name == "socketpair" else partial(self._opened, name, call)

    def _address_socket(self, name: str, call: Call) -> Verdict:
        if self._evades_glibc(call):
            raise _Differs("raw_sockets", errno.EPERM)
        if name == "connect" and udp.sends_away(name, call):
            raise _Differs("udp", errno.ENETUNREACH)
        return None

    def _fork(self, _: str, call: Call) -> Verdict:
        if not self._capacity.has_edmm and self._mappings.writable(call.process, anonymous=True):
            raise _Differs("forked_mapping")
        return None

    def _make_pipe(self, name: str, call: Call) -> Verdict:
        """The supervisor has a connection for each end of a pipe or of loopback TCP."""
        most = self._capacity.descriptors - 2
        if sum(len(os.listdir(f"/proc/{each}/fd")) for each in self._processes) > most:
            files = (file for each in self._processes for file in inspecting.open_files(each))
            kept = (f for f in files if stat.S_ISFIFO(f.mode) or f.protocol.startswith(b"TCP"))
            if sum(1 for _ in kept) > most:
                raise _Differs("descriptors")
        return partial(self._opened, name, call)

    def _open(self, name: str, call: Call) -> Verdict:
        if self._evades_glibc(call) and self._folders.is_in_memory(_path(name, call)):
            raise _Differs("raw_calls", errno.EACCES)
        return partial(self._opened, name, call)

    def _opened(self, name: str, call: Call, result: int) -> None:
        if result == -errno.EMFILE:
            self._tell("descriptor_limit", name, call.process)
        elif result >= 0 and name in _PATHS and self._copies.holds_a_file(call.process):
            with suppress(OSError):
                self._copies.detach(call.process, open_file(call.thread, result))

    def _link(self, name: str, call: Call) -> Verdict:
        is_fifo = stat.S_ISFIFO(call.arguments[_PATHS[name][0] + 1] & 0xFFFF)
        if ("link" in name or is_fifo) and self._folders.is_hosts_writable(_path(name, call)):
            raise _Differs("host_link")
        return None

    def _change_hosts_file(self, name: str, call: Call) -> Verdict:
        has_path = name in _PATHS and call.arguments[_PATHS[name][0]]
        path = _path(name, call) if has_path else open_file(call.thread, call.arguments[0]).path
        if not self._folders.is_the_hosts(path):
            return None
        if "rename" not in name:
            raise _Differs("host_times" if name == "utimensat" else "host_locks")
        with inspecting.followed(call.thread, path) as link:
            if os.path.isdir(link):
                raise _Differs("host_rename")
        return None

    def _map(self, name: str, call: Call) -> Verdict:
        _, length, access, flags, descriptor, offset = call.arguments
        if flags & mmap.MAP_SHARED and flags & mmap.MAP_ANONYMOUS:
            self._mappings.note(0)
        elif flags & mmap.MAP_SHARED:
            file = open_file(call.thread, descriptor)
            if self._folders.is_served(file.path) and not is_exchanged(file.path):
                for each in self._mappings.covering(file, offset, offset + length, self._processes):
                    if access & mmap.PROT_WRITE or "w" in each.access:
                        raise _Differs("mapped_file")
                self._mappings.note(file.inode)

        def mapped(result: int) -> None:
            if result == -errno.ENOMEM:
                self._tell("enclave_size", name, call.process)

        return mapped if self._enforces else None

    def _execute(self, _: str, call: Call) -> Verdict:
        if program := starting.evading_program(call):
            raise _Differs("static_program", program=program)
        return starting.with_one_arena(call) if self._enforces else None


def _differs(row: str, error: int, *_: object) -> Verdict:
    raise _Differs(row, error)


def _read_clock(_: str, call: Call) -> Verdict:
    """Gramine has no clocks of other threads or processes, whose numbers are negative."""
    raise _Differs("processor_time", errno.EINVAL if as_int(call.arguments[0]) < 0 else 0)


def _path(name: str, call: Call) -> str:
    at, folder_at = _PATHS[name]
    folder = inspecting.CURRENT_FOLDER if folder_at is None else as_int(call.arguments[folder_at])
    return place_of(call.thread, call.arguments[at], folder)
