"""Makes the files of a checkpoint, which a hijacked agent may have written.

Each entry is made under a new name, in a folder that was made just before. So no link is followed.
"""

import os
import stat
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from enclave.contract.sealed import archive
from enclave.contract.sealed.archive import Malformed
from enclave.contract.sealed.checkpoint import BLOCK_BYTES, BLOCK_KEY, ENTRY, Record
from enclave.contract.sealed.unpacking import checked_path


class Entry(NamedTuple):
    """A folder, a regular file or a link."""

    mode: int
    size: int
    modified: int  # in nanoseconds
    number: int  # by which a file's blocks name it. Hard links share one
    target: bytes  # of a link

    def encode(self) -> bytes:
        return ENTRY.pack(*self[:4]) + self.target

    @classmethod
    def decode(cls, value: bytes) -> "Entry":
        if len(value) < ENTRY.size:
            raise Malformed("it has a damaged entry")
        return cls._make((*ENTRY.unpack_from(value), value[ENTRY.size :]))


class Target(Protocol):
    """Where the files go. `make` and `link` refuse a name that exists."""

    def make(self, path: bytes, entry: Entry) -> None: ...
    def link(self, path: bytes, existing: bytes) -> None: ...
    def write(self, path: bytes, offset: int, data: bytes) -> None: ...
    def finish(self, path: bytes, entry: Entry) -> None: ...


class Files:
    """A `Target` in the file system."""

    def make(self, path: bytes, entry: Entry) -> None:
        if stat.S_ISDIR(entry.mode):
            os.mkdir(path, 0o700)
        elif stat.S_ISLNK(entry.mode):
            os.symlink(entry.target, path)
        else:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.truncate(entry.size)

    def link(self, path: bytes, existing: bytes) -> None:
        os.link(existing, path)

    def write(self, path: bytes, offset: int, data: bytes) -> None:
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(data)

    def finish(self, path: bytes, entry: Entry) -> None:
        if not stat.S_ISLNK(entry.mode):
            os.chmod(path, entry.mode & 0o777)
        os.utime(path, ns=(entry.modified, entry.modified), follow_symlinks=False)


def restore(
    entries: Iterable[Record],
    blocks: Iterable[Record],
    places: Mapping[bytes, bytes],
    target: Target,
) -> None:
    """Fill the empty folders in `places`, each by its path in the manifest. Pass over any other."""
    made = _make_entries(entries, places, target)
    files = {each.number: (path, each) for path, each in made if stat.S_ISREG(each.mode)}
    for key, data in blocks:
        if len(key) != BLOCK_KEY.size:
            raise Malformed("it has a damaged block")
        number, block = BLOCK_KEY.unpack(key)
        if number in files:
            path, entry = files[number]
            if len(data) > min(BLOCK_BYTES, entry.size - block * BLOCK_BYTES):
                raise Malformed("it has a block that lies beyond its file")
            target.write(path, block * BLOCK_BYTES, data)
    for path, entry in reversed(made):  # a folder last, since its mode may forbid this
        target.finish(path, entry)


def _make_entries(
    records: Iterable[Record], places: Mapping[bytes, bytes], target: Target
) -> list[tuple[bytes, Entry]]:
    entries: dict[bytes, Entry] = {}
    for path, value in records:
        entries[path] = Entry.decode(value)
        if len(entries) > archive.MAX_ENTRIES:
            raise Malformed(f"it has more than {archive.MAX_ENTRIES:,} entries")
    made, size, firsts = [], 0, dict[int, bytes]()
    for top, place in places.items():
        folders = {b""}
        for path in sorted(path for path in entries if path.startswith(top + b"/")):
            inner, entry = checked_path(archive.FILES + path[len(top) :]), entries[path]
            if inner.rpartition(b"/")[0] not in folders:
                raise Malformed("it has an entry that is in no folder that it holds")
            if not _is_sound(entry):
                raise Malformed("it has a damaged entry")
            if (size := size + entry.size) > archive.MAX_BYTES:
                raise Malformed(f"it holds more than {archive.MAX_BYTES >> 40} TiB")
            new = place + b"/" + inner
            if stat.S_ISREG(entry.mode) and firsts.setdefault(entry.number, new) != new:
                target.link(new, firsts[entry.number])
                continue
            target.make(new, entry)
            made.append((new, entry))
            if stat.S_ISDIR(entry.mode):
                folders.add(inner)
    return made


def _is_sound(entry: Entry) -> bool:
    if entry.mode > 0xFFFF:
        return False
    if stat.S_ISLNK(entry.mode):
        return bool(entry.target) and b"\0" not in entry.target
    return stat.S_ISDIR(entry.mode) or stat.S_ISREG(entry.mode)
