"""The folders that the agent's processes share, and how a path is followed through them."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from enclave.contract import config, layout
from enclave.guest import shim
from enclave.guest.shim.host import HostFolder
from enclave.guest.shim.nodes import Folder, Link, Node, Regular, fail

_IN_MEMORY = "/tmp", layout.SECRETS_FOLDER, shim.SHARED_MEMORY, shim.CONSOLE, shim.TERMINALS  # noqa: S108
_MAX_LINKS, _MAX_NAME_BYTES = 40, 255


class Elsewhere(Exception):
    """The path leads out of the shared folders. `path` is where, with no link or dots left."""

    def __init__(self, path: bytes) -> None:
        self.path = path


class Place(NamedTuple):
    """Where a path ends. A topmost folder, ".", ".." and a descriptor have no `folder`."""

    folder: Folder | None
    name: bytes
    node: Node | None
    wants_folder: bool = False  # the path ended in a slash


class Tree:
    """Outside its folders there are no links, so there a path is followed as text."""

    def __init__(self, folders: Sequence[config.Folder]) -> None:
        sealed = [each["path"] for each in folders if each["sealed"]]
        of_the_host = [f["path"] for f in folders if f["mode"] == "write" and not f["sealed"]]
        self.roots = {os.fsencode(path): Folder(0o700) for path in (*_IN_MEMORY, *sealed)}
        for path in map(os.fsencode, of_the_host):
            self.roots[path] = HostFolder(0o755)
        for device, (path, root) in enumerate(self.roots.items(), 2):
            root.name, root.device, root.links = path, device, 1

    def walk(self, start: Node | None, path: bytes, *, follows: bool, edits: bool = False) -> Place:
        """`follows` is about a link at the end. With `edits`, even a slash does not follow it."""
        here: Node | bytes = b"" if start is None or path[:1] == b"/" else start
        rest, slash, links = _names(path), path[-1:] == b"/", 0
        while rest:
            name = rest.pop()
            if isinstance(here, bytes):
                text = {b".": here, b"..": here.rpartition(b"/")[0]}.get(name, here + b"/" + name)
                here = self.roots.get(text, text)
                continue
            if not isinstance(here, Folder):
                fail(errno.ENOTDIR)
            here.require(os.X_OK)
            if len(name) > _MAX_NAME_BYTES:
                fail(errno.ENAMETOOLONG)
            if name in (b".", b".."):
                here = here if name == b"." else here.parent or here.name.rpartition(b"/")[0]
                continue
            node = here.find(name) if here.links else fail(errno.ENOENT)
            if isinstance(node, Link) and (rest or follows or (slash and not edits)):
                if (links := links + 1) > _MAX_LINKS:
                    fail(errno.ELOOP)
                slash = slash or (not rest and node.target[-1:] == b"/")
                here = b"" if node.target[:1] == b"/" else here
                rest += _names(node.target)
            elif rest:
                here = node or fail(errno.ENOENT)
            elif slash and node and not isinstance(node, Folder):
                fail(errno.ENOTDIR)
            else:
                return Place(here, name, node, slash)
        if isinstance(here, bytes):
            raise Elsewhere(here + b"/" if slash or not here else here)
        return Place(None, b"", here)

    def take_over(self, folder: str) -> None:
        """Move in what the supervisor wrote to Gramine's own folder of that name, as a secret."""
        _take_over(os.fsencode(folder), self.roots[os.fsencode(folder)])

    # The rest is a `Disk`, for opening and sealing folders.

    def listdir(self, path: bytes) -> list[bytes]:
        folder = self._node(path)
        folder.require(os.R_OK)
        return list(folder.listing()) if isinstance(folder, Folder) else fail(errno.ENOTDIR)

    def mode_and_size(self, path: bytes) -> tuple[int, int]:
        node = self._node(path)
        return node.mode, node.content(os.O_RDONLY).size

    @contextmanager
    def reading(self, path: bytes) -> Iterator[Callable[[int], bytes]]:
        node = self._node(path)
        node.require(os.R_OK)
        content, offset = node.content(os.O_RDONLY), 0

        def read(length: int) -> bytes:
            nonlocal offset
            offset += len(data := content.read(offset, length))
            return data

        yield read

    def make_folder(self, path: bytes, mode: int) -> None:
        self._add(path, Folder(mode))

    @contextmanager
    def making_file(self, path: bytes, mode: int) -> Iterator[Callable[[memoryview], object]]:
        content = self._add(path, Regular(mode)).content(os.O_WRONLY)
        yield lambda data: content.write(content.size, bytes(data))

    def set_mode(self, path: bytes, mode: int) -> None:
        self._node(path).set_mode(mode)

    def _add(self, path: bytes, node: Node) -> Node:
        folder, name, old, _ = self.walk(None, path, follows=False)
        return folder.add(name, node) if folder and not old else fail(errno.EEXIST)

    def _node(self, path: bytes) -> Node:
        return self.walk(None, path, follows=False).node or fail(errno.ENOENT)


def _names(path: bytes) -> list[bytes]:
    return [name for name in reversed(path.split(b"/")) if name]


def _take_over(path: bytes, folder: Folder) -> None:
    for name in os.listdir(path):
        inner = path + b"/" + name
        if os.path.isdir(inner):
            known = folder.find(name)
            if not isinstance(known, Folder):
                folder.add(name, known := Folder(0o755))
            _take_over(inner, known)
            continue
        node = Regular(stat.S_IMODE(os.stat(inner).st_mode))
        content = node.content(os.O_WRONLY)
        with open(inner, "rb", buffering=0) as file:
            while data := file.read(shim.MAX_PAYLOAD_BYTES):
                content.write(content.size, data)
        os.unlink(inner)
        folder.add(name, node)  # last, so that no reader finds half of a secret
