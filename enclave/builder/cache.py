"""Keeps finished layers between builds.

A cached layer is one file: its members, its summary, and the summary's length. It appears by a
rename and is read through an open descriptor, so builds can share and trim the cache freely.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from attest.base.files import replacing
from enclave.base.home import cache_folder, make_private
from enclave.bundle.layers import Layer, Summary, stamp

MAX_CACHE_BYTES = 4 * 2**30
MAX_FOLDERS = 32  # of each kind, besides those used in the past hours
IN_USE_SECONDS = 3 * 3600
ABANDONED_SECONDS = 24 * 3600
_LENGTH_BYTES = 8

# Our code that fills a cached layer, and all that it imports: folders, or modules without `.py`.
LAYER_CODE = (
    *("attest/base", "attest/errors", "attest/identity", "attest/wire"),
    *("enclave/base", "enclave/builder", "enclave/bundle", "enclave/config", "enclave/contract"),
    *("enclave/export/installed", "enclave/guest/importer"),
)
_SOURCE_ROOT = Path(__file__).parents[2]


class LayerCache(ExitStack):
    """The layers and scratch folders of one build, which last until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = make_private(make_private(cache_folder()) / "layers")

    def scratch(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(dir=self._folder, prefix=".")))

    def uncached(self) -> Layer:
        return Layer(self.enter_context(tempfile.TemporaryFile(dir=self._folder)))

    def get(self, kind: str, inputs: object, fill: Callable[[Layer], None]) -> Layer:
        """Return the layer for `inputs`, calling `fill` if nobody has made it yet."""
        key = _key(inputs)
        path = self._folder / f"{kind}-{key}.layer"
        if layer := self._load(path):
            return layer
        # A fixed set of lock files, because one can never be removed safely.
        with open(self._folder / f"{kind}-{key[0]}.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (layer := self._load(path)):
                layer = self.uncached()
                fill(layer)
                summary = msgspec.json.encode(layer.summary)
                with replacing(path, 0o600) as file:
                    layer.copy_into(file)
                    file.write(summary + len(summary).to_bytes(_LENGTH_BYTES))
        self._trim()
        return layer

    def folder(self, kind: str, inputs: object, fill: Callable[[Path], None]) -> Path:
        """Like `get`, for files that stay loose. Nobody may change them afterwards."""
        folders = make_private(self._folder.with_name(f"{kind}s"))
        path = folders / _key(inputs)
        if not path.is_dir():
            new = self.scratch() / kind
            new.mkdir()
            fill(new)
            with suppress(FileNotFoundError):
                _trim_folders(folders, self.scratch())
            try:
                new.rename(path)
            except OSError:
                if not path.is_dir():  # or another build was quicker
                    raise
        os.utime(path)
        return path

    def _load(self, path: Path) -> Layer | None:
        try:
            file = self.enter_context(open(path, "rb"))  # noqa: SIM115
            end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
            start = file.seek(end - int.from_bytes(file.read()))
            summary = msgspec.json.decode(file.read(end - start), type=Summary)
            os.utime(file.fileno())
        except (OSError, ValueError, OverflowError):
            return None
        current = all(stamp(origin) == then for origin, then in summary.origins.items())
        return Layer(file, summary) if current and summary.length == start else None

    def _trim(self) -> None:
        """Drop the layers used least recently, and whatever a killed build left behind."""
        layers = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                state = path.stat()
                if path.suffix == ".layer":
                    layers.append((state.st_mtime, state.st_size, path))
                elif path.name[0] == "." and time.time() - state.st_mtime > ABANDONED_SECONDS:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)
        total = 0
        for _, size, path in sorted(layers, reverse=True):
            total += size
            if total > MAX_CACHE_BYTES:
                path.unlink(missing_ok=True)


def _trim_folders(folders: Path, trash: Path) -> None:
    """By a rename, so that no build finds half of one."""
    for path in sorted(folders.iterdir(), key=os.path.getmtime)[:-MAX_FOLDERS]:
        if time.time() - path.stat().st_mtime > IN_USE_SECONDS:
            path.rename(trash / path.name)


def _key(inputs: object) -> str:
    return hashlib.sha256(msgspec.json.encode([_builder_digest(), inputs])).hexdigest()


@functools.cache
def _builder_digest() -> str:
    """Part of every key, since other code may make another layer from the same inputs."""
    files = []
    for path in map(_SOURCE_ROOT.joinpath, LAYER_CODE):
        files += sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
    return hashlib.sha256(msgspec.json.encode([file.read_bytes() for file in files])).hexdigest()
