"""Takes the place of the module `_multiprocessing`, in the agent's processes.

glibc keeps a semaphore in shared memory, which enclaves lack. Here it is a FIFO that the supervisor
keeps, with one byte in it for each unit of its value. All of `multiprocessing`'s locks, queues and
pools are built on this class.
"""

import _thread
import errno
import fcntl
import os
import select
import stat
import sys
import time

_RECURSIVE_MUTEX = 0
_FIONREAD = 0x541B
_LONGEST_POLL = 3600.0

flags: dict[str, int] = {}


def _path(name: str) -> str:
    return f"/dev/shm/sem.{name.lstrip('/')}"  # noqa: S108 (in the enclave)


def sem_unlink(name: str) -> None:
    """Remove a semaphore's name."""
    os.unlink(_path(name))


class SemLock:
    """A semaphore, or with `kind` 0 a recursive mutex."""

    SEM_VALUE_MAX = 2**31 - 1
    handle = -1

    def __init__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> None:
        if kind not in (0, 1):
            raise ValueError("unrecognized kind")
        if not 0 <= value <= self.SEM_VALUE_MAX:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        os.mknod(_path(name), stat.S_IFIFO | 0o600, value + 1)
        try:
            self._open(kind, maxvalue, name)
        finally:
            if unlink or self.handle < 0:
                sem_unlink(name)
        self.name = None if unlink else name

    @classmethod
    def _rebuild(cls, _handle: int, kind: int, maxvalue: int, name: str) -> "SemLock":
        self = cls.__new__(cls)
        self._open(kind, maxvalue, name)
        self.name = name
        return self

    def _open(self, kind: int, maxvalue: int, name: str) -> None:
        self.kind, self.maxvalue, self._held, self._thread = kind, maxvalue, 0, 0
        self.handle = os.open(_path(name), os.O_RDWR | os.O_NONBLOCK)

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]  # `os` may be gone
        if self.handle >= 0:
            close(self.handle)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        if self.kind == _RECURSIVE_MUTEX and self._is_mine():
            self._held += 1
            return True
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self._take():
            left = deadline - time.monotonic()
            if not block or left <= 0:
                return False
            poll = select.poll()
            poll.register(self.handle, select.POLLIN)
            poll.poll(min(left, _LONGEST_POLL) * 1000)
        self._held, self._thread = self._held + 1, _thread.get_ident()
        return True

    def _take(self) -> bool:
        try:
            return bool(os.read(self.handle, 1))
        except BlockingIOError:
            return False

    def release(self) -> None:
        if self.kind == _RECURSIVE_MUTEX:
            if not self._is_mine():
                raise AssertionError("attempt to release recursive lock not owned by thread")
            if self._held > 1:
                self._held -= 1
                return
        elif self._get_value() >= self.maxvalue:
            raise ValueError("semaphore or lock released too many times")
        self._held -= 1  # first, because the write lets another thread in
        os.write(self.handle, b".")

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _count(self) -> int:
        return self._held

    def _is_mine(self) -> bool:
        return self._held > 0 and self._thread == _thread.get_ident()

    def _get_value(self) -> int:
        return int.from_bytes(fcntl.ioctl(self.handle, _FIONREAD, bytes(4)), sys.byteorder)

    def _is_zero(self) -> bool:
        return not self._get_value()

    def _after_fork(self) -> None:
        self._held = 0
