"""Copies a folder, or what has changed in it, from one end of the carrier to the other. It blocks.

An agent may be changing the folder meanwhile, and the peer may be hostile. So every name is looked
up from its parent's descriptor, and no link is ever followed. Only folders, regular files and
symbolic links are carried, with their permission bits and, for files, their times.
"""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
from msgspec import Meta

from attest.base.files import opened, write_all
from enclave.bundle.stage import CLOCK_TICK_NS
from enclave.carrier.messages import LENGTH_BYTES, decode, encode, sized

MAX_DEPTH = 128
CHUNK_BYTES = 256 * 1024

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_VANISHED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)  # or was replaced

Names = Annotated[tuple[bytes, ...], Meta(min_length=1, max_length=MAX_DEPTH)]
_Mode = Annotated[int, Meta(ge=0, le=0o777)]


class _Record(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class _Folder(_Record, frozen=True):
    names: Names
    mode: _Mode


class _File(_Record, frozen=True):  # chunks follow, and the last is empty
    names: Names
    mode: _Mode
    mtime_ns: Annotated[int, Meta(ge=0)]


class _Link(_Record, frozen=True):
    names: Names
    target: bytes


class _Gone(_Record, frozen=True):
    names: Names


class _Done(_Record, frozen=True):
    pass


class _Seen(NamedTuple):
    mode: int
    version: tuple[int, ...] = ()


def walk(folder: int, above: Names = ()) -> Iterator[tuple[int, Names, os.stat_result]]:
    """Yield each entry's parent, names and state. A folder comes before what it holds."""
    for name in map(os.fsencode, os.listdir(folder)):
        names = (*above, name)
        with _unless_vanished(names):
            if len(names) > MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"it is more than {MAX_DEPTH} folders deep")
            state = os.lstat(name, dir_fd=folder)
            if stat.S_IFMT(state.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                yield folder, names, state
            if stat.S_ISDIR(state.st_mode):
                with opened(os.fsdecode(name), _FOLDER, folder) as inner:
                    yield from walk(inner, names)


@contextmanager
def _unless_vanished(names: Names) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _VANISHED:
            if b"/" not in os.fsencode(error.filename or b""):
                error.filename = os.fsdecode(b"/".join(names))
            raise


class Sender:
    """Sends how a folder differs from when it last looked. At first, all of it is new."""

    def __init__(self, folder: int, sink: BinaryIO) -> None:
        self._folder, self._sink = folder, sink
        self._seen: dict[Names, _Seen] = {}

    def skip_present(self) -> None:
        """Take all that is there now as known to the peer. Nothing may be writing to it."""
        self._seen = {names: _version(state) for _, names, state in walk(self._folder)}
        if self._seen:
            time.sleep(CLOCK_TICK_NS / 1e9)  # so that any write gets a later ctime

    def send_changes(self) -> None:
        """Send what has gone, and then what is new or changed."""
        if self._seen:
            kinds = {names: stat.S_IFMT(state.st_mode) for _, names, state in walk(self._folder)}
            for names in sorted(self._seen, reverse=True):  # what a folder held, then the folder
                if kinds.get(names) != stat.S_IFMT(self._seen[names].mode):
                    self._send(encode(_Gone(names)))
                    del self._seen[names]
        began = time.time_ns()
        for parent, names, state in walk(self._folder):
            known, seen = self._seen.get(names), _version(state)
            if known and stat.S_IFMT(known.mode) != stat.S_IFMT(seen.mode):
                break  # it was replaced a moment ago, and the next pass starts with its removal
            if known != seen:
                with _unless_vanished(names):
                    self._send_entry(parent, names, state)
                    # A write within the same tick of the clock would not show, so look again.
                    is_settled = state.st_ctime_ns < began - CLOCK_TICK_NS
                    self._seen[names] = seen if is_settled else _Seen(seen.mode)
        self._sink.flush()

    def finish(self) -> None:
        """Say that the peer's copy is whole."""
        self._send(encode(_Done()))
        self._sink.flush()

    def _send_entry(self, parent: int, names: Names, state: os.stat_result) -> None:
        mode, name = state.st_mode & 0o777, os.fsdecode(names[-1])
        if stat.S_ISDIR(state.st_mode):
            self._send(encode(_Folder(names, mode)))
        elif stat.S_ISLNK(state.st_mode):
            self._send(encode(_Link(names, os.readlink(names[-1], dir_fd=parent))))
        else:
            with opened(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, parent) as file:
                if stat.S_ISREG((state := os.fstat(file)).st_mode):
                    self._send(
                        encode(_File(names, mode, min(max(0, state.st_mtime_ns), 2**63 - 1)))
                    )
                    self._send_chunks(file, state.st_size)

    def _send_chunks(self, file: int, left: int) -> None:
        """No more than `left` bytes, however fast the file grows."""
        try:
            while chunk := os.read(file, min(left, CHUNK_BYTES)):
                self._send(chunk)
                left -= len(chunk)
        except OSError:
            self._sink.close()  # or the peer would take the next record for more of this file
            raise
        self._send(b"")

    def _send(self, data: bytes) -> None:
        self._sink.write(sized(data))


def _version(state: os.stat_result) -> _Seen:
    if stat.S_ISDIR(state.st_mode):
        return _Seen(state.st_mode)
    return _Seen(state.st_mode, (state.st_ino, state.st_size, state.st_ctime_ns))


class Receiver:
    """Applies a `Sender`'s records to a folder, and adds at most so many bytes and names."""

    def __init__(self, folder: int, source: BinaryIO, most_bytes: int, most_names: int) -> None:
        self._folder, self._source = folder, source
        self._bytes_left, self._names_left = most_bytes, most_names

    def receive(self) -> None:
        """Return once the copy is whole. Raises OSError, or ValueError for a malformed record."""
        kinds = _Folder | _File | _Link | _Gone | _Done
        while not isinstance(record := decode(self._next(), kinds), _Done):
            if any(name in (b"", b".", b"..") or b"/" in name for name in record.names):
                raise ValueError("a path leaves the folder")
            *above, name = map(os.fsdecode, record.names)
            with ExitStack() as held:
                try:
                    parent = self._folder
                    for each in above:
                        parent = held.enter_context(opened(each, _FOLDER, parent))
                    self._apply(record, parent, name)
                except OSError as error:
                    # Another run may have removed it first, or have put files of its own in it.
                    harmless = (errno.ENOENT, errno.ENOTEMPTY)
                    if not (isinstance(record, _Gone) and error.errno in harmless):
                        raise

    def _apply(self, record: _Folder | _File | _Link | _Gone, parent: int, name: str) -> None:
        old = None
        with suppress(FileNotFoundError):
            old = os.lstat(name, dir_fd=parent)
        if old and stat.S_ISREG(old.st_mode):
            self._bytes_left += old.st_size
        if isinstance(record, _Gone):
            (os.rmdir if old and stat.S_ISDIR(old.st_mode) else os.unlink)(name, dir_fd=parent)
            self._names_left += 1
            return
        self._names_left -= not old
        if self._names_left < 0:
            raise OSError(errno.EDQUOT, "it has more files than the run may add")
        if isinstance(record, _Folder):
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=parent)
            with opened(name, _FOLDER, parent) as folder:
                os.fchmod(folder, record.mode | 0o700)  # what it holds has yet to be written
            return
        partial = f".{os.urandom(8).hex()}.partial"
        try:
            if isinstance(record, _Link):
                os.symlink(record.target, partial, dir_fd=parent)
            else:
                self._write(record, parent, partial)
            os.rename(partial, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            with suppress(OSError):
                os.unlink(partial, dir_fd=parent)
            raise

    def _write(self, record: _File, parent: int, name: str) -> None:
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with open(descriptor, "wb", buffering=0) as file:
            while chunk := self._next():
                self._bytes_left -= len(chunk)
                if self._bytes_left < 0:
                    raise OSError(errno.EDQUOT, "it is larger than the run may make it")
                write_all(file, chunk)
            os.fchmod(descriptor, record.mode)
            os.utime(descriptor, ns=(record.mtime_ns, record.mtime_ns))

    def _next(self) -> bytes:
        prefix = self._source.read(LENGTH_BYTES)
        if (size := int.from_bytes(prefix)) > CHUNK_BYTES:
            raise ValueError("a record is too long")
        if len(prefix) < LENGTH_BYTES or len(data := self._source.read(size)) < size:
            raise ConnectionResetError(errno.ECONNRESET, "its copy was cut short")
        return data
