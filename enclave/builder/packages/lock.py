"""`enclave.lock`: the interpreter and the packages that a build used, and the next one will.

It says what the bytes are, never where they came from, so it holds no address and no credential.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import tomli_w

from attest.base.documents import bounded_loads
from attest.base.files import read_text, write_whole
from attest.errors import BadInput, other_format

LOCK_NAME = "enclave.lock"
FORMAT = 1
MAX_BYTES = 16 * 2**20

_HEADING = "# Written by `enclave build`. Commit it. Delete it to take the newest versions.\n"

# These become lines of a requirements file, so nothing in them may read as an option.
_Word = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._+!-]*\Z")]
HASH = r"\A(sha(256|384|512):[0-9a-f]{64,128}|md5:[0-9a-f]{32})\Z"
_Hash = Annotated[str, msgspec.Meta(pattern=HASH)]


class LockedPackage(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A package: with a version from an index, only hashes from a URL, or a commit from Git."""

    name: _Word
    version: _Word | None = None
    commit: _Word | None = None
    hashes: tuple[_Hash, ...] = ()

    def __post_init__(self) -> None:
        if not (self.hashes or self.commit):
            raise ValueError(f"{self.name} has no hash")

    @property
    def is_strong(self) -> bool:
        """Nothing is installed by an MD5 hash: a lock that holds one is out of date."""
        return strong(self.hashes) == self.hashes


class LockedPython(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The interpreter that a build used."""

    version: str
    sha256: str  # of the interpreter's layer, shared libraries and importer included


class LockedBuild(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The build backend that makes one package's wheel, with all that it needs."""

    name: _Word  # the package's
    requirements: str  # the digest of those that it states
    packages: tuple[LockedPackage, ...]
    version: _Word | None = None  # what a backend that would ask Git is told


class Lock(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The contents of `enclave.lock`."""

    format: int
    requirements: str  # their digest
    python: LockedPython
    packages: tuple[LockedPackage, ...]
    # From the manifest's folder: what only the building machine knew to keep out of the bundle.
    left_out: tuple[str, ...] = ()
    programs: dict[str, str] = {}  # the digest of each one's files and libraries, by its name
    # The SHA-256 of each file that was required by its path, by the package's name.
    local_files: dict[str, str] = {}
    # The digest of each local project's dependencies, by its path from the manifest's folder.
    folders: dict[str, str] = {}
    builds: tuple[LockedBuild, ...] = ()

    def write(self, path: Path) -> None:
        write_whole(path, (_HEADING + tomli_w.dumps(msgspec.to_builtins(self))).encode())


def strong(hashes: Iterable[str]) -> tuple[str, ...]:
    """Return the hashes that are not MD5."""
    return tuple(each for each in hashes if not each.startswith("md5:"))


def read_lock(path: Path) -> Lock | None:
    """Read a lock, or return None if there is none."""
    if not path.exists():
        return None
    try:
        document = bounded_loads(read_text(path, MAX_BYTES, "the lock"))
        version = document.get("format")
        if isinstance(version, int) and version != FORMAT:
            raise other_format(path, version, FORMAT)
        return msgspec.convert(document, Lock)
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} is damaged: {error}.",
            "Restore it from version control, or delete it to resolve the packages afresh.",
        ) from None
