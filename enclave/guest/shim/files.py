"""An open file that the supervisor keeps for the agent's processes, which share its offset."""

import errno
import os
import stat
import struct
from collections.abc import Iterator

from enclave.guest.shim import mappings
from enclave.guest.shim.nodes import Folder, Node, Pieces, fail
from enclave.guest.shim.process import Kept, Process

_ENTRY = struct.Struct("<QqHB")  # the kernel's `struct linux_dirent64`, which a name follows
_MAX_OFFSET = 2**63 - 1


class File(Kept):
    """One `open` of a file or a folder. Where it takes an offset, a negative one is its own."""

    def __init__(self, node: Node, flags: int) -> None:
        super().__init__(node, flags)
        self.content = Pieces() if flags & os.O_PATH else node.content(flags)
        self.offset = 0
        self._entries: list[bytes] | None = None

    def close(self) -> None:
        self.content.close()

    def status(self) -> bytes:
        has_content = stat.S_ISREG(self.node.mode) and not self.flags & os.O_PATH
        return self.node.status(self.content.size if has_content else None)

    def require(self, *, writes: bool, otherwise: int = errno.EBADF) -> None:
        unfit = os.O_RDONLY if writes else os.O_WRONLY
        if self.flags & os.O_PATH or self.flags & os.O_ACCMODE == unfit:
            fail(otherwise)

    def read(self, process: Process, offset: int, length: int) -> tuple[bytes, int]:
        """Also returns where it read."""
        self.require(writes=False)
        if isinstance(self.node, Folder):
            fail(errno.EISDIR)
        start = self.offset if offset < 0 else offset
        data = self.content.read(start, length)
        mappings.require_readable(self.node, start, start + len(data), process)
        self.offset += len(data) if offset < 0 else 0
        return data, start

    def write(self, offset: int, data: bytes) -> int:
        self.require(writes=True)
        start = self.offset if offset < 0 else offset
        start = self.content.size if self.flags & os.O_APPEND else start
        if start + len(data) > _MAX_OFFSET:
            fail(errno.EFBIG)
        mappings.note_change(self.node, start, start + len(data))
        written = self.content.write(start, data)
        self.node.touch()
        self.offset = start + written if offset < 0 else self.offset
        return written

    def resize(self, size: int) -> None:
        if size < 0:
            fail(errno.EINVAL)
        mappings.note_change(self.node, size, self.content.size)
        self.content.resize(size)
        self.node.touch()

    def seek(self, offset: int, whence: int) -> int:
        size = self.content.size if whence > os.SEEK_CUR else 0
        if whence in (os.SEEK_DATA, os.SEEK_HOLE):  # as for a file with no holes
            if not 0 <= offset < size:
                fail(errno.ENXIO)
            offset = size if whence == os.SEEK_HOLE else offset
        elif whence in (os.SEEK_CUR, os.SEEK_END):
            offset += self.offset if whence == os.SEEK_CUR else size
        elif whence != os.SEEK_SET:
            fail(errno.EINVAL)
        self.offset = offset if 0 <= offset <= _MAX_OFFSET else fail(errno.EINVAL)
        return offset

    def entries(self, room: int) -> bytes:
        """The next of a folder's entries, as `getdents64` gives them."""
        if self._entries is None or not self.offset:
            self._entries = list(self._list())
        found = bytearray()
        while self.offset < len(self._entries):
            if len(found) + len(entry := self._entries[self.offset]) > room:
                break
            found += entry
            self.offset += 1
        return bytes(found)

    def _list(self) -> Iterator[bytes]:
        folder = self.node if isinstance(self.node, Folder) else fail(errno.ENOTDIR)
        children = folder.listing() if folder.links else fail(errno.ENOENT)
        nodes = {b".": folder, b"..": folder.parent or folder, **children}
        for place, (name, node) in enumerate(nodes.items(), 1):
            yield pack_entry(name, node.inode, node.mode, place)


def pack_entry(name: bytes, inode: int, mode: int, next_place: int) -> bytes:
    """One entry of a listing."""
    length = (_ENTRY.size + len(name) + 8) // 8 * 8
    return (_ENTRY.pack(inode, next_place, length, mode >> 12) + name).ljust(length, b"\0")
