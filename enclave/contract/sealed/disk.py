"""Where a sealed folder's plain files are: the file system, or under Gramine the supervisor."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Protocol


class Disk(Protocol):
    """Paths are whole. Those that make something refuse a name that exists, even as a link."""

    def listdir(self, path: bytes) -> list[bytes]: ...
    def mode_and_size(self, path: bytes) -> tuple[int, int]: ...
    def reading(self, path: bytes) -> AbstractContextManager[Callable[[int], bytes]]: ...
    def make_folder(self, path: bytes, mode: int) -> None: ...
    def making_file(
        self, path: bytes, mode: int
    ) -> AbstractContextManager[Callable[[memoryview], object]]: ...
    def set_mode(self, path: bytes, mode: int) -> None: ...


class _FileSystem:
    def listdir(self, path: bytes) -> list[bytes]:
        return os.listdir(path)

    def mode_and_size(self, path: bytes) -> tuple[int, int]:
        state = os.lstat(path)
        return state.st_mode, state.st_size

    @contextmanager
    def reading(self, path: bytes) -> Iterator[Callable[[int], bytes]]:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            yield partial(os.read, descriptor)
        finally:
            os.close(descriptor)

    def make_folder(self, path: bytes, mode: int) -> None:
        os.mkdir(path, mode)

    @contextmanager
    def making_file(self, path: bytes, mode: int) -> Iterator[Callable[[memoryview], object]]:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, mode)
        try:
            yield partial(_write_all, descriptor)
        finally:
            os.close(descriptor)

    def set_mode(self, path: bytes, mode: int) -> None:
        os.chmod(path, mode)


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


FILE_SYSTEM: Disk = _FileSystem()
