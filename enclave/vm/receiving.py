"""Copies a bundle from the carrier into the VM's memory, by an index whose digest is fixed."""

import hashlib
import os
from pathlib import Path
from typing import BinaryIO

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.bundle import index
from enclave.bundle.index import FILE, FOLDER, MTIME, PROGRAM, Entry

CHUNK_BYTES = 2**20


def read_exactly(source: BinaryIO, size: int) -> bytes:
    """The next `size` bytes of the carrier."""
    try:
        if len(data := source.read(size)) == size:
            return data
    except OSError:
        pass
    raise Unavailable("The host hung up before it had sent the bundle.")


def receive_files(encoded: bytes, source: BinaryIO, copy: Path) -> None:
    """Make the tree in the new folder `copy`, laid out as `enclave.bundle.stage` would."""
    entries, folders = _checked(encoded)
    root = f"{copy}/root"
    os.umask(0o022)
    try:
        for folder in ("", *sorted(folders)):
            os.makedirs(root + folder)
        for entry in entries:
            if entry.mode != FOLDER:
                _receive(entry, source, root + entry.path)
        for folder in ("", *folders):
            os.utime(root + folder, (MTIME, MTIME))
        if any(entry.path.startswith(f"{index.ROOM}/") for entry in entries):
            from enclave.bundle.room_view import link_room

            link_room(copy, entries)
    except OSError as error:
        raise Unavailable(
            f"The VM cannot hold the bundle: {error.strerror}.", "Give it more memory."
        ) from None


def _checked(encoded: bytes) -> tuple[list[Entry], set[str]]:
    tree = index.Tree()
    try:
        parsed = msgspec.json.decode(encoded, type=index.Index)
        if parsed.format != index.FORMAT:
            raise ValueError(f"it has format {parsed.format}, and the image reads {index.FORMAT}")
        for entry in parsed.entries:
            if entry.mode not in (FOLDER, PROGRAM, FILE):
                raise ValueError("a file has an unknown mode")
            tree.admit(entry.path, entry.mode, entry.size)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The VM cannot use the bundle's index: {error!s:.300}.") from None
    return parsed.entries, tree.folders


def _receive(entry: Entry, source: BinaryIO, path: str) -> None:
    digest, left = hashlib.sha256(), entry.size
    mode = 0o755 if entry.mode == PROGRAM else 0o644
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    while left:
        chunk = memoryview(read_exactly(source, min(left, CHUNK_BYTES)))
        digest.update(chunk)
        left -= len(chunk)
        while chunk:
            chunk = chunk[os.write(file, chunk) :]
    os.utime(file, (MTIME, MTIME))
    os.close(file)
    if digest.hexdigest() != entry.sha256:
        raise BadInput(
            f"What the VM was sent as {entry.path!r} is not what the bundle's index says.",
            "Something changed the bundle on its way. Run it again.",
        )
