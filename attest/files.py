"""Reading files with a size limit, writing them whole or not at all, and locking folders."""

import codecs
import fcntl
import hashlib
import os
import re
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


def read_text(path: Path, limit: int, what: str) -> str:
    """Return a file's text, however it was saved, with plain line ends."""
    try:
        text = decode_saved(read_limited(path, limit, what))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def decode_saved(data: bytes) -> str:
    """As editors and shells save text: UTF-8 with or without its mark, or UTF-16 with one."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig")


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def sync_folder(folder: Path) -> None:
    """Make a new name in `folder` outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked_folder(folder: Path, operation: int = fcntl.LOCK_EX) -> Iterator[int]:
    """Hold a `flock` on a folder during the block, and yield its descriptor."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield descriptor
    finally:
        # Closing alone would leave the lock with any child that was forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def allow_more_open_files() -> None:
    """A tunnel or a relayed call holds two descriptors; the usual 1,024 soon run out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
