"""Files, folders and links in the supervisor's memory. Gramine's own have no links or times."""

import errno
import os
import stat
import struct
import time
from itertools import count
from typing import Any, NoReturn, Protocol

from enclave.guest.shim.differences import Refused

OWNER = os.getuid(), os.getgid()

_STATUS = struct.Struct("<3Q3I4xQ3q6q24x")  # the kernel's `struct stat`
_PIECE_BYTES = 64 * 1024  # also `st_blksize`, by which programs size their buffers
_SPARE_BYTES = 16 * 2**20  # files leave the supervisor at least half of this, to close the run
_NODE_BYTES = 4096  # more than one takes, with its name
_NANOSECONDS = 10**9

_inodes = count(2)
_unchecked = 0  # bytes taken since the spare memory was last found


def fail(number: int) -> NoReturn:
    """Give the caller this errno."""
    raise OSError(number, os.strerror(number))


class Content(Protocol):
    """The bytes of a regular file."""

    @property
    def size(self) -> int: ...
    def read(self, offset: int, length: int) -> bytes: ...
    def write(self, offset: int, data: bytes) -> int: ...
    def resize(self, size: int) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Pieces:
    """Content in memory. It is never copied as it grows, and a hole takes no room."""

    def __init__(self) -> None:
        self.size = 0
        # For checkpoints: a count of the changes, and the last change of each piece.
        self.version = 0
        self.versions: dict[int, int] = {}
        self._pieces: dict[int, bytearray] = {}

    def read(self, offset: int, length: int) -> bytes:
        end, found = min(offset + length, self.size), []
        while offset < end:
            number, start = divmod(offset, _PIECE_BYTES)
            part = min(end - offset, _PIECE_BYTES - start)
            found.append(self._pieces.get(number, b"")[start : start + part].ljust(part, b"\0"))
            offset += part
        return b"".join(found)

    def write(self, offset: int, data: bytes) -> int:
        require_spare_memory(self._growth(offset, offset + len(data)))  # so it is whole or absent
        rest = memoryview(data)
        while rest:
            number, start = divmod(offset, _PIECE_BYTES)
            part, rest = rest[: _PIECE_BYTES - start], rest[_PIECE_BYTES - start :]
            piece = self._pieces.setdefault(number, bytearray())
            piece += bytes(max(0, start - len(piece)))
            piece[start : start + len(part)] = part
            offset += len(part)
            self.size = max(self.size, offset)
            self.versions[number] = self.version + 1
        self.version += 1
        return len(data)

    def _growth(self, start: int, end: int) -> int:
        growth = 0
        for first in range(start - start % _PIECE_BYTES, end, _PIECE_BYTES):
            had = len(self._pieces.get(first // _PIECE_BYTES, b""))
            growth += max(0, min(end - first, _PIECE_BYTES) - had) + (0 if had else _NODE_BYTES)
        return growth

    def resize(self, size: int) -> None:
        if size < self.size:
            last, length = divmod(size, _PIECE_BYTES)
            self._pieces = {n: piece for n, piece in self._pieces.items() if n <= last}
            del self._pieces.get(last, bytearray())[length:]
            self.versions = {n: at for n, at in self.versions.items() if n < last}
            self.versions[last] = self.version + 1
        self.size = size
        self.version += 1

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


def require_spare_memory(size: int) -> None:
    """Refuse to keep `size` more bytes for the agent if the supervisor would have too few left."""
    global _unchecked
    _unchecked += size
    if size and _unchecked >= _SPARE_BYTES // 2:  # the check is slow
        try:
            bytes(_SPARE_BYTES)
        except MemoryError:
            raise Refused("full") from None
        _unchecked = 0


class Node:
    """Anything that can have a name. `parent` and `name` are the last that it was given."""

    size = 0

    def __init__(self, mode: int) -> None:
        self.mode, self.inode, self.device, self.links = mode, next(_inodes), 1, 0
        self.accessed = self.modified = self.changed = time.time_ns()
        self.parent: Folder | None = None
        self.name = b""  # of a topmost folder, its whole path
        self.locks: list[Any] = []  # for `locks.py`
        self.mappings: list[Any] = []  # for `mappings.py`

    @property
    def path(self) -> bytes:
        node, names = self, [self.name]
        while node.parent:
            node = node.parent
            names.append(node.name)
        return b"/".join(reversed(names))

    def require(self, access: int) -> None:
        """All of the agent's processes have one user, who owns everything here."""
        if access & ~(self.mode >> 6):
            fail(errno.EACCES)

    def touch(self) -> None:
        self.modified = self.changed = time.time_ns()

    def set_mode(self, permissions: int) -> None:
        self.mode, self.changed = stat.S_IFMT(self.mode) | permissions, time.time_ns()

    def status(self, size: int | None = None) -> bytes:
        size = self.size if size is None else size
        return _STATUS.pack(
            *(self.device, self.inode, self.links, self.mode, *OWNER, 0),
            *(size, _PIECE_BYTES, -(-size // 512)),
            *divmod(self.accessed, _NANOSECONDS),
            *divmod(self.modified, _NANOSECONDS),
            *divmod(self.changed, _NANOSECONDS),
        )

    def content(self, flags: int) -> Content:
        """For one `open`, which closes it. Only a regular file has any."""
        return Pieces()


class Regular(Node):
    """A regular file."""

    def __init__(self, permissions: int) -> None:
        super().__init__(stat.S_IFREG | permissions)
        self._content = Pieces()

    def status(self, size: int | None = None) -> bytes:
        return super().status(self._content.size)

    def content(self, flags: int) -> Content:
        return self._content


class Link(Node):
    """A symbolic link."""

    def __init__(self, target: bytes) -> None:
        super().__init__(stat.S_IFLNK | 0o777)
        require_spare_memory(len(target))
        self.target, self.size = target, len(target)


class Folder(Node):
    """A folder. Its methods check nothing: their callers have."""

    size = 4096

    def __init__(self, permissions: int) -> None:
        super().__init__(stat.S_IFDIR | permissions)
        self.children: dict[bytes, Node] = {}

    @property
    def is_empty(self) -> bool:
        return not self.children

    def find(self, name: bytes) -> Node | None:
        return self.children.get(name)

    def listing(self) -> dict[bytes, Node]:
        return dict(self.children)

    def make_file(self, name: bytes, permissions: int) -> Node:
        return self.add(name, Regular(permissions))

    def make_folder(self, name: bytes, permissions: int) -> Node:
        return self.add(name, Folder(permissions))

    def add(self, name: bytes, node: Node) -> Node:
        require_spare_memory(_NODE_BYTES)
        self.touch()
        return self.enter(name, node)

    def remove(self, name: bytes) -> None:
        self.touch()
        self.drop(name)

    def move(self, name: bytes, folder: "Folder", new_name: bytes) -> None:
        folder.enter(new_name, self.children[name])
        self.drop(name)
        self.touch()
        folder.touch()

    def enter(self, name: bytes, node: Node) -> Node:
        """Give `node` this name in one step, even if another has it."""
        if old := self.children.get(name):
            old.links -= 1
        node.parent, node.name, node.device = self, name, self.device
        node.links += 1
        self.children[name] = node
        return node

    def drop(self, name: bytes) -> None:
        if old := self.children.pop(name, None):
            old.links -= 1
