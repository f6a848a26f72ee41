"""A bundle's index: every file's path, mode, size and SHA-256. Its digest covers them all."""

import hashlib
from collections.abc import Iterable

import msgspec

from attest.errors import BadInput
from enclave.config import BundleConfig

FORMAT = 1
INDEX_MEMBER = "enclave-bundle.json"
TREE_MEMBER = "root"

MAX_ENTRIES = 200_000
MAX_BYTES = 32 * 2**30
MAX_INDEX_BYTES = 64 * 2**20
MAX_CONFIG_BYTES = 4 * 2**20
MAX_SBOM_BYTES = 64 * 2**20
MAX_LAUNCH_FILE_BYTES = 128 * 2**20
MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255
MAX_DEPTH = 64

MTIME = 946_684_800  # 2000-01-01; zipfile refuses anything before 1980
FOLDER, PROGRAM, FILE = "d755", "755", "644"

# The jail provides these.
RESERVED = ("/dev", "/proc", "/run", "/sys", "/tmp")  # noqa: S108
CONTENTS = "/enclave/contents.json"
SBOM = "/enclave/sbom.cdx.json"
ROOM = "/enclave/room"  # the files that the clean room has in place of the agent's
# Gramine's manifest and SIGSTRUCT. They are made from the other files, so MRENCLAVE omits them.
LAUNCH_FILES = ("/gramine/enclave.manifest", "/gramine/enclave.sig")


class Entry(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A file or a folder, by its path in the guest. Parent folders are implied."""

    path: str
    mode: str
    size: int = 0
    sha256: str = ""


class Index(msgspec.Struct, frozen=True):
    """The first member of a bundle."""

    format: int
    entries: list[Entry]


class Contents(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the build put in, in the terms in which people compare bundles."""

    python: str
    site_packages: str
    packages: dict[str, str]


def encode_index(entries: Iterable[Entry]) -> bytes:
    """Return the index of these entries, in its one canonical form."""
    return msgspec.json.encode(Index(FORMAT, sorted(entries, key=lambda entry: entry.path)))


def measure(index: bytes) -> str:
    """Return the digest of an encoded index."""
    return hashlib.sha256(index).hexdigest()


def decode_config(data: bytes) -> BundleConfig:
    """Read a bundle's configuration, or raise BadInput."""
    try:
        config = msgspec.json.decode(data, type=BundleConfig)
        # These become parts of paths, and a forged bundle never met the manifest's checks.
        name = config.agent.name
        if "/" in name or "\0" in name or name in ("", ".", ".."):
            raise ValueError(f"{name[:200]!r} is not a plain name")
        for folder in config.files:
            _check_path(folder.path)
        return config
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"The bundle's configuration cannot be read: {error}.",
            "Build the bundle again, or upgrade enclave-runner if a newer release built it.",
        ) from None


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it."""
    return f"{path}/".startswith(f"{folder}/")


def parents(path: str) -> list[str]:
    """The folders above `path`, innermost first, without the root."""
    found = []
    while path := path.rpartition("/")[0]:
        found.append(path)
    return found


class Tree:
    """Admits paths one by one, and raises ValueError for any that a bundle may not hold."""

    def __init__(self) -> None:
        self.folders: set[str] = set()
        self._listed: set[str] = set()
        self._bytes = 0

    def admit(self, path: str, mode: str, size: int) -> None:
        _check_path(path)
        if path in self._listed or (mode != FOLDER and path in self.folders):
            raise ValueError(f"{path} occurs twice")
        if path.rpartition("/")[0] not in self.folders:
            for parent in parents(path):
                if parent in self._listed and parent not in self.folders:
                    raise ValueError(f"{parent} is both a file and a folder")
                self.folders.add(parent)
        self._listed.add(path)
        if mode == FOLDER:
            self.folders.add(path)
        self._bytes += size
        if len(self._listed) + len(self.folders) > MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES:,} files and folders")
        if size < 0 or self._bytes > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**30} GiB")


def _check_path(path: str) -> None:
    try:
        encoded = path.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the name {path!a} is not UTF-8") from None
    first, *names = encoded.split(b"/")
    if first or not names or b"\0" in encoded or not {b"", b".", b".."}.isdisjoint(names):
        raise ValueError(f"{path[:200]!r} is not a plain path inside the bundle")
    too_long = len(encoded) > MAX_PATH_BYTES or max(map(len, names)) > MAX_NAME_BYTES
    if too_long or len(names) > MAX_DEPTH:
        raise ValueError(f"the path {path[:200]!r} is too long or too deep")
    if f"/{names[0].decode()}" in RESERVED:
        raise ValueError(f"{path} lies in a folder that the jail provides")
