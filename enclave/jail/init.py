"""Process 1 of the jail, which bubblewrap starts once the namespaces and mounts are ready.

It ends the jail when the runner dies, by watching the lifeline: a socket whose other end only the
runner holds. bubblewrap's `--die-with-parent` follows one thread, and is armed so late that a
runner killed during start-up leaves the jail behind. Here the program starts only on a message
from the runner, which comes after the lifeline is armed. So a runner that dies earlier never sends
it, and one that dies later closes the lifeline.
"""

import errno
import fcntl
import os
import signal
import socket
import struct
from collections.abc import Sequence

import msgspec

from attest.errors import BadInput
from enclave.jail.executable import QUIT, RESTART, Script
from enclave.jail.spec import JailSpec

PATH = "/.init"
BATCH = 250  # descriptors in one message; the kernel takes 253
REPORT = struct.Struct("<i4x5q104x")  # a wait status, then a rusage: two times and the largest RSS

_PROGRAM_PID = 2
_LAST_DESCRIPTOR = 2**31 - 1
_PR_SET_DUMPABLE = 4
_SA_RESTORER = 0x04000000
_CLOSE_RANGE_CLOEXEC = 4
_WAIT_FOR_ALL = 0x40000000


class Descriptors(msgspec.Struct, frozen=True):
    """What process 1 inherits. The program gets `stdio` alone."""

    lifeline: int  # the jail ends when its other end closes; carries the `REPORT`
    control: int  # carries descriptors out and the start message in; closes at the exec
    stdio: Sequence[int | None]  # None is the jail's own /dev/null
    cgroups: Sequence[int]  # files that take a process into a group
    landlock: int | None

    def numbers(self) -> list[int]:
        every = (self.lifeline, self.control, *self.stdio, *self.cgroups, self.landlock)
        return [number for number in every if number is not None]


def init_script(
    spec: JailSpec, inherited: Descriptors, files: Sequence[str], sockets: Sequence[tuple[int, int]]
) -> Script:
    """The runner is sent the jail's root folder, `files`, and a socket of each family and type."""
    script = Script(report_to=inherited.control)
    # Open at first. When the lifeline's signal brings us back here, it has moved to descriptor 0.
    script.call("fcntl", inherited.lifeline, fcntl.F_GETFD, on=(-errno.EBADF, "kill"))
    _reset_inherited_state(script)
    _arm_lifeline(script, inherited.lifeline)
    script.call("fork", on=(0, "program"))
    _reap_and_report(script, inherited.lifeline)

    script.label("program")
    for group in inherited.cgroups:
        script.call("write", group, b"0", 1)
    script.call("close_range", 3, _LAST_DESCRIPTOR, _CLOSE_RANGE_CLOEXEC)
    _send_descriptors(script, inherited.control, files, sockets)
    script.call("read", inherited.control, b"?", 1, on=(0, "exit"))
    _become_program(script, spec, inherited)
    return script


def _reset_inherited_state(script: Script) -> None:
    """Undo what survives an exec: ignored and blocked signals, and the umask."""
    nothing = script.place(bytes(32))
    for number in range(1, signal.NSIG):
        if number not in (signal.SIGKILL, signal.SIGSTOP):
            script.call("rt_sigaction", number, nothing, 0, 8)
    script.call("rt_sigprocmask", signal.SIG_SETMASK, nothing, 0, 8)
    script.call("umask", 0o022)


def _arm_lifeline(script: Script, lifeline: int) -> None:
    """Exit on a hang-up, upon which the kernel kills all else in the PID namespace."""
    script.call("prctl", _PR_SET_DUMPABLE, 0)  # puts our memory and descriptors out of reach
    _on_hang_up(script, QUIT)
    script.call("fcntl", lifeline, fcntl.F_SETOWN, 1)
    script.call("fcntl", lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _on_hang_up(script: Script, handler: int) -> None:
    action = struct.pack("<4Q", handler, _SA_RESTORER, QUIT, 0)
    script.call("rt_sigaction", signal.SIGIO, action, 0, 8)


def _reap_and_report(script: Script, lifeline: int) -> None:
    report = script.place(bytes(REPORT.size))
    script.call("dup2", lifeline, 0)
    script.call("close_range", 1, _LAST_DESCRIPTOR, 0)
    # From here a hang-up kills the others first, so that there is a status and usage to report.
    _on_hang_up(script, RESTART)
    script.label("reap")
    script.call("wait4", -1, report, _WAIT_FOR_ALL, on=(_PROGRAM_PID, "end"), then="reap")
    script.label("kill")
    script.call("kill", -1, signal.SIGKILL, then="reap")
    script.label("end")
    script.call("rt_sigprocmask", signal.SIG_BLOCK, bytes([255] * 8), 0, 8)
    script.call("kill", -1, signal.SIGKILL, on=(-errno.ESRCH, "drain"))
    script.label("drain")
    script.call("wait4", -1, 0, _WAIT_FOR_ALL, on=(-errno.ECHILD, "report"), then="drain")
    script.label("report")
    script.call("getrusage", -1, report + 8)  # of all our children
    script.call("write", 0, report, REPORT.size)
    script.label("exit")
    script.call("exit_group", 0)


def _send_descriptors(
    script: Script, control: int, files: Sequence[str], sockets: Sequence[tuple[int, int]]
) -> None:
    """A socket stays in the network namespace where it was made, whoever holds it.

    The program inherits one whose type lacks SOCK_CLOEXEC.
    """
    calls: list[tuple[str, int | bytes, int]] = [("open", b"/", os.O_PATH | os.O_CLOEXEC)]
    calls += [("open", _c_string(path), os.O_RDONLY | os.O_CLOEXEC) for path in files]
    calls += [("socket", family, kind) for family, kind in sockets]
    one_byte = script.place(struct.pack("<2Q", script.place(b"."), 1))
    for start in range(0, len(calls), BATCH):
        batch = calls[start : start + BATCH]
        size = socket.CMSG_LEN(4 * len(batch))
        header = struct.pack("<Q2i", size, socket.SOL_SOCKET, socket.SCM_RIGHTS)
        rights = script.place(header.ljust(size, b"\0"))
        for index, (name, *arguments) in enumerate(batch):
            script.call(name, *arguments, keep=rights + len(header) + 4 * index)
        script.call("sendmsg", control, struct.pack("<7Q", 0, 0, one_byte, 1, rights, size, 0))


def _become_program(script: Script, spec: JailSpec, inherited: Descriptors) -> None:
    if not spec.argv or any(not name or "=" in name for name in spec.env):
        raise BadInput("A jail needs a program, and variables with a name that holds no '='.")
    for number, source in enumerate(inherited.stdio):
        if source is None:
            script.call("close", number)
            script.call("open", b"/dev/null", os.O_RDWR)  # takes the lowest free number
        else:
            script.call("dup2", source, number)
    for mount in spec.mounts:
        needed = os.W_OK if mount.writable else os.R_OK
        script.call("access", _c_string(mount.target), needed, about=str(mount.source))
    script.call("chdir", _c_string(spec.cwd))
    if inherited.landlock is not None:
        script.call("landlock_restrict_self", inherited.landlock)
    environment = [f"{name}={value}" for name, value in spec.env.items()]
    script.call(
        "execve", _c_string(spec.argv[0]), _vector(script, spec.argv), _vector(script, environment)
    )


def _vector(script: Script, texts: Sequence[str]) -> bytes:
    return struct.pack(f"<{len(texts) + 1}Q", *(script.place(_c_string(t)) for t in texts), 0)


def _c_string(text: str) -> bytes:
    if "\0" in text:
        raise BadInput("An argument, variable or folder name for the jail holds a NUL character.")
    return os.fsencode(text)
