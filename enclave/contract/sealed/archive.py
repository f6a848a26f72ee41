"""What a sealed file holds under its encryption: a GNU tar archive of a narrow kind.

    sealed.json     the label, always first
    files/...       the folder: folders and regular files, each after its parent
    left-out.json   if the guest could not pack everything: what, and why

Nothing is compressed or sparse, so an archive is never smaller than what it unpacks to.
"""

import json
import stat
import tarfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NotRequired, TypedDict

from enclave.contract.sealed.disk import FILE_SYSTEM, Disk

FORMAT = 1
LABEL, FILES, LEFT_OUT = b"sealed.json", b"files", b"left-out.json"
CONSOLE = b"enclave-console"  # a folder in `files`, which holds stdout and stderr

MAX_BYTES = 2**40
MAX_ENTRIES = 1_000_000
MAX_PATH_BYTES = 2048
MAX_DEPTH = 64
MAX_NOTE_BYTES = 2**20  # of either JSON member

BLOCK = tarfile.BLOCKSIZE
_CHUNK = 2**20
_LEAST_SIZE = 16 * 1024

Omit = Callable[[bytes, str], None]  # is told a path, and why it cannot be packed as it is


class Label(TypedDict):
    """The first member of an archive. Whoever made the file chose all of it."""

    key: str  # the file's own age key
    job: NotRequired[str]  # of an output
    path: NotRequired[str]
    mark: NotRequired[str]  # shows the owner that the owner's key sealed this


class Malformed(Exception):
    """The text can name a file, so it is for the owner's eyes alone."""


class NewerFormat(Malformed):
    """A later release wrote the archive."""


def pack(label: Label, members: Iterable[bytes]) -> Iterator[bytes]:
    """A whole archive, in pieces, none of which is empty."""
    size = 0
    for part in (member(LABEL, json.dumps({"format": FORMAT, **label}).encode()), members):
        for piece in filter(None, part):
            size += len(piece)
            yield piece
    zeros = padded(size + 2 * BLOCK) - size
    for done in range(0, zeros, _CHUNK):
        yield bytes(min(_CHUNK, zeros - done))


def padded(size: int) -> int:
    """Padmé (Nikitin and others, 2019): the host learns a size's first few bits and no more."""
    exponent = max(size, _LEAST_SIZE).bit_length() - 1
    step = 1 << (exponent - exponent.bit_length())
    return -(-max(size, _LEAST_SIZE) // step) * step


def member(name: bytes, data: bytes) -> list[bytes]:
    """The pieces of a file in an archive."""
    return [_header(name, tarfile.REGTYPE, len(data)), data, bytes(-len(data) % BLOCK)]


def folder_header(name: bytes) -> bytes:
    """A folder in an archive."""
    return _header(name, tarfile.DIRTYPE)


def _header(name: bytes, kind: bytes, size: int = 0, *, executable: bool = False) -> bytes:
    info = tarfile.TarInfo(name.decode("latin-1"))
    info.type, info.size, info.mtime = kind, size, 1  # tar warns of a time of 0
    info.mode = 0o700 if executable or kind == tarfile.DIRTYPE else 0o600
    return info.tobuf(tarfile.GNU_FORMAT, "latin-1")


def folder_members(
    root: bytes, omit: Omit, reserved: bytes = b"", disk: Disk = FILE_SYSTEM
) -> Iterator[bytes]:
    """`root` as members, less what is named `reserved` at its top."""
    yield folder_header(FILES)
    waiting = [b""]
    entries = size = 0
    while waiting:
        folder = waiting.pop()
        for name in _listing(disk, root, folder, omit):
            path = folder + name
            entries += 1
            if path == reserved:
                omit(path, "has the name of the console's folder")
            elif len(path) > MAX_PATH_BYTES or path.count(b"/") >= MAX_DEPTH:
                omit(path, f"is beyond {MAX_PATH_BYTES:,} bytes or {MAX_DEPTH} levels of path")
            elif entries > MAX_ENTRIES:
                omit(path, f"and all after it are beyond the limit of {MAX_ENTRIES:,} entries")
                return
            else:
                try:
                    state = disk.mode_and_size(root + b"/" + path)
                    size += yield from _entry(disk, root, path, state, MAX_BYTES - size, omit)
                except OSError as error:
                    omit(path, f"cannot be read ({error.strerror})")
                    continue
                if stat.S_ISDIR(state[0]):
                    waiting.append(path + b"/")


def _listing(disk: Disk, root: bytes, folder: bytes, omit: Omit) -> list[bytes]:
    try:
        return sorted(disk.listdir(root + b"/" + folder))
    except OSError as error:
        omit(folder, f"cannot be listed ({error.strerror})")
        return []


def _entry(
    disk: Disk, root: bytes, path: bytes, state: tuple[int, int], room: int, omit: Omit
) -> Generator[bytes, None, int]:
    """Raises `OSError` only before it has yielded anything. Returns the size of the content."""
    mode, size = state
    if stat.S_ISDIR(mode):
        yield folder_header(FILES + b"/" + path)
        return 0
    if not stat.S_ISREG(mode):
        omit(path, "is a link" if stat.S_ISLNK(mode) else "is not a regular file")
        return 0
    if size > room:
        omit(path, f"is beyond the limit of {MAX_BYTES >> 40} TiB")
        return 0
    with disk.reading(root + b"/" + path) as read:
        executable = bool(mode & stat.S_IXUSR)
        yield _header(FILES + b"/" + path, tarfile.REGTYPE, size, executable=executable)
        if not (yield from _content(read, size)):
            omit(path, "changed or failed while it was read, and is not whole")
        yield bytes(-size % BLOCK)
    return size


def _content(read: Callable[[int], bytes], size: int) -> Generator[bytes, None, bool]:
    """Exactly `size` bytes, as the header has promised. Returns whether they are the file's."""
    whole = True
    while size:
        try:
            piece = read(min(size, _CHUNK)) if whole else b""
        except OSError:
            piece = b""
        if not piece:
            whole, piece = False, bytes(min(size, _CHUNK))
        size -= len(piece)
        yield piece
    try:
        return whole and not read(1)
    except OSError:
        return False
