"""Measuring a bundle without running it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from attest.errors import BadInput

if TYPE_CHECKING:
    from enclave.bundle.archive import Bundle

__all__ = ["open_bundle", "read_bundle"]


def read_bundle(path: Path) -> "Bundle":
    """Hash all of a bundle's bytes, and return what they show."""
    from enclave.bundle.archive import read_archive  # tarfile stays off the path of a run

    with open_bundle(path) as descriptor:
        return read_archive(descriptor, path)


@contextmanager
def open_bundle(path: Path) -> Iterator[int]:
    remedy = "Give the file that `enclave build` wrote."
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not make us wait
    except OSError as error:
        raise BadInput(f"Cannot read the bundle at {path}: {error.strerror}.", remedy) from None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise BadInput(f"{path} is not a file, so it cannot be a bundle.", remedy)
        yield descriptor
    finally:
        os.close(descriptor)
