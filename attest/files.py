"""Reading files with a size limit, and writing them whole or not at all."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from attest.errors import BadInput


def read_limited(path: Path, limit: int, what: str) -> bytes:
    """Return a file's bytes. `what` names it in errors, as in "the quote"."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(
            f"Cannot read {what} at {path}: {error.strerror}.",
            "Check the path and its permissions.",
        ) from None
    if len(data) > limit:
        raise BadInput(
            f"{path} is larger than {limit:,} bytes, the limit for {what}.",
            "Check that this is the right file.",
        )
    return data


@contextmanager
def replacing(path: Path, mode: int = 0o644, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
    try:
        with open(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "w+b") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise BadInput(
            f"Cannot write {path}: {error.strerror}.",
            "Check that its folder exists, is writable and has room.",
        ) from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def write_whole(path: Path, data: bytes, mode: int = 0o644) -> None:
    with replacing(path, mode) as file:
        file.write(data)


def allow_more_open_files() -> None:
    """A tunnel or a relayed call holds two descriptors; the usual 1,024 soon run out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
