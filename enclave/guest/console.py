"""Puts the guest between the agent's stdout and stderr and the host.

Descriptors 1 and 2 become pipes, so that native code and children write to the guest too. A thread
empties them. Python's own streams also empty them after each flush, so that what they wrote has
left before a crash could lose it.
"""

import _thread
import atexit
import faulthandler
import fcntl
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from os import fstat, read, write  # `os` is emptied before Python's last writes
from typing import Any, NoReturn

from enclave.guest.delivery import delivered
from enclave.guest.masking import Masker

__all__ = ["MAX_KEPT_BYTES", "Kept", "keep", "mask"]

MAX_KEPT_BYTES = 16 * 2**20  # of each stream of a sealed console

_PIPE_BYTES = 256 * 1024  # what native code can write while it holds Python's lock
_CHUNK = 64 * 1024
_LEAST_PIPE_BYTES = 4096
_LAST_PATIENCE = 1.0  # seconds that an abrupt exit waits for a reader who has stalled


class _Masked:
    """The host's end of a stream."""

    def __init__(self, number: int) -> None:
        self.descriptor = os.dup(number)
        self._masker = Masker(delivered)

    def take(self, data: bytes, last: bool) -> None:
        rest = memoryview(self._masker.feed(data, last=last))
        while rest:
            rest = rest[write(self.descriptor, rest) :]


class Kept:
    """A stream's start and end, in memory. A traceback is at the end."""

    def __init__(self) -> None:
        self.descriptor = os.open(os.devnull, os.O_WRONLY)
        self._start, self._end, self._dropped = bytearray(), bytearray(), 0

    def take(self, data: bytes, last: bool) -> None:
        room = MAX_KEPT_BYTES // 2 - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        excess = max(0, len(self._end) - MAX_KEPT_BYTES // 2)
        del self._end[:excess]
        self._dropped += excess

    def content(self) -> bytes:
        gap = f"\n[enclave: {self._dropped:,} bytes are left out here]\n" if self._dropped else ""
        return b"".join([self._start, gap.encode(), self._end])


class _Stream:
    def __init__(self, number: int, sink: _Masked | Kept) -> None:
        self.number, self.sink = number, sink
        self.pipe, theirs = os.pipe()
        with suppress(OSError):  # Gramine's pipes have one size
            fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.set_blocking(self.pipe, False)
        os.dup2(theirs, number)
        os.close(theirs)
        self._identity = _identity(self.pipe)
        self._lock: Any = _thread.RLock()
        self._draining = False
        self.is_open, self.is_last = True, False

    def follow(self, buffer: Any) -> None:
        """After `flush`, not within it, where a signal handler that printed would fail."""
        flush, self._raw = buffer.flush, getattr(buffer, "raw", buffer)

        def flush_through() -> None:
            flush()
            if self.is_open and not self.is_last:
                with self._lock:  # which no signal handler's exception can leave held
                    self._empty()

        buffer.flush = flush_through

    def finish(self) -> None:
        """No thread makes room in the pipe after this, so Python's stream must."""
        put: Callable[[memoryview], int | None] = self._raw.write

        def write_through(data: bytes) -> int | None:
            self.drain()
            written = put(memoryview(data).cast("B")[:_LEAST_PIPE_BYTES])
            self.drain()
            return written

        if not self.is_last:
            self.is_last, self._raw.write = True, write_through
        self.drain()

    def drain(self, patience: float = -1) -> None:
        if self.is_open and self._lock.acquire(timeout=0.1 if self.is_last else patience):
            try:
                self._empty()
            finally:
                self._lock.release()

    def drain_at_exit(self) -> None:
        """The process is ending, so a drain that a signal handler interrupted will never go on."""
        if self.is_open and self._lock.acquire(timeout=_LAST_PATIENCE):
            try:
                self._draining = False
                self._empty()
            finally:
                self._lock.release()

    def _empty(self) -> None:
        if self._draining:  # this is a signal handler, in the midst of it
            return
        try:
            self._draining = True
            # An agent may close descriptors that it never opened, and use their numbers again.
            self.is_open = self.is_open and self.is_at(self.pipe)
            for _ in range(_PIPE_BYTES // _CHUNK if self.is_open else 0):
                data = read(self.pipe, _CHUNK)
                self.is_open = bool(data)
                self.sink.take(data, not data)
                if len(data) < _CHUNK:
                    break
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno is None:  # from the agent's signal handler, as a TimeoutError may be
                raise
            self.close()  # the reader has gone, and the agent should see that
        finally:
            self._draining = False
        if self.is_last and self.is_open:
            with suppress(OSError):
                self.sink.take(b"", True)

    def is_at(self, descriptor: int) -> bool:
        try:
            return _identity(descriptor) == self._identity
        except OSError as error:
            if error.errno is None:
                raise
            return False

    def close(self) -> None:
        if self.is_open and self.is_at(self.pipe):
            os.close(self.pipe)
        self.is_open = False


def _identity(descriptor: int) -> tuple[int, int]:
    state = fstat(descriptor)
    return state.st_dev, state.st_ino


class _LastWords:
    """Kept in `sys`, which Python empties last: after it has closed the agent's own files."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish

    def __del__(self) -> None:
        self._finish()


class _Console:
    def __init__(self, stdout: _Masked | Kept, stderr: _Masked | Kept) -> None:
        self._streams = _Stream(1, stdout), _Stream(2, stderr)
        for stream, file in zip(self._streams, (sys.stdout, sys.stderr), strict=True):
            stream.follow(file.buffer)
        self._modules = set(sys.modules)
        self._first_process = os.getpid()
        _thread.start_new_thread(self._pump, ())
        os.register_at_fork(after_in_child=self._leave_to_parent)
        atexit.register(self._on_exit)
        posix = sys.modules["posix"]
        wrapped = {name: self._handing_over(getattr(posix, name)) for name in ("execv", "execve")}
        wrapped["_exit"] = self._finishing(posix._exit)
        for module in (os, posix):
            vars(module).update(wrapped)

    def _pump(self) -> None:
        signals = sys.modules["_signal"]
        signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())  # they are the agent's
        while live := [each for each in self._streams if each.is_open and not each.is_last]:
            waiting = select.poll()
            for stream in live:
                waiting.register(stream.pipe, select.POLLIN)
            ready = dict(waiting.poll())
            for stream in live:
                if stream.pipe in ready and not stream.is_last:
                    stream.drain()

    def drain(self, patience: float = -1) -> None:
        self._flush_c_library()
        for stream in self._streams:
            stream.drain(patience)

    def _on_exit(self) -> None:
        """No thread runs after this, but Python's streams still write through."""
        self.drain()
        self._finish()
        vars(sys)["_enclave_last_words"] = _LastWords(self._finish)

    def _finishing(self, leave: Callable[[int], NoReturn]) -> Callable[..., None]:
        @wraps(leave)
        def finish_first(status: int) -> None:
            try:
                for stream in self._streams:
                    stream.drain_at_exit()
                self._finish()
            finally:
                leave(status)

        return finish_first

    def _finish(self) -> None:
        for stream in self._streams:
            stream.finish()

    def _flush_c_library(self) -> None:
        """It would flush `printf`'s buffer only once no one is left to read."""
        modules = [each for name, each in sys.modules.copy().items() if name not in self._modules]
        files = [str(vars(each).get("__file__")) for each in modules if type(each) is type(os)]
        native = any(file.endswith(".so") and "/lib-dynload/" not in file for file in files)
        if os.getpid() == self._first_process and (native or "_ctypes" in sys.modules):
            with suppress(ImportError, AttributeError):
                __import__("ctypes").CDLL(None).fflush(None)

    def _handing_over(self, execute: Callable[..., NoReturn]) -> Callable[..., None]:
        """No guest is left to read the pipes of a program that takes its place."""

        @wraps(execute)
        def replace(*arguments: object, **options: object) -> None:
            ours = [each for each in self._streams if each.is_open and each.is_at(each.number)]
            saved = [os.dup(stream.number) for stream in ours]
            for stream in ours:
                stream.drain()
                os.dup2(stream.sink.descriptor, stream.number)
            try:
                execute(*arguments, **options)
            finally:
                for stream, descriptor in zip(ours, saved, strict=True):
                    os.dup2(descriptor, stream.number)
                    os.close(descriptor)

        return replace

    def _leave_to_parent(self) -> None:
        for stream in self._streams:
            stream.close()


def mask() -> None:
    """From now on, released secrets are masked on their way to the host."""
    stderr = _Masked(2)
    _Console(_Masked(1), stderr)
    enable = faulthandler.enable

    def enable_past_the_pipe(file: Any = None, *arguments: Any, **options: Any) -> None:
        """A crash leaves no one to read the pipe, and this report shows only names of code."""
        is_stderr = file in (None, 2, sys.__stderr__)
        enable(stderr.descriptor if is_stderr else file, *arguments, **options)

    faulthandler.enable = enable_past_the_pipe


def keep() -> Callable[[], dict[str, bytes]]:
    """From now on nothing reaches the host. The function returns what was written, by stream."""
    kept = {"stdout": Kept(), "stderr": Kept()}
    console = _Console(*kept.values())

    def contents() -> dict[str, bytes]:
        console.drain(_LAST_PATIENCE)
        return {name: each.content() for name, each in kept.items()}

    return contents
