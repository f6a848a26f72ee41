"""The requests that name a file. Each does what Linux's system call of that name does.

`start` is the number of the open folder that a relative path begins in. With an empty path, the
request is about that descriptor itself. A call that is about two names has a NUL between them.
"""
# ruff: noqa: A001, D103 (each function is named after its system call)

import errno
import os
import stat as modes
import sys
import time

from enclave.guest.shim import FIXED_TIME
from enclave.guest.shim.files import File
from enclave.guest.shim.nodes import OWNER, Folder, Link, Node, Regular, fail
from enclave.guest.shim.pipes import Channel, Semaphore, Stream
from enclave.guest.shim.process import Kept, Process, Reply
from enclave.guest.shim.tree import Elsewhere, Place

_NOW, _UNCHANGED = 2**63 - 1, -(2**63)  # as times
_NO_REPLACE = 1
_ONLY_FOR_OPENING = os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_NOCTTY | os.O_CLOEXEC
_ACCESS = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK}


def _place(process: Process, start: int, path: bytes, follows: int, edits: bool = False) -> Place:
    node = process.get(start, Kept).node if start else None
    return process.tree.walk(node, path, follows=bool(follows), edits=edits)


def _node(process: Process, start: int, path: bytes, follows: int) -> Node:
    return _place(process, start, path, follows).node or fail(errno.ENOENT)


def _editable(place: Place, otherwise: int) -> Folder:
    folder = place.folder or fail(otherwise)
    folder.require(os.W_OK)
    return folder


def _vacant(place: Place, *, for_folder: bool = False) -> Folder:
    if place.node:
        fail(errno.EEXIST)
    if place.wants_folder and not for_folder:
        fail(errno.ENOENT)
    return _editable(place, errno.EEXIST)


def open(process: Process, start: int, flags: int, mode: int, _: int, path: bytes) -> Reply:
    """The extra says that a FIFO has no other end yet, and the answer is the file's status."""
    is_new = flags & os.O_CREAT and flags & os.O_EXCL
    place = _place(process, start, path, not is_new and not flags & os.O_NOFOLLOW)
    node, access = place.node, _ACCESS.get(flags & os.O_ACCMODE, os.R_OK | os.W_OK)
    access |= os.W_OK if flags & os.O_TRUNC else 0
    if flags & os.O_CREAT and not node:
        folder = fail(errno.EISDIR) if place.wants_folder else _vacant(place)
        file = File(folder.make_file(place.name, mode), flags & ~_ONLY_FOR_OPENING)
        if modes.S_IMODE(file.node.mode) != mode:
            file.node.set_mode(mode)
        return process.keep(file), 0, file.status()
    node = fail(errno.EEXIST) if is_new else node or fail(errno.ENOENT)
    if flags & os.O_DIRECTORY and not isinstance(node, Folder):
        fail(errno.ENOTDIR)
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        node = _unnamed(node, mode)
    elif not flags & os.O_PATH:
        _require_openable(node, access, flags)
        if isinstance(node, Stream):
            end = node.open(flags & ~_ONLY_FOR_OPENING)
            return process.keep(end), not end.has_peer, end.status()
        if flags & os.O_TRUNC:
            _resize(node, 0)
    file = File(node, flags & ~_ONLY_FOR_OPENING)
    return process.keep(file), 0, file.status()


def _require_openable(node: Node, access: int, flags: int) -> None:
    if isinstance(node, Link):
        fail(errno.ELOOP)
    if isinstance(node, Folder) and (access & os.W_OK or flags & os.O_CREAT):
        fail(errno.EISDIR)
    node.require(access)
    if modes.S_ISSOCK(node.mode):
        fail(errno.ENXIO)


def _unnamed(folder: Node, mode: int) -> Node:
    if type(folder) is not Folder:  # for the host's, callers make a file and remove it
        fail(errno.EOPNOTSUPP)
    folder.require(os.W_OK | os.X_OK)
    node = Regular(mode)
    node.parent, node.name, node.device = folder, b"#%d" % node.inode, folder.device
    return node


def _resize(node: Node, size: int) -> None:
    file = File(node, os.O_WRONLY)
    try:
        file.resize(size)
    finally:
        file.close()


def measured(process: Process, _: int, error: int, _b: int, _c: int, path: bytes) -> Reply:
    """Open a verified copy of a file that Gramine gave `error` for, if the index has that file."""
    importer, name = sys.modules["_enclave_importer"], os.fsdecode(path)
    if not (entry := importer.measured_file(name)):
        return error
    file = File(node := Regular(0o444), os.O_RDONLY)
    file.content.write(0, importer.read_verified(name, entry))
    node.name, node.links = path, 1
    node.accessed = node.modified = node.changed = FIXED_TIME * 10**9
    return process.keep(file), 0, file.status()


def stat(process: Process, start: int, _a: int, _b: int, follows: int, path: bytes) -> Reply:
    return (_node(process, start, path, follows) if path else process.get(start, Kept)).status()


def access(process: Process, start: int, mode: int, _b: int, follows: int, path: bytes) -> None:
    _node(process, start, path, follows).require(mode)


def enter(process: Process, start: int, _a: int, _b: int, _c: int, path: bytes) -> Reply:
    """For `chdir`: the process holds its working folder open."""
    if not isinstance(node := _node(process, start, path, True), Folder):
        fail(errno.ENOTDIR)
    node.require(os.X_OK)
    return process.keep(File(node, os.O_PATH))


def mkdir(process: Process, start: int, mode: int, _b: int, _c: int, path: bytes) -> None:
    place = _place(process, start, path.rstrip(b"/"), False)
    _vacant(place, for_folder=True).make_folder(place.name, mode)


def mknod(process: Process, start: int, mode: int, device: int, _c: int, path: bytes) -> None:
    """A FIFO with a device number is a semaphore, whose value is one less."""
    place = _place(process, start, path, False, edits=True)
    folder = _vacant(place)
    if modes.S_ISFIFO(mode):
        channel = Semaphore(device - 1) if device else Channel(reopens=True)
        folder.add(place.name, Stream(mode, channel))
    elif modes.S_ISSOCK(mode):
        folder.add(place.name, Node(mode))
    elif modes.S_IFMT(mode) in (0, modes.S_IFREG):
        folder.make_file(place.name, modes.S_IMODE(mode))
    else:
        fail(errno.EPERM)


def symlink(process: Process, start: int, _a: int, _b: int, _c: int, both: bytes) -> None:
    path, target = both.split(b"\0")
    place = _place(process, start, path, False, edits=True)
    _vacant(place).add(place.name, Link(target or fail(errno.ENOENT)))


def readlink(process: Process, start: int, room: int, _b: int, _c: int, path: bytes) -> Reply:
    node = _node(process, start, path, False)
    target = node.target[:room] if isinstance(node, Link) else fail(errno.EINVAL)
    return len(target), 0, target


def locate(process: Process, start: int, room: int, _b: int, _c: int, path: bytes) -> Reply:
    """A path with no link in it, as /proc/self/fd gives. The extra says that it is out of date."""
    node = _node(process, start, path, True)
    kind = b"socket" if modes.S_ISSOCK(node.mode) else b"pipe"
    found = (node.path if node.name else b"%s:[%d]" % (kind, node.inode))[:room]
    return len(found), not node.links, found


def _both(process: Process, starts: tuple[int, int], follows: int, both: bytes) -> list[Place]:
    places = []
    for start, path, follow in zip(starts, both.split(b"\0"), (follows, False), strict=True):
        try:
            places.append(_place(process, start, path, follow, edits=not follow))
        except Elsewhere:
            continue
    if len(places) < 2:
        fail(errno.EXDEV if places else errno.EROFS)
    old, new = places
    node = old.node or fail(errno.ENOENT)
    if new.folder and new.folder.device != node.device:
        fail(errno.EXDEV)
    return places


def link(process: Process, start: int, new_start: int, _b: int, follows: int, both: bytes) -> None:
    old, new = _both(process, (start, new_start), follows, both)
    folder = _vacant(new)
    if not old.node or isinstance(old.node, Folder):
        fail(errno.EPERM)
    folder.add(new.name, old.node).changed = time.time_ns()


def rename(process: Process, start: int, new_start: int, flags: int, _c: int, both: bytes) -> None:
    if flags & ~_NO_REPLACE:
        fail(errno.EINVAL)
    old, new = _both(process, (start, new_start), False, both)
    inside = old.node.path + b"/" if isinstance(old.node, Folder) else None
    if inside and new.folder and (new.folder.path + b"/").startswith(inside):
        fail(errno.EINVAL)
    source, target = _editable(old, errno.EBUSY), _editable(new, errno.EBUSY)
    if flags and new.node:
        fail(errno.EEXIST)
    if old.node is new.node:
        return
    if isinstance(old.node, Folder):
        if new.node:
            _require_empty(new.node)
    elif isinstance(new.node, Folder) or new.wants_folder:
        fail(errno.EISDIR if new.node else errno.ENOTDIR)
    source.move(old.name, target, new.name)


def _require_empty(node: Node) -> None:
    if not isinstance(node, Folder):
        fail(errno.ENOTDIR)
    if not node.is_empty:
        fail(errno.ENOTEMPTY)


def rmdir(process: Process, start: int, _a: int, _b: int, _c: int, path: bytes) -> None:
    place = _place(process, start, path, False, edits=True)
    node = place.node or fail(errno.ENOENT)
    folder = _editable(place, errno.EINVAL if node.parent else errno.EBUSY)
    _require_empty(node)
    folder.remove(place.name)


def unlink(process: Process, start: int, _a: int, _b: int, _c: int, path: bytes) -> None:
    place = _place(process, start, path, False, edits=True)
    if isinstance(place.node or fail(errno.ENOENT), Folder):
        fail(errno.EISDIR)
    _editable(place, errno.EISDIR).remove(place.name)


def chmod(process: Process, start: int, mode: int, _b: int, _c: int, path: bytes) -> None:
    _node(process, start, path, True).set_mode(mode)


def chown(process: Process, start: int, user: int, group: int, follows: int, path: bytes) -> None:
    _node(process, start, path, follows)
    if user not in (-1, OWNER[0]) or group not in (-1, OWNER[1]):
        fail(errno.EPERM)


def utime(
    process: Process, start: int, accessed: int, modified: int, follows: int, path: bytes
) -> None:
    node = _node(process, start, path, follows)
    node.changed = now = time.time_ns()
    node.accessed = {_NOW: now, _UNCHANGED: node.accessed}.get(accessed, accessed)
    node.modified = {_NOW: now, _UNCHANGED: node.modified}.get(modified, modified)


def truncate(process: Process, start: int, size: int, _b: int, _c: int, path: bytes) -> None:
    node = _node(process, start, path, True)
    _require_openable(node, os.W_OK, 0)
    _resize(node if modes.S_ISREG(node.mode) else fail(errno.EINVAL), size)
