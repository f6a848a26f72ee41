"""The process that becomes the snippet, as its parent sees it.

Being a process apart, it can crash or spin in native code and still have its output returned.
"""

import marshal
import os
import select
import sys
import time
from typing import NoReturn

from enclave.guest.agent import run_agent
from enclave.guest.room.terms import SNIPPET_NAME, WORK_FOLDER

_CHUNK_BYTES = 64 * 1024
_SIGKILL = 9
# Its children may hold the pipes open after it has gone, so its end is looked for between reads.
_PAUSE, _PAUSE_ONCE_SILENT = 0.05, 0.001


class Worker:
    def __init__(self) -> None:
        (job, self._job), (out, their_out), (err, their_err) = os.pipe(), os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            streams = os.open(os.devnull, os.O_RDONLY), their_out, their_err
            for number, descriptor in enumerate(streams):  # until now, all three were the host's
                os.dup2(descriptor, number)
            for descriptor in (self._job, out, err, *streams):
                os.close(descriptor)
            if sys.modules["_enclave_importer"].UNDER_GRAMINE:
                os.chmod("/dev/tty", 0)  # another name for the host's streams
            _become_snippet(job)
        for descriptor in (job, their_out, their_err):
            os.close(descriptor)
        self.stdout, self.stderr = bytearray(), bytearray()
        self.truncated = False
        self._open = {out: self.stdout, err: self.stderr}

    def run(self, files: dict[str, bytes], seconds: float, cap: int) -> int | None:
        """Return its exit code, negative after a signal, or None if the time ran out."""
        with open(self._job, "wb") as pipe:
            pipe.write(marshal.dumps(files))
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._read(min(left, _PAUSE if self._open else _PAUSE_ONCE_SILENT), cap)
            ended, status = os.waitpid(self._pid, os.WNOHANG)
            if ended:
                while time.monotonic() < deadline and self._read(0, cap):
                    pass
                code = os.waitstatus_to_exitcode(status)
                if code == -_SIGKILL:
                    os._exit(128 + _SIGKILL)  # only the runner can tell whether a limit did that
                return code
        return None

    def _read(self, timeout: float, cap: int) -> bool:
        readable, _, _ = select.select(list(self._open), [], [], timeout)
        for pipe in readable:
            if chunk := os.read(pipe, _CHUNK_BYTES):
                space = cap - len(self._open[pipe])
                self._open[pipe] += chunk[:space]
                self.truncated |= len(chunk) > space
            else:
                del self._open[pipe]
        return bool(readable)


def _become_snippet(job: int) -> NoReturn:
    with open(job, "rb") as pipe:
        _write(pipe.read())
    # What it printed before a crash or a time-out should not be lost in a buffer.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ["OMP_NUM_THREADS"] = "1"  # NumPy's one for each core could exceed `processes`
    run_agent(SNIPPET_NAME, [], WORK_FOLDER)


def _write(job: bytes) -> None:
    if not job:
        os._exit(0)  # the room refused the call
    for name, content in marshal.loads(job).items():  # noqa: S302 (from its own parent)
        path = f"{WORK_FOLDER}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
