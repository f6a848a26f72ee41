"""Measuring a bundle without running it."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from attest.errors import BadInput, Refused

if TYPE_CHECKING:
    from enclave.bundle.archive import Bundle

__all__ = [
    "altered",
    "hash_bundle",
    "identified",
    "open_bundle",
    "read_bundle",
    "require_unaltered",
]


def read_bundle(path: Path) -> "Bundle":
    """Hash all of a bundle's bytes, and return what they show, its measurement included.

    Refuses a bundle that is not as its build left it.
    """
    bundle = hash_bundle(path)
    require_unaltered(bundle.altered)
    return identified(bundle)


def hash_bundle(path: Path) -> "Bundle":
    """The part of `read_bundle` that needs no Gramine, and judges nothing."""
    from enclave.bundle.archive import read_archive  # tarfile stays off the path of a run

    with open_bundle(path) as descriptor:
        return read_archive(descriptor, path)


def identified(bundle: "Bundle") -> "Bundle":
    """Check its room, and add MRENCLAVE if it is for Gramine, which takes the same Gramine."""
    config = bundle.config
    if config.exec and not bundle.altered:
        from enclave.bundle.room_view import require_pinned

        require_pinned(bundle, config.exec)
    if config.gramine is None or bundle.altered:
        return bundle
    from enclave.backends.gramine.derive import derive_enclave
    from enclave.backends.gramine.installation import find_gramine

    files = bundle.launch_files
    enclave = derive_enclave(config, config.gramine, bundle.entries, files, find_gramine())
    return msgspec.structs.replace(bundle, enclave=enclave)


def altered(how: str) -> Refused:
    return Refused(
        "altered-bundle",
        f"The bundle has been altered since it was built: {how}.",
        "Copy it again, or build it again. `enclave diff` with a good copy lists every change.",
    )


def require_unaltered(paths: Sequence[str]) -> None:
    if paths:
        raise altered(f"{paths[0]!r} is not what its index says")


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
