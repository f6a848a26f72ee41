"""An open file that the supervisor keeps for the agent's processes, which share its offset."""

import errno
import os
import stat
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from enclave.guest.shim import STAND_IN

_STATUS = struct.Struct("<3Q3I4xQ3q6q24x")  # the kernel's `struct stat`
_ENTRY = struct.Struct("<QqHB")  # and its `struct linux_dirent64`, which a name follows
_DT_DIR, _DT_REG = 4, 8
_BLOCK_BYTES = 64 * 1024  # programs size their buffers by it, and each request has a fixed cost
_SMALLEST_BUFFER = 16  # of a file in Gramine's memory

# By path. Gramine's inode number is a weak hash of the path, so it cannot tell files apart.
_identities: defaultdict[bytes, int] = defaultdict(count(1).__next__)


class Refused(OSError):
    """A call that would go wrong unnoticed. Its text is for the run's stderr, and names no file."""


def packed_status(mode: int, device: int = 0, inode: int = 0, size: int = 0) -> bytes:
    """A `struct stat`. Gramine keeps no times."""
    owner = os.getuid(), os.getgid()
    sizes = size, _BLOCK_BYTES, -(-size // 512)
    return _STATUS.pack(device % 2**64, inode, 1, mode, *owner, 0, *sizes, *[0] * 6)


def status_of(file: bytes | int) -> bytes:
    """The `struct stat` of a path or a descriptor."""
    found = os.stat(file)
    return packed_status(found.st_mode, found.st_dev, found.st_ino, found.st_size)


def unlink(path: bytes) -> None:
    """Remove a file, and forget its identity."""
    os.unlink(path)
    _identities.pop(path, None)


def rename(old: bytes, new: bytes) -> None:
    """Rename a file, which keeps its identity."""
    os.rename(old, new)
    _identities[new] = _identities[old]
    if old != new:
        del _identities[old]


class File:
    """One `open` of a file or a folder."""

    def __init__(self, path: bytes, flags: int, mode: int) -> None:
        self.path = path.rstrip(b"/")
        self.fd = os.open(path, flags & ~(os.O_APPEND | os.O_TRUNC), mode)
        self.identity = _identities[self.path]
        self.can_write = flags & os.O_ACCMODE != os.O_RDONLY
        self._entries: list[bytes] | None = None
        self._listed = 0
        try:
            if flags & os.O_TRUNC and self.can_write:
                self.resize(0)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self.fd)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, process: int, offset: int, length: int) -> tuple[bytes, int]:
        """A negative offset is the file's own. With a mapping, also returns where it read."""
        start = offset
        if _mappings:
            start = os.lseek(self.fd, 0, os.SEEK_CUR) if offset < 0 else offset
            end = min(start + length, self.size)
            require_unmapped(self.identity, start, end, by_writers=True, unless_by=process)
        return os.read(self.fd, length) if offset < 0 else os.pread(self.fd, length, offset), start

    def write(self, offset: int, data: bytes, appends: bool) -> int:
        if offset >= 0:
            require_unmapped(self.identity, offset, offset + len(data))
            return os.pwrite(self.fd, data, offset)
        if appends or _mappings:
            offset = os.lseek(self.fd, 0, os.SEEK_END if appends else os.SEEK_CUR)
            require_unmapped(self.identity, offset, offset + len(data))
        return os.write(self.fd, data)

    def resize(self, size: int) -> None:
        if size < 0:
            raise OSError(errno.EINVAL, "a negative size")
        require_unmapped(self.identity, size, before := self.size)
        # Gramine keeps up to twice the new size in memory, and shows it if the file grows again.
        end = min(before, max(2 * size, _SMALLEST_BUFFER))
        for start in range(size, end, _BLOCK_BYTES):
            os.pwrite(self.fd, bytes(min(_BLOCK_BYTES, end - start)), start)
        os.ftruncate(self.fd, size)

    def seek(self, offset: int, whence: int) -> int:
        if self._entries is None:
            return os.lseek(self.fd, offset, whence)
        self._listed = max(0, offset + (self._listed if whence == os.SEEK_CUR else 0))
        if not self._listed:
            self._entries = None
        return self._listed

    def entries(self, room: int) -> bytes:
        """The next of a folder's entries, as `getdents64` gives them."""
        if self._entries is None:
            self._entries = list(self._list())
        found = bytearray()
        while self._listed < len(self._entries):
            if len(found) + len(entry := self._entries[self._listed]) > room:
                break
            found += entry
            self._listed += 1
        return bytes(found)

    def _list(self) -> Iterator[bytes]:
        with os.scandir(self.path) as listing:
            names = [(each.name, each.is_dir()) for each in listing]
        for place, (name, is_folder) in enumerate([(b".", True), (b"..", True), *names], 1):
            length = (_ENTRY.size + len(name) + 8) // 8 * 8
            head = _ENTRY.pack(place, place, length, _DT_DIR if is_folder else _DT_REG)
            yield (head + name).ljust(length, b"\0")

    def allow_locks(self) -> None:
        """Gramine keeps every lock in this process, under the name of the caller's stand-in."""
        os.close(os.open(f"{STAND_IN}{self.identity}", os.O_CREAT, stat.S_IRUSR))


class Mapping:
    """A part of a file of which one process holds a copy, made with `MAP_SHARED`."""

    def __init__(self, process: int, file: File, start: int, length: int, writable: bool) -> None:
        if writable and not file.can_write:
            raise PermissionError(errno.EACCES, "not open for writing")
        self.identity, self.start, self.end = file.identity, start, start + length
        self.process, self.writable = process, writable
        require_unmapped(self.identity, self.start, self.end, by_writers=not writable)
        # SQLite rebuilds its -shm file, so nothing is lost with that.
        self.must_write_back = writable and not file.path.endswith(b"-shm")
        self._fd = os.dup(file.fd)
        _mappings.append(self)

    def close(self) -> None:
        _mappings.remove(self)
        os.close(self._fd)

    def write(self, offset: int, data: bytes, _appends: bool) -> int:
        """Write the copy back, as far as the file goes."""
        rest = data[: max(0, os.fstat(self._fd).st_size - offset)]
        while rest:
            written = os.pwrite(self._fd, rest, offset)
            rest, offset = rest[written:], offset + written
        return len(data)


_mappings: list[Mapping] = []


def require_unmapped(
    identity: int, start: int, end: int, *, by_writers: bool = False, unless_by: int = 0
) -> None:
    """Refuse what a mapped copy of these bytes would miss, or would later overwrite."""
    for each in _mappings:
        overlaps = each.identity == identity and max(start, each.start) < min(end, each.end)
        if overlaps and (each.writable or not by_writers) and each.process != unless_by:
            raise Refused(
                errno.EBUSY,
                "Under Gramine, a mapped part of a file cannot also be written or mapped for "
                "writing, and one that is mapped for writing cannot be read by another process, "
                "because enclaves share no memory. Use read and write. For SQLite in several "
                "processes, use its default journal in place of WAL.",
            )
