"""An open file that the supervisor keeps for the agent's processes, which share its offset."""

import errno
import os
import stat
import struct
from collections.abc import Iterator

from enclave.guest.shim import STAND_IN

_STATUS = struct.Struct("<3Q3I4xQ3q6q24x")  # the kernel's `struct stat`
_ENTRY = struct.Struct("<QqHB")  # and its `struct linux_dirent64`, which a name follows
_DT_DIR, _DT_REG = 4, 8
_BLOCK_BYTES = 64 * 1024  # programs size their buffers by it, and each request has a fixed cost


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


class File:
    """One `open` of a file or a folder."""

    def __init__(self, path: bytes, flags: int, mode: int) -> None:
        self.path = path.rstrip(b"/")
        if flags & os.O_TRUNC and _mappings and os.path.exists(path):
            found = os.stat(path)
            require_unmapped(found.st_ino, 0, found.st_size)
        self.fd = os.open(path, flags & ~os.O_APPEND, mode)
        self.inode = os.fstat(self.fd).st_ino
        self.can_write = flags & os.O_ACCMODE != os.O_RDONLY
        self._entries: list[bytes] | None = None
        self._listed = 0

    def close(self) -> None:
        os.close(self.fd)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, offset: int, length: int) -> bytes:
        """A negative offset is the file's own."""
        return os.read(self.fd, length) if offset < 0 else os.pread(self.fd, length, offset)

    def write(self, offset: int, data: bytes, appends: bool) -> int:
        if offset >= 0:
            require_unmapped(self.inode, offset, offset + len(data))
            return os.pwrite(self.fd, data, offset)
        if appends or _mappings:
            offset = os.lseek(self.fd, 0, os.SEEK_END if appends else os.SEEK_CUR)
            require_unmapped(self.inode, offset, offset + len(data))
        return os.write(self.fd, data)

    def resize(self, size: int) -> None:
        require_unmapped(self.inode, size, self.size)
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
        os.close(os.open(f"{STAND_IN}{self.inode}", os.O_CREAT, stat.S_IRUSR))


class Mapping:
    """A part of a file of which one process holds a copy, made with `MAP_SHARED`."""

    def __init__(self, file: File, start: int, length: int, writable: bool) -> None:
        if writable and not file.can_write:
            raise PermissionError(errno.EACCES, "not open for writing")
        self.inode, self.start, self.end = file.inode, start, start + length
        self.writable = writable
        require_unmapped(self.inode, self.start, self.end, by_writers=not writable)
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


def require_unmapped(inode: int, start: int, end: int, *, by_writers: bool = False) -> None:
    """Refuse what a mapped copy of these bytes would miss, or would later overwrite."""
    for each in _mappings:
        overlaps = each.inode == inode and max(start, each.start) < min(end, each.end)
        if overlaps and (each.writable or not by_writers):
            raise Refused(
                errno.EBUSY,
                "Under Gramine, a mapped part of a file cannot also be written or mapped for "
                "writing, because enclaves share no memory. Use read and write. For SQLite in "
                "several processes, use its default journal in place of WAL.",
            )
