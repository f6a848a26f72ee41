"""Which of the owner's files went into the bundles that were built here.

A folder may turn out to be confidential only after a build, when its owner seals it.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.base.files import write_whole
from attest.errors import Problem
from enclave.base.home import make_private, state_folder

FOLDER = "private-paths/bundles"


class _Build(msgspec.Struct, frozen=True):
    bundle: bytes
    version: tuple[int, int]
    files: list[bytes]


def note_build(bundle: Path, files: Iterable[Path]) -> None:
    """Record that `bundle`, as it is now, holds these real paths."""
    build = _Build(bytes(bundle.resolve()), _version(bundle), [*map(bytes, files)])
    with suppress(Problem):
        entry = make_private(state_folder() / FOLDER) / hashlib.sha256(build.bundle).hexdigest()
        write_whole(entry, msgspec.json.encode(build), 0o600)
        _existing_builds()


def bundles_holding(folder: Path) -> dict[Path, Path]:
    """Each bundle that took in something from `folder`, with the first such file below it."""
    prefix = bytes(folder.resolve()).rstrip(b"/") + b"/"
    return {
        Path(os.fsdecode(build.bundle)): Path(os.fsdecode(min(held).removeprefix(prefix)))
        for build in _existing_builds()
        if (held := [file for file in build.files if file.startswith(prefix)])
    }


def _existing_builds() -> list[_Build]:
    """Drops the records of bundles that are gone, or have been replaced."""
    builds = []
    for entry in (state_folder() / FOLDER).glob("[0-9a-f]*"):
        with suppress(OSError, ValueError):
            build = msgspec.json.decode(entry.read_bytes(), type=_Build)
            if os.path.exists(build.bundle) and _version(build.bundle) == build.version:
                builds.append(build)
            else:
                entry.unlink()
    return builds


def _version(bundle: Path | bytes) -> tuple[int, int]:
    state = os.stat(bundle)
    return state.st_size, state.st_mtime_ns
