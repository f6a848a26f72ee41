"""Copies a folder, or what has changed in it, from one end of the carrier to the other. It blocks.

An agent may be changing the folder meanwhile, and the peer may be hostile. So every name is looked
up from its parent's descriptor, and no link is ever followed. Only folders, regular files and
symbolic links are carried, with their permission bits and, for files, their times.
"""

import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
from msgspec import Meta

from attest.base.files import opened, write_all
from enclave.bundle.stage import CLOCK_TICK_NS
from enclave.carrier.messages import LENGTH_BYTES, decode, encode, sized

MAX_DEPTH = 128
CHUNK_BYTES = 256 * 1024

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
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
        self._digests: dict[Names, bytes] = {}  # of each file, as the peer has it

    def skip_present(self) -> None:
        """Take all that is there now as known to the peer. Nothing may be writing to it."""
        for parent, names, state in walk(self._folder):
            self._seen[names] = _version(state)
            if stat.S_ISREG(state.st_mode):
                self._digests[names] = _digest(parent, names[-1])
        if self._seen:
            time.sleep(CLOCK_TICK_NS / 1e9)  # so that any write gets a later ctime

    def send_changes(self, *, last: bool = False) -> None:
        """Send what has gone, and then what is new or changed.

        A write through a mapping need not change a file's times, so the `last` pass reads them all.
        """
        if self._seen:
            kinds = {names: stat.S_IFMT(state.st_mode) for _, names, state in walk(self._folder)}
            for names in sorted(self._seen, reverse=True):  # what a folder held, then the folder
                if kinds.get(names) != stat.S_IFMT(self._seen[names].mode):
                    self._send(encode(_Gone(names)))
                    del self._seen[names]
                    self._digests.pop(names, None)
        began = time.time_ns()
        for parent, names, state in walk(self._folder):
            known, seen = self._seen.get(names), _version(state)
            if known and stat.S_IFMT(known.mode) != stat.S_IFMT(seen.mode):
                break  # it was replaced a moment ago, and the next pass starts with its removal
            is_suspect = last and names in self._digests
            if known != seen or (is_suspect and self._digests[names] != _digest(parent, names[-1])):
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
            with opened(name, _FILE, parent) as file:
                if stat.S_ISREG((state := os.fstat(file)).st_mode):
                    self._send(
                        encode(_File(names, mode, min(max(0, state.st_mtime_ns), 2**63 - 1)))
                    )
                    self._digests[names] = self._send_chunks(file, state.st_size)

    def _send_chunks(self, file: int, left: int) -> bytes:
        """No more than `left` bytes, however fast the file grows. Return their digest."""
        digest = hashlib.sha256()
        try:
            while chunk := os.read(file, min(left, CHUNK_BYTES)):
                self._send(chunk)
                digest.update(chunk)
                left -= len(chunk)
        except OSError:
            self._sink.close()  # or the peer would take the next record for more of this file
            raise
        self._send(b"")
        return digest.digest()

    def _send(self, data: bytes) -> None:
        self._sink.write(sized(data))


def _version(state: os.stat_result) -> _Seen:
    if stat.S_ISDIR(state.st_mode):
        return _Seen(state.st_mode)
    return _Seen(state.st_mode, (state.st_ino, state.st_size, state.st_ctime_ns))


def _digest(parent: int, name: bytes) -> bytes:
    with (
        opened(os.fsdecode(name), _FILE, parent) as file,
        open(file, "rb", 0, closefd=False) as raw,
    ):
        return hashlib.file_digest(raw, hashlib.sha256).digest()


def stays_inside(mount: bytes, names: Names, target: bytes) -> bool:
    """Whether a link in the folder at `mount` leads into it, given that all its other links do.

    Only a target's first steps may go up, since any later one could start from another link.
    """
    depth = len(names) - 1
    if target.startswith(b"/"):
        if not (target + b"/").startswith(mount + b"/"):
            return False
        target, depth = target.removeprefix(mount), 0
    steps = [step for step in target.split(b"/") if step not in (b"", b".")]
    return steps.count(b"..") == len(list(takewhile(b"..".__eq__, steps))) <= depth


class Receiver:
    """Applies a `Sender`'s records to a folder, and adds at most so many bytes and names.

    It makes a link only if `admits_link` agrees to its names and its target.
    """

    def __init__(
        self,
        folder: int,
        source: BinaryIO,
        most_bytes: int,
        most_names: int,
        admits_link: Callable[[Names, bytes], bool] = lambda *_: True,
    ) -> None:
        self._folder, self._source, self._admits_link = folder, source, admits_link
        self._bytes_left, self._names_left = most_bytes, most_names

    def receive(self) -> None:
        """Return once the copy is whole. Raises OSError, or ValueError for a malformed record."""
        kinds = _Folder | _File | _Link | _Gone | _Done
        while not isinstance(record := decode(self._next(), kinds), _Done):
            if any(name in (b"", b".", b"..") or b"/" in name for name in record.names):
                raise ValueError("a path leaves the folder")
            if isinstance(record, _Link) and not self._admits_link(record.names, record.target):
                continue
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
