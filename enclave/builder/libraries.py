"""Finds the shared libraries that a bundle's native code needs, and tells its loader where."""

import io
import os
import re
import struct
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from enclave.builder.python import GUEST_PREFIX, Interpreter
from enclave.bundle.index import Entry, is_within
from enclave.bundle.layers import Layer
from enclave.contract.layout import GLIBC_FOLDER

if TYPE_CHECKING:
    from enclave.builder.elf import Linkage

ELF_MAGIC = b"\x7fELF"
LIBRARY_FOLDER = "/usr/lib"
LOADER = f"{GLIBC_FOLDER}/ld-linux-x86-64.so.2"
LOADER_CACHE = "/etc/ld.so.cache"

_GLIBC = re.compile(
    r"(ld-linux-x86-64|lib(c|m|mvec|dl|pthread|rt|util|resolv|anl|nss_files|nss_dns))\.so\.\d+"
)
_SYSTEM_FOLDERS = (
    "/usr/local/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/lib64",
    "/usr/lib",
)


def libraries_in(entries: Iterable[Entry]) -> dict[str, str]:
    """The guest path of each shared library, by the name under which it is asked for."""
    return {
        os.path.basename(entry.path): entry.path
        for entry in entries
        if ".so" in entry.path and os.path.dirname(entry.path) in (GLIBC_FOLDER, LIBRARY_FOLDER)
    }


class Libraries:
    """Adds libraries of this machine to a layer, each once and with all that it needs."""

    def __init__(
        self,
        layer: Layer,
        interpreter: Interpreter,
        below: Iterable[Layer] = (),
        *,
        for_python: bool = True,
    ) -> None:
        """Code that is `for_python` prefers the libraries that came with the interpreter."""
        self.lacking: list[str] = []
        self._layer = layer
        self._interpreter = interpreter
        self._present = {name for other in below for name in libraries_in(other.summary.entries)}
        self._own_prefix = for_python and interpreter.prefix != GUEST_PREFIX
        own = [f"{interpreter.prefix}/lib"] if self._own_prefix else []
        self._folders = [*own, *_SYSTEM_FOLDERS]

    def add_native(self, path: str, source: Path) -> "Linkage | None":
        """Add a file of the interpreter's or the system's. Does nothing unless it is ELF."""
        from enclave.builder import elf  # a cached build is spared the import of pyelftools

        self._layer.depend_on(source)
        data = source.read_bytes()
        linkage = elf.read_linkage(io.BytesIO(data))
        if linkage is None:
            return None
        self._present.add(os.path.basename(path))
        prefix = self._interpreter.prefix
        if self._own_prefix and is_within(str(source.resolve()), os.path.realpath(prefix)):
            data = elf.relocate(data, linkage, prefix, padded=self._interpreter.is_conda)
        self._layer.add(path, data, executable=True)
        folders = search_folders(linkage, source.resolve().parent)
        for name in map(os.path.basename, linkage.needed):
            self.require(name, path, folders)
        return linkage

    def require(self, name: str, path: str, first: Collection[str]) -> None:
        """Add a library that the file at `path` needs, or else warn."""
        if not self.add(name, first):
            self._missing(name, path)

    def add(self, name: str, first: Collection[str] = ()) -> bool:
        """Add a library by name, and say whether this machine has it."""
        if name in self._present:
            return True
        target = f"{GLIBC_FOLDER if _GLIBC.fullmatch(name) else LIBRARY_FOLDER}/{name}"
        for folder in (*first, *self._folders):
            source = Path(folder, name)
            self._layer.depend_on(source)
            if os.path.isfile(source) and self.add_native(target, source):
                return True
        return False

    def satisfy(self, files: Mapping[str, Path]) -> None:
        """Add what the native code among `files`, by guest path, needs and does not bring.

        That code is untrusted, so its search path never selects a file of this machine.
        """
        names = {os.path.basename(path) for path in files}
        for path, source in files.items():
            with open(source, "rb") as file:
                if file.read(len(ELF_MAGIC)) != ELF_MAGIC:
                    continue
                from enclave.builder.elf import read_linkage

                linkage = read_linkage(file)
            if linkage is None:
                continue
            folders = search_folders(linkage, Path(path).parent)
            for name in linkage.needed:
                if "/" in name or any(f"{folder}/{name}" in files for folder in folders):
                    continue
                if not (".so" in name and self.add(name)) and name not in names:
                    self._missing(name, path)

    def _missing(self, name: str, path: str) -> None:
        self.lacking.append(name)
        self._layer.summary.warnings.append(
            f"{path} needs {name}, which this machine lacks, so it will not load. "
            "If the agent uses it, install that library and build again."
        )


def search_folders(linkage: "Linkage", origin: Path) -> list[str]:
    """Where a file in the folder `origin` tells the loader to look first."""
    return [
        os.path.normpath(re.sub(r"\$\{?ORIGIN\}?", lambda _: str(origin), folder))
        for search_path in linkage.search_paths
        for folder in search_path.split(":")
        if folder.startswith(("/", "$"))
    ]


def loader_cache(libraries: Mapping[str, str]) -> bytes:
    """glibc's `ld.so.cache`, so that a child finds its libraries with an empty environment."""
    header, row = struct.Struct("<20sIIB19x"), struct.Struct("<iIIIQ")
    x86_64_libc6, little_endian = 0x0303, 2
    start = header.size + row.size * len(libraries)
    rows, strings = b"", b""
    for name in sorted(libraries, key=_loader_order, reverse=True):
        key = start + len(strings)
        strings += name.encode() + b"\0"
        rows += row.pack(x86_64_libc6, key, start + len(strings), 0, 0)
        strings += libraries[name].encode() + b"\0"
    magic = b"glibc-ld.so.cache1.1"
    return header.pack(magic, len(libraries), len(strings), little_endian) + rows + strings


def _loader_order(name: str) -> list[tuple[bool, int]]:
    """The loader bisects the cache, comparing runs of digits as numbers, above all else."""
    tokens = re.findall(r"([0-9]+)|(.)", name)
    return [(True, int(digits)) if digits else (False, ord(other)) for digits, other in tokens]
