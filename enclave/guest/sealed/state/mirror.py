"""Keeps a checkpoint's tables equal to the folders, and sends only what differs."""

import itertools
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from enclave.contract.sealed import archive
from enclave.contract.sealed.checkpoint import BLOCK_BYTES, BLOCK_KEY, PACK_BYTES, Record, Root
from enclave.contract.sealed.restoring import Entry, restore
from enclave.guest.failures import Outage
from enclave.guest.sealed.state.host import Host
from enclave.guest.sealed.state.source import Seen, Source
from enclave.guest.sealed.state.table import Table

_EARLY_PASSES = 3


class _File:
    """What the tables hold of a regular file. Its hard links share one."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.inode: object = None
        self.version: Any = None  # at which all of it was last read
        self.tags: dict[int, bytes] = {}  # of each block that is not all zeros


class Mirror:
    """`changes` counts the records that were put or deleted. After a failure it can go on."""

    def __init__(self, folders: Sequence[str], source: Source, host: Host) -> None:
        self._folders, self._source = folders, source
        self._entries, self._blocks = Table(host), Table(host)
        self._listed: dict[bytes, bytes] = {}  # each entry's record
        self._files: dict[bytes, _File] = {}
        self._numbers = itertools.count(1)
        self._gmac = AESGCM(AESGCM.generate_key(128))
        self.changes = 0

    def restore(self, root: Root) -> None:
        """Fill the folders from a checkpoint, before the agent starts."""
        self._listed = dict(self._entries.load(root.entries))
        files: dict[int, _File] = {}
        for path, value in self._listed.items():
            if stat.S_ISREG((entry := Entry.decode(value)).mode):
                self._files[path] = files.setdefault(entry.number, _File(entry.number))
        self._numbers = itertools.count(max(files, default=0) + 1)

        def blocks() -> Iterator[Record]:
            for key, data in self._blocks.load(root.blocks):
                yield key, data  # which checks it
                number, block = BLOCK_KEY.unpack(key)
                if number not in files:
                    raise archive.Malformed("it has a block of no file")
                files[number].tags[block] = self._tag(data)

        places = {path: path for path in map(os.fsencode, root.folders)}
        restore(self._listed.items(), blocks(), places, self._source)
        with self._source.scanning(paused=True) as scan:
            for seen in scan:
                if file := self._files.get(seen.path):
                    file.inode, file.version = seen.inode, seen.version

    def catch_up(self, committed: int) -> None:
        """Make the tables those of one instant, unless `changes` turns out to be `committed` still.

        Most of the work is done while the agent runs on. The pause is for what changed meanwhile.
        """
        for _ in range(_EARLY_PASSES):
            before = self.changes
            self._update(paused=False)
            if (self.changes - before) * BLOCK_BYTES < PACK_BYTES:
                break
        if self.changes != committed:
            self._source.while_paused(lambda: self._update(paused=True))

    def stored(self) -> Root:
        """Have the host store all that it lacks."""
        return Root(self._folders, self._entries.stored(), self._blocks.stored())

    def _update(self, *, paused: bool) -> None:
        with self._source.scanning(paused=paused) as scan:
            found = {seen.path: seen for seen in self._within_limits(scan)}
            self._match([seen for seen in found.values() if stat.S_ISREG(seen.mode)])
            for path in self._listed.keys() - found.keys():
                del self._listed[path]
                self._entries.delete(path)
                self.changes += 1
            for file, seen in {file: found[path] for path, file in self._files.items()}.items():
                if seen.version is None or seen.version != file.version:
                    try:
                        self._read(file, seen)
                    except OSError:
                        if paused:
                            raise
                        self.changes += 1  # it has moved or gone, so the pause must settle it
            for path, seen in found.items():
                number = self._files[path].number if path in self._files else 0
                value = Entry(seen.mode, seen.size, seen.modified, number, seen.target).encode()
                if value != self._listed.get(path):
                    self._entries.put(path, value)
                    self._listed[path] = value
                    self.changes += 1

    def _within_limits(self, scan: Iterable[Seen]) -> Iterator[Seen]:
        """A checkpoint that left something out would lose it at the next start."""
        tops = [os.fsencode(path) + b"/" for path in self._folders]
        size = 0
        for count, seen in enumerate(scan, 1):
            size += seen.size
            inner = next(seen.path[len(top) :] for top in tops if seen.path.startswith(top))
            too_long = len(inner) > archive.MAX_PATH_BYTES or inner.count(b"/") >= archive.MAX_DEPTH
            if too_long or count > archive.MAX_ENTRIES or size > archive.MAX_BYTES:
                raise Outage(
                    "checkpoint-limit",
                    f"A checkpoint takes up to {archive.MAX_ENTRIES:,} entries, "
                    f"{archive.MAX_BYTES >> 40} TiB, and paths of {archive.MAX_PATH_BYTES:,} "
                    f"bytes or {archive.MAX_DEPTH} levels.",
                    "Remove what is beyond that from the sealed folders.",
                )
            yield seen

    def _match(self, found: Sequence[Seen]) -> None:
        """Pair each file with what it was: by inode if it was renamed, by path if replaced."""
        old, self._files = self._files, {}
        inodes = {seen.inode for seen in found}
        known = {file.inode: file for file in old.values() if file.inode in inodes}
        gone = {file for file in old.values() if file.inode not in inodes}
        for seen in found:
            if seen.inode not in known:
                if (file := old.get(seen.path)) not in gone:
                    file = _File(next(self._numbers))
                gone.discard(file)
                known[seen.inode], file.inode, file.version = file, seen.inode, None
            self._files[seen.path] = known[seen.inode]
        for file in gone:
            for block in list(file.tags):
                self._set(file, block, b"")

    def _read(self, file: _File, seen: Seen) -> None:
        since, file.version = file.version, None  # in case this fails half way
        end = -(-seen.size // BLOCK_BYTES)
        for block in [block for block in file.tags if block >= end]:
            self._set(file, block, b"")
        for block, data in self._source.blocks(seen, set(file.tags), since):
            self._set(file, block, data.rstrip(b"\0"))
        file.version = seen.version

    def _set(self, file: _File, block: int, data: bytes) -> None:
        tag = self._tag(data) if data else None
        if tag == file.tags.get(block):
            return
        key = BLOCK_KEY.pack(file.number, block)
        if tag:
            self._blocks.put(key, data)
            file.tags[block] = tag
        else:
            self._blocks.delete(key)
            del file.tags[block]
        self.changes += 1

    def _tag(self, data: bytes) -> bytes:
        """GMAC, which is several times as fast as SHA-256.

        One nonce is safe only because neither the key nor any tag ever leaves this process.
        """
        return self._gmac.encrypt(bytes(12), b"", data)
