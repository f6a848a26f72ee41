"""Times one command from outside. A script: the request and the reply are marshalled.

It is a process of its own for two reasons. A child starts out with its parent's peak memory, so
the parent must be small. And it adopts orphans, such as podman's monitor, so that their CPU time
is counted and none lingers into the next sample. When its stdin closes, it kills all it started.
"""

import ctypes
import marshal
import os
import select
import signal
import sys
import time

MAX_OUTPUT_BYTES = 16 * 1024 * 1024
MAX_STAMPS = 64
ORPHAN_SECONDS = 5.0
_SET_CHILD_SUBREAPER = 36
_PIDFD_OPEN = 434  # the system call, which some builds of Python lack


def _fork_waiting(argv: list[str], env: dict[str, str]) -> tuple[int, int, int, int]:
    """Fork before the timing starts. Return the pid, a pipe that starts it, stdout and stderr."""
    gate, out, err = os.pipe(), os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            # Not /dev/null: a container runtime may hand its streams to the container's user.
            nothing, _ = os.pipe()
            for number, source in enumerate([nothing, out[1], err[1]]):
                os.dup2(source, number)
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored, signal.SIG_DFL)
            os.read(gate[0], 1)
            os.execve(argv[0], argv, env)  # noqa: S606
        except OSError as error:
            os.write(2, os.fsencode(f"{argv[0]}: {error.strerror}"))
        finally:
            os._exit(127)
    for theirs in (out[1], err[1]):
        os.close(theirs)
    return pid, gate[1], out[0], err[0]


def _time(argv: list[str], env: dict[str, str], timeout: float) -> dict[str, object]:
    pid, trigger, out, err = _fork_waiting(argv, env)
    process = ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)
    output = {out: bytearray(), err: bytearray()}
    watched, stamps, seconds = [0, process, out, err], list[float](), None
    began = time.perf_counter()
    os.write(trigger, b"!")
    while True:
        left = max(0, began + timeout - time.perf_counter())
        ready = select.select(watched, [], [], left if seconds is None else 0)[0]
        now = time.perf_counter() - began
        if not ready or 0 in ready or not left:
            break
        if process in ready:
            seconds = now
            watched.remove(process)
        for pipe in output.keys() & ready:
            if not (chunk := os.read(pipe, 65536)):
                watched.remove(pipe)
            output[pipe] += chunk[: MAX_OUTPUT_BYTES - len(output[pipe])]
            if pipe == out:
                stamps += [now] * min(chunk.count(b"\n"), MAX_STAMPS - len(stamps))
    code, cpu, memory = _reap(pid, 0 if seconds is None else ORPHAN_SECONDS)
    return {
        "code": None if seconds is None else code,
        "seconds": seconds or now,
        "stamps": stamps,
        "stdout": bytes(output[out]),
        "stderr": bytes(output[err]),
        "cpu_seconds": cpu,
        "peak_memory": memory,
    }


def _reap(main: int, grace_seconds: float) -> tuple[int, float, int]:
    code, cpu, memory = 0, 0.0, 0
    deadline = time.monotonic() + grace_seconds
    while True:
        if time.monotonic() >= deadline:
            _kill_children()
        try:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return code, cpu, memory
        if pid == 0:
            time.sleep(0.002)
            continue
        cpu += usage.ru_utime + usage.ru_stime
        memory = max(memory, usage.ru_maxrss * 1024)
        if pid == main:
            code = os.waitstatus_to_exitcode(status)


def _kill_children() -> None:
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    os.kill(int(name), signal.SIGKILL)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue


def _main() -> None:
    argv, env, cwd, timeout = marshal.load(sys.stdin.buffer)  # noqa: S302 (from our parent)
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.chdir(cwd)
    marshal.dump(_time(argv, env, timeout), sys.stdout.buffer)


if __name__ == "__main__":
    _main()
