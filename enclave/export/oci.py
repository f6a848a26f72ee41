"""Writes an OCI image layout (image-spec 1.1) in which no byte depends on the time or the user."""

import functools
import gzip
import hashlib
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec

from attest.base.files import read_limited, sha256_of, write_whole
from attest.errors import BadInput
from enclave.bundle import archive, index
from enclave.bundle.layers import Layer
from enclave.export import places

MAX_INDEX_BYTES = 2**20

_TYPE = "application/vnd.oci.image."
_NAME = "org.opencontainers.image.ref.name"
_MARK = "enclave-runner.export"
_PLATFORM = {"architecture": "amd64", "os": "linux"}
_CREATED = datetime.fromtimestamp(index.MTIME, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
_GZIP_LEVEL = 3  # higher levels take three times as long, for a tenth less
_PARTIAL = ".partial-"


class Blob(msgspec.Struct, frozen=True, rename="camel"):
    """A content descriptor."""

    media_type: str
    digest: str
    size: int


class Packed(msgspec.Struct, frozen=True):
    """A compressed layer."""

    blob: Blob
    diff_id: str  # the digest before compression


def member(path: str, mode: int = 0o755, *, owner: int = 0, link: str = "") -> tarfile.TarInfo:
    """A folder or a symbolic link, which a bundle's layer cannot give an owner or hold."""
    made = tarfile.TarInfo(path.lstrip("/"))
    made.type = tarfile.SYMTYPE if link else tarfile.DIRTYPE
    made.mode, made.uid, made.gid, made.linkname, made.mtime = mode, owner, owner, link, index.MTIME
    return made


class Layout:
    """The blobs and manifests of an export that is being written."""

    def __init__(self, blobs: Path) -> None:
        self._blobs = blobs
        self.manifests: list[dict[str, Any]] = []

    def add_layer(self, layer: Layer, extras: Iterable[tarfile.TarInfo] = ()) -> Packed:
        partial = self._blobs / "layer"
        with (
            open(partial, "wb") as file,
            gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as compressed,
        ):
            plain = hashlib.sha256()
            for chunk in _tar(layer, extras):
                plain.update(chunk)
                compressed.write(chunk)
        return Packed(self._keep(partial, "layer.v1.tar+gzip"), f"sha256:{plain.hexdigest()}")

    def add_image(self, name: str, layers: Sequence[Packed], config: Mapping[str, Any]) -> Blob:
        """`config` holds the parameters of a run. Returns the image's manifest."""
        rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]}
        described = {**_PLATFORM, "created": _CREATED, "config": config, "rootfs": rootfs}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_TYPE}manifest.v1+json",
            "config": self._add_json(described, "config.v1+json"),
            "layers": [layer.blob for layer in layers],
        }
        blob = self._add_json(manifest, "manifest.v1+json")
        extra = {"platform": _PLATFORM, "annotations": {_NAME: name, _MARK: name}}
        self.manifests.append(msgspec.to_builtins(blob) | extra)
        return blob

    def _add_json(self, value: object, kind: str) -> Blob:
        partial = self._blobs / "json"
        partial.write_bytes(_encode(value))
        return self._keep(partial, kind)

    def _keep(self, partial: Path, kind: str) -> Blob:
        digest, size = sha256_of(partial), partial.stat().st_size
        partial.replace(self._blobs / digest)
        return Blob(_TYPE + kind, f"sha256:{digest}", size)


@contextmanager
def writing_layout(folder: Path) -> Iterator[Layout]:
    """If the block succeeds, its images take the place of an earlier export's."""
    _require_ours(folder)
    blobs = folder / "blobs" / "sha256"
    folder.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.glob(f"{_PARTIAL}*/"):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(dir=folder, prefix=_PARTIAL) as scratch:
        layout = Layout(Path(scratch))
        yield layout
        listing = {"schemaVersion": 2, "mediaType": f"{_TYPE}index.v1+json", "manifests": []}
        if not (folder / "index.json").exists():  # marks the folder as ours before blobs land
            write_whole(folder / "index.json", _encode(listing))
        write_whole(folder / "oci-layout", _encode({"imageLayoutVersion": "1.0.0"}))
        blobs.mkdir(parents=True, exist_ok=True)
        names = os.listdir(scratch)
        for name in names:
            os.replace(f"{scratch}/{name}", blobs / name)
        write_whole(folder / "index.json", _encode(listing | {"manifests": layout.manifests}))
    for name in set(os.listdir(blobs)).difference(names):
        (blobs / name).unlink()


class _Entry(msgspec.Struct):
    annotations: dict[str, str] = {}


class _Index(msgspec.Struct):
    manifests: list[_Entry]


def _require_ours(folder: Path) -> None:
    """Refuse to overwrite an image layout that another tool wrote."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.", "Choose another name for the output.")
    names = "index.json", "blobs", "oci-layout", places.SECCOMP_FILE
    if not (found := [name for name in names if os.path.lexists(folder / name)]):
        return
    with suppress(BadInput, ValueError, RecursionError):
        text = read_limited(folder / "index.json", MAX_INDEX_BYTES, "the index")
        if all(_MARK in e.annotations for e in msgspec.json.decode(text, type=_Index).manifests):
            return
    raise BadInput(
        f"{folder} holds {', '.join(found)}, which `enclave export` did not write.",
        "Choose another folder.",
    )


def _tar(layer: Layer, extras: Iterable[tarfile.TarInfo]) -> Iterator[bytes]:
    """The layer's members at the root, after every folder that they imply."""
    folders = {above for entry in layer.summary.entries for above in index.parents(entry.path)}
    folders |= {entry.path for entry in layer.summary.entries if entry.mode == index.FOLDER}
    for each in (*map(member, sorted(folders)), *extras):
        yield each.tobuf(tarfile.PAX_FORMAT)
    layer.file.flush()
    layer.file.seek(0)
    with tarfile.open(fileobj=layer.file, mode="r:", encoding="utf-8") as members:
        for entry in layer.summary.entries:
            stored = cast(tarfile.TarInfo, members.next())
            if entry.mode != index.FOLDER:
                yield archive.header(entry.path.lstrip("/"), entry.mode, entry.size)
                read = cast(BinaryIO, members.extractfile(stored)).read
                yield from iter(functools.partial(read, archive.CHUNK), b"")
                yield archive.padding(entry.size)
    yield archive.END


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")
