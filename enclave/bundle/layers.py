"""A layer is a run of tar members. A bundle is its index followed by its layers, byte for byte."""

import hashlib
import marshal
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec

from attest.errors import BadInput
from enclave.bundle import archive, index
from enclave.bundle.index import FILE, FOLDER, PROGRAM, Entry, is_within
from enclave.guest.importer import MODULES, ROOTS, Blob, Table

Stamp = tuple[int, int, int]

# Later versions mark shared objects, and so depend on reference counts in this process.
PLAIN_MARSHAL = 2


class Distribution(msgspec.Struct, frozen=True):
    """An installed package, for the bill of materials."""

    name: str
    version: str
    record: str  # the path of its RECORD
    licence: str  # as it declares it
    spdx: bool  # whether that is an SPDX expression


class Summary(msgspec.Struct):
    """All that a build needs to know of a layer without reading its members."""

    length: int = 0
    entries: list[Entry] = []
    warnings: list[str] = []
    # Files of this machine that went in. The cached layer is stale once one of them changes.
    origins: dict[str, Stamp | None] = {}
    # Files that the layer hands to the build to amend, instead of holding them itself.
    withheld: dict[str, bytes] = {}
    distributions: list[Distribution] = []
    python_scripts: list[str] = []  # the names of those that its packages put on PATH
    builds: bytes = b"[]"  # the lock's entries for the backends that made its wheels, as JSON


def stamp(path: str | Path) -> Stamp | None:
    """Return a value that changes whenever the file does, or None if it is missing."""
    try:
        state = os.stat(path)
    except OSError:
        return None
    return state.st_ino, state.st_size, state.st_ctime_ns


class Layer:
    """Tar members in a file, and the summary of them."""

    def __init__(self, file: BinaryIO, summary: Summary | None = None) -> None:
        self.file = file
        self.summary = summary or Summary()
        self._offsets: dict[str, int] = {}

    @property
    def digest(self) -> str:
        return index.measure(index.encode_index(self.summary.entries))

    def add(self, path: str, data: bytes, *, executable: bool = False) -> None:
        self._append(path, PROGRAM if executable else FILE, len(data), [data])

    def add_folder(self, path: str) -> None:
        self._append(path, FOLDER, 0, [])

    def add_file(self, path: str, source: Path) -> None:
        """Copy a file of any size. Of its metadata, only the owner's execute bit is kept."""
        with open(source, "rb") as file:
            state = os.fstat(file.fileno())
            mode = PROGRAM if state.st_mode & stat.S_IXUSR else FILE
            self._append(path, mode, state.st_size, iter(lambda: file.read(archive.CHUNK), b""))

    def add_pack(self, name: str, entries: Iterable[Entry], bytecode: Mapping[str, bytes]) -> None:
        """Add what `enclave.guest.importer` reads: this bytecode, and the hashes of `entries`."""
        pack = bytearray()

        def store(data: bytes) -> Blob:
            pack.extend(data)
            return len(pack) - len(data), len(data), hashlib.sha256(data).digest()

        tables: dict[str, Table] = defaultdict(dict)
        for entry in sorted(entries, key=lambda entry: entry.path):
            for path in (entry.path, *index.parents(entry.path)):
                folder, _, leaf = path.rpartition("/")
                tables[folder].setdefault(leaf, None)
            if entry.mode != FOLDER:
                code = store(bytecode[entry.path]) if entry.path in bytecode else None
                folder, _, leaf = entry.path.rpartition("/")
                tables[folder][leaf] = (entry.size, bytes.fromhex(entry.sha256), code)
        folders = {path: store(marshal.dumps(each, PLAIN_MARSHAL)) for path, each in tables.items()}
        self.add(f"{MODULES}/{name}.pack", bytes(pack))
        self.add(f"{MODULES}/{name}.index", marshal.dumps(folders, PLAIN_MARSHAL))

    def add_roots(self, roots: Mapping[str, str | None], path: str = ROOTS) -> None:
        """Record which pack holds each folder's modules. None leaves it to Python's own finder."""
        self.add(path, marshal.dumps(sorted(roots.items(), reverse=True), PLAIN_MARSHAL))

    def within(self, *roots: str) -> list[Entry]:
        """Its entries at or below any of these folders."""
        return [e for e in self.summary.entries if any(is_within(e.path, root) for root in roots)]

    def depend_on(self, origin: Path) -> None:
        self.summary.origins[str(origin)] = stamp(origin)

    def read(self, entry: Entry) -> bytes:
        """Read back a file that was just added."""
        self.file.flush()
        return os.pread(self.file.fileno(), entry.size, self._offsets[entry.path])

    def copy_into(self, output: BinaryIO) -> None:
        self.file.flush()
        output.flush()
        position = 0
        while position < self.summary.length:
            left = self.summary.length - position
            sent = os.sendfile(output.fileno(), self.file.fileno(), position, left)
            if not sent:
                raise BadInput("A cached layer shrank during the build.", "Build again.")
            position += sent

    def _append(self, path: str, mode: str, size: int, chunks: Iterable[bytes]) -> None:
        if size > index.MAX_BYTES:
            raise BadInput(
                f"{path} is larger than {index.MAX_BYTES // 2**30} GiB, the limit for a bundle.",
                "List it in .enclaveignore, or give it to the agent in a `read` folder.",
            )
        self.file.write(archive.header(index.TREE_MEMBER + path, mode, size))
        self._offsets[path] = self.file.tell()
        digest, left = hashlib.sha256(), size
        for chunk in chunks:
            if (left := left - len(chunk)) < 0:
                break
            digest.update(chunk)
            self.file.write(chunk)
        if left:
            raise BadInput(f"The file for {path} changed while it was being read.", "Build again.")
        self.file.write(archive.padding(size))
        self.summary.length = self.file.tell()
        sha256 = "" if mode == FOLDER else digest.hexdigest()
        self.summary.entries.append(Entry(path, mode, size, sha256))


def check_entries(entries: list[Entry]) -> bytes:
    """Return the index of `entries`, if a bundle may hold them."""
    tree = index.Tree()
    try:
        for entry in entries:
            tree.admit(entry.path, entry.mode, entry.size)
        encoded = index.encode_index(entries)
        if len(encoded) > index.MAX_INDEX_BYTES:
            raise ValueError(f"its index is larger than {index.MAX_INDEX_BYTES:,} bytes")
    except ValueError as error:
        raise BadInput(
            f"The bundle cannot be written: {error}.",
            "Rename that file, or leave out what the agent does not need with .enclaveignore.",
        ) from None
    return encoded


def write_archive(layers: list[Layer], file: BinaryIO) -> str:
    """Write a whole bundle, and return the digest of its index."""
    encoded = check_entries([entry for layer in layers for entry in layer.summary.entries])
    file.write(archive.header(index.INDEX_MEMBER, FILE, len(encoded)))
    file.write(encoded + archive.padding(len(encoded)))
    # Reserved at once, which is quicker than growing, and finds a full disk early.
    os.posix_fallocate(file.fileno(), file.tell(), sum(layer.summary.length for layer in layers))
    for layer in layers:
        layer.copy_into(file)
    file.write(archive.END)
    return index.measure(encoded)
