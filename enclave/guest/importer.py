"""Imports by a measured index, in every interpreter that starts in a bundle.

A *layer* (standard library, packages, guest, agent) has an index and a pack under `MODULES`. The
index says where in the pack each folder's table lies, and a table says where each module's
bytecode lies. Both give a SHA-256 that is checked just before the bytes are used, so only the
small index has to be trusted, and a file that the host adds or removes cannot steer an import.

The build installs this file as the top-level module `_enclave_importer`, and has `encodings`, the
first module that Python reads from disk, call `install`. So it imports built-in modules alone.
"""

import _frozen_importlib as bootstrap
import _frozen_importlib_external as external
import _hashlib
import marshal
import posix
import sys

MODULES = "/enclave/modules"
ROOTS = f"{MODULES}/roots"
TAMPERED = 125

Blob = tuple[int, int, bytes]  # offset in the pack, length, SHA-256
File = tuple[int, bytes, Blob | None]  # size, SHA-256, and a module's bytecode
Table = dict[str, File | None]  # what a folder holds; None is a subfolder


def _stop(path: str) -> None:
    # Not an exception: `try: import guard` must not take its fallback at the host's bidding.
    message = f"enclave: {path!a} is missing or is not what was measured. Stopping.\n"
    posix.write(2, message.encode())
    posix._exit(TAMPERED)


def _read(path: str, offset: int = 0, length: int | None = None) -> bytes:
    try:
        descriptor = posix.open(path, posix.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        _stop(path)
    try:
        size = posix.fstat(descriptor).st_size if length is None else length
        return posix.pread(descriptor, size, offset)
    finally:
        posix.close(descriptor)


def _verified(data: bytes, digest: bytes, path: str) -> bytes:
    if _hashlib.openssl_sha256(data).digest() != digest:
        _stop(path)
    return data


class Layer:
    """One index and its pack, neither of which is opened before it is needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folders: dict[str, Blob] | None = None
        self._tables: dict[str, Table] = {}

    def read(self, blob: Blob) -> bytes:
        offset, length, digest = blob
        pack = f"{MODULES}/{self.name}.pack"
        return _verified(_read(pack, offset, length), digest, pack)

    def table(self, folder: str) -> Table:
        if self._folders is None:
            self._folders = marshal.loads(_read(f"{MODULES}/{self.name}.index"))  # noqa: S302
        if folder not in self._tables:
            blob = self._folders.get(folder)
            self._tables[folder] = marshal.loads(self.read(blob)) if blob else {}  # noqa: S302
        return self._tables[folder]


# Innermost first. A root with no layer is a host's folder, to which no index applies.
roots: list[tuple[str, Layer | None]] = []


def _absolute(path: str) -> str:
    parts: list[str] = []
    for part in (path if path.startswith("/") else f"{posix.getcwd()}/{path}").split("/"):
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    return "/" + "/".join(parts)


def _layer_of(path: str) -> Layer | None:
    for root, layer in roots:
        if f"{path}/".startswith(f"{root}/"):
            return layer
    return None


def measured_file(path: str) -> File | None:
    """What the index records of a file, or None if it lists no such file."""
    folder, _, name = _absolute(path).rpartition("/")
    layer = _layer_of(folder)
    return layer.table(folder).get(name) if layer else None


class SourceLoader(external.SourceFileLoader):
    """Compiles a module from its verified source, and neither reads nor writes a `.pyc`."""

    def get_data(self, path: str) -> bytes:
        file = measured_file(str(path))
        return _verified(_read(path), file[1], path) if file else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, int]:
        raise OSError("measured modules have no bytecode cache")


class PackLoader(SourceLoader):
    """Takes a module's bytecode from a pack."""

    def get_code(self, fullname: str | None):  # type: ignore[no-untyped-def]
        path = _absolute(self.path)
        layer, file = _layer_of(path), measured_file(path)
        if layer and file and file[2]:
            return marshal.loads(layer.read(file[2]))  # noqa: S302
        return super().get_code(fullname)  # type: ignore[arg-type]


_SUFFIXES = (*external.EXTENSION_SUFFIXES, ".py", ".pyc")


class IndexFinder(external.FileFinder):
    """Finds what `FileFinder` would, in the same order, in the index instead of the folder."""

    def __init__(self, path: str) -> None:
        folder = _absolute(path)
        layer = _layer_of(folder)
        if layer is None or _in_archive(folder, layer):
            raise ImportError("not a measured folder", path=path)
        super().__init__(path)
        self._layer = layer
        self._folder = folder

    def find_spec(self, fullname: str, target: object = None) -> bootstrap.ModuleSpec | None:
        name = fullname.rpartition(".")[2]
        table = self._layer.table(self._folder)
        stem = f"{self.path.rstrip('/')}/{name}"
        is_folder = name in table and table[name] is None
        if is_folder:
            inner = self._layer.table(f"{self._folder}/{name}")
            for suffix in _SUFFIXES:
                if file := inner.get(f"__init__{suffix}"):
                    return _spec(fullname, f"{stem}/__init__{suffix}", file, [stem])
        for suffix in _SUFFIXES:
            if file := table.get(name + suffix):
                return _spec(fullname, stem + suffix, file, None)
        if not is_folder:
            return None
        portion = bootstrap.ModuleSpec(fullname, None)  # of a namespace package
        portion.submodule_search_locations = [stem]
        return portion

    def iter_modules(self, prefix: str = "") -> list[tuple[str, bool]]:
        """For `pkgutil`: each module's name, and whether it is a package."""
        found = []
        for name in sorted({entry.partition(".")[0] for entry in self._layer.table(self._folder)}):
            spec = self.find_spec(name) if name not in ("", "__init__") else None
            if spec and spec.loader:
                found.append((prefix + name, spec.submodule_search_locations is not None))
        return found


def _in_archive(path: str, layer: Layer) -> bool:
    """Whether `path` is, or leads into, a measured file: that is `zipimport`'s business."""
    while path and not layer.table(path):
        if measured_file(path):
            return True
        path = path.rpartition("/")[0]
    return False


def _spec(
    name: str, path: str, file: File, locations: list[str] | None
) -> bootstrap.ModuleSpec | None:
    loader: external.FileLoader | external.ExtensionFileLoader
    if path.endswith(".py"):
        packed = file[2] and not sys.flags.optimize
        loader = (PackLoader if packed else SourceLoader)(name, path)
    else:
        _read(path, length=0)  # its absence must stop the run, not raise ImportError
        native = not path.endswith(".pyc")
        loader = (external.ExtensionFileLoader if native else external.SourcelessFileLoader)(
            name, path
        )
    return external.spec_from_file_location(
        name,
        path,
        loader=loader,
        submodule_search_locations=locations,
    )


def install() -> None:
    if roots:
        return
    layers: dict[str, Layer] = {}
    for root, name in marshal.loads(_read(ROOTS)):  # noqa: S302
        roots.append((root, layers.setdefault(name, Layer(name)) if name else None))
    sys.path_hooks.insert(0, IndexFinder)
    sys.path_importer_cache.clear()
