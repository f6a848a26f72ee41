"""Opens and hashes a bundle's file."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from attest.errors import BadInput, Refused

if TYPE_CHECKING:
    from enclave.bundle.archive import Bundle


def hash_bundle(path: Path) -> "Bundle":
    """Hash all of a bundle's bytes, and return what they show without judging it."""
    from enclave.bundle.archive import read_archive  # tarfile stays off the path of a run

    with open_bundle(path) as descriptor:
        return read_archive(descriptor, path)


def altered(how: str) -> Refused:
    """Return the refusal of a bundle that differs from what was built."""
    return Refused(
        "altered-bundle",
        f"The bundle has been altered since it was built: {how}.",
        "Copy it again, or build it again. `enclave diff` with a good copy lists every change.",
    )


def require_unaltered(paths: Sequence[str]) -> None:
    """Refuse a bundle in which any of these paths disagrees with the index."""
    if paths:
        raise altered(f"{paths[0]!r} is not what its index says")


@contextmanager
def open_bundle(path: Path) -> Iterator[int]:
    """Yield a descriptor of the bundle, which must be a regular file."""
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
