"""An unsealed `write` folder. Its files are the host's, and their nodes add what Gramine lacks."""

import os
import socket
import stat
from contextlib import ExitStack, suppress

from enclave.guest.shim import FIXED_TIME
from enclave.guest.shim.differences import Refused
from enclave.guest.shim.nodes import Content, Folder, Node

_SPARE_DESCRIPTORS = 8  # for renewing the lease, and for refusing the next connection


def require_spare_descriptors() -> None:
    """A socket counts against both Gramine's limit and the host's."""
    try:
        with ExitStack() as spares:
            for _ in range(_SPARE_DESCRIPTORS):
                spares.enter_context(socket.socket())
    except OSError:
        raise Refused("descriptors") from None


class _Descriptor:
    """The content of a file of the host's."""

    open_now = 0

    def __init__(self, path: bytes, flags: int) -> None:
        if _Descriptor.open_now > _SPARE_DESCRIPTORS:  # the check is slow
            require_spare_descriptors()
        self._descriptor = os.open(path, flags)
        _Descriptor.open_now += 1

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def write(self, offset: int, data: bytes) -> int:
        return os.pwrite(self._descriptor, data, offset)

    def resize(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        _Descriptor.open_now -= 1
        os.close(self._descriptor)


class HostFile(Node):
    """A file of the host's."""

    def content(self, flags: int) -> Content:
        return _Descriptor(self.path, flags & os.O_ACCMODE)

    def set_mode(self, permissions: int) -> None:
        if self.links:
            os.chmod(self.path, permissions)
        super().set_mode(permissions)


class HostFolder(Folder, HostFile):
    """A folder of the host's, who may add to it at any time."""

    @property
    def is_empty(self) -> bool:
        return not os.listdir(self.path)

    def find(self, name: bytes) -> Node | None:
        try:
            found = os.stat(self._path_of(name))
        except FileNotFoundError:
            self.drop(name)
            return None
        node = self.children.get(name)
        if not node or stat.S_IFMT(node.mode) != stat.S_IFMT(found.st_mode):
            node = self.enter(name, HostFolder(0) if stat.S_ISDIR(found.st_mode) else HostFile(0))
            node.accessed = node.modified = node.changed = FIXED_TIME * 10**9
        node.mode, node.size = found.st_mode, found.st_size
        return node

    def listing(self) -> dict[bytes, Node]:
        found = {name: Node(0) for name in os.listdir(self.path)}
        for name in found:
            with suppress(OSError):  # Gramine cannot stat a FIFO of the host's, for one
                found[name] = self.find(name) or found[name]
        return found

    def make_file(self, name: bytes, permissions: int) -> Node:
        # Its maker may write to it whatever its mode, which `open` sets afterwards.
        os.close(os.open(self._path_of(name), os.O_CREAT | os.O_EXCL, permissions | 0o600))
        return super().add(name, HostFile(stat.S_IFREG | permissions | 0o600))

    def make_folder(self, name: bytes, permissions: int) -> Node:
        os.mkdir(self._path_of(name), permissions)
        return super().add(name, HostFolder(permissions))

    def add(self, name: bytes, node: Node) -> Node:
        raise Refused("host_link")

    def remove(self, name: bytes) -> None:
        (os.rmdir if isinstance(self.children[name], Folder) else os.unlink)(self._path_of(name))
        super().remove(name)

    def move(self, name: bytes, folder: Folder, new_name: bytes) -> None:
        old, new = self._path_of(name), folder.path + b"/" + new_name
        if isinstance(self.children[name], Folder):
            _move_folder(old, new)
        else:
            os.rename(old, new)
        super().move(name, folder, new_name)

    def _path_of(self, name: bytes) -> bytes:
        return self.path + b"/" + name


def _move_folder(old: bytes, new: bytes) -> None:
    """Gramine renames only files. If one step fails, all are undone. `new` is absent or empty."""
    with ExitStack() as undo:
        with suppress(FileNotFoundError):
            _remove_folder(new, undo)
        _move_files(old, new, undo)
        undo.pop_all()


def _move_files(old: bytes, new: bytes, undo: ExitStack) -> None:
    mode = stat.S_IMODE(os.stat(old).st_mode)
    os.mkdir(new, 0o700)
    undo.callback(os.rmdir, new)
    os.chmod(old, 0o700)
    undo.callback(os.chmod, old, mode)
    for name in os.listdir(old):
        source, target = old + b"/" + name, new + b"/" + name
        if os.path.isdir(source):
            _move_files(source, target, undo)
        else:
            os.rename(source, target)
            undo.callback(os.rename, target, source)
    _remove_folder(old, undo)
    os.chmod(new, mode)
    undo.callback(os.chmod, new, 0o700)


def _remove_folder(path: bytes, undo: ExitStack) -> None:
    mode = stat.S_IMODE(os.stat(path).st_mode)
    os.rmdir(path)
    undo.callback(os.mkdir, path, mode)
