"""Locks on files. A caller that must wait is told EAGAIN, and asks again."""

import errno
import os
import struct
from typing import NamedTuple

from enclave.guest.shim.files import File
from enclave.guest.shim.nodes import Node, fail
from enclave.guest.shim.process import Kept, Process

_FLOCK = struct.Struct("<hh4xqqi4x")  # `struct flock`
_SHARED, _EXCLUSIVE, _UNLOCKED = range(3)
_GET, _SET_OR_WAIT, _GET_FOR_FILE = 5, 7, 36  # F_GETLK, F_SETLKW and F_OFD_GETLK
_END = 2**63


class Lock(NamedTuple):
    """A lock on a range. Those of `flock` lie on byte -1, and so never meet those of `fcntl`."""

    owner: Process | Kept
    kind: int
    start: int
    end: int


def flock(kept: Kept, operation: int) -> None:
    """As `flock`, whose `operation` is without LOCK_NB."""
    if kept.flags & os.O_PATH:
        fail(errno.EBADF)
    kind = {1: _SHARED, 2: _EXCLUSIVE, 8: _UNLOCKED}.get(operation)
    wanted = Lock(kept, fail(errno.EINVAL) if kind is None else kind, -1, 0)
    _set(kept.node, wanted._replace(kind=_UNLOCKED))  # or two that upgrade would wait for ever
    if _obstacle(kept.node, wanted):
        fail(errno.EAGAIN)
    _set(kept.node, wanted)


def lock(process: Process, file: File, command: int, request: bytes) -> bytes:
    """As `fcntl`. Returns the `struct flock` that the caller is left with."""
    kind, whence, start, length, _ = _FLOCK.unpack(request)
    if kind not in (_SHARED, _EXCLUSIVE, _UNLOCKED) or not os.SEEK_SET <= whence <= os.SEEK_END:
        fail(errno.EINVAL)
    start += file.content.size if whence == os.SEEK_END else file.offset if whence else 0
    start, end = sorted((start, start + length)) if length else (start, _END)
    if start < 0:
        fail(errno.EINVAL)
    wanted = Lock(file if command >= _GET_FOR_FILE else process, kind, start, min(end, _END))
    other = _obstacle(file.node, wanted)
    if command in (_GET, _GET_FOR_FILE):
        if not other:
            return struct.pack("<h", _UNLOCKED) + request[2:]
        pid = other.owner.pid if isinstance(other.owner, Process) else -1
        length = other.end - other.start if other.end < _END else 0
        return _FLOCK.pack(other.kind, os.SEEK_SET, other.start, length, pid)
    if kind != _UNLOCKED:
        file.require(writes=kind == _EXCLUSIVE)
    if other and command == _SET_OR_WAIT:
        _await(process, other.owner)
    if other:
        fail(errno.EAGAIN)
    _set(file.node, wanted)
    return request


def _await(process: Process, owner: object) -> None:
    blocker, seen = owner, []
    while isinstance(blocker, Process) and blocker not in seen:
        if blocker is process:
            fail(errno.EDEADLK)
        seen.append(blocker)
        blocker = blocker.awaits
    process.awaits = owner


def _obstacle(node: Node, wanted: Lock) -> Lock | None:
    locks: list[Lock] = node.locks
    for held in locks if wanted.kind != _UNLOCKED else ():
        overlaps = held.start < wanted.end and wanted.start < held.end
        if overlaps and held.owner is not wanted.owner and _EXCLUSIVE in (held.kind, wanted.kind):
            return held
    return None


def _set(node: Node, wanted: Lock) -> None:
    """Put `wanted` in place of what its owner has in that range."""
    locks = [] if wanted.kind == _UNLOCKED else [wanted]
    for held in node.locks:
        if held.owner is not wanted.owner:
            locks.append(held)
            continue
        if held.start < wanted.start:
            locks.append(held._replace(end=min(held.end, wanted.start)))
        if held.end > wanted.end:
            locks.append(held._replace(start=max(held.start, wanted.end)))
    node.locks[:] = locks
