"""The requests about what a process holds open, and about the process itself.

Each takes the process, then the request's id, a, b, c and bytes.
"""
# ruff: noqa: A001, D103 (each function is named after its system call)

import errno
import stat
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

from enclave.guest.shim import BLOCK_BYTES, locks, mappings
from enclave.guest.shim.differences import DIFFERENCES, Refused
from enclave.guest.shim.files import File
from enclave.guest.shim.mappings import Mapping
from enclave.guest.shim.nodes import Node
from enclave.guest.shim.pipes import End, new_pipe, new_socket_pair
from enclave.guest.shim.process import Kept, Process, Reply, note_signal, unexplained
from enclave.guest.shim.terminals import Terminal

_turns: dict[int, int] = {}  # how often each of Gramine's own descriptors has been claimed
_lockable: defaultdict[bytes, Node] = defaultdict(partial(Node, stat.S_IFREG))


def release(process: Process, number: int, *_: Any) -> None:
    process.release(number)


def read(process: Process, number: int, offset: int, length: int, peeks: int, _: bytes) -> Reply:
    if isinstance(end := process.held.get(number), End):
        return end.read(process, length, bool(peeks))
    data, start = process.get(number, File).read(process, offset, length)
    return len(data), start, data


def write(process: Process, number: int, offset: int, overfills: int, _c: int, data: bytes) -> int:
    kept = process.held.get(number)
    if isinstance(kept, End):
        return kept.write(data, bool(overfills))
    if isinstance(kept, Mapping):
        return kept.write_back(offset, data)
    return process.get(number, File).write(offset, data)


def pending(process: Process, number: int, *_: Any) -> int:
    if isinstance(file := process.held.get(number), File):
        return max(0, file.content.size - file.offset)
    end = process.get(number, End)
    return channel.pending if (channel := end.source or end.sink) else 0


def seek(process: Process, number: int, offset: int, whence: int, *_: Any) -> int:
    return process.get(number, File, errno.ESPIPE).seek(offset, whence)


def entries(process: Process, number: int, room: int, *_: Any) -> Reply:
    found = process.get(number, File, errno.ENOTDIR).entries(room)
    return len(found), 0, found


def resize(process: Process, number: int, size: int, only_grows: int, *_: Any) -> None:
    file = process.get(number, File)
    file.require(writes=True, otherwise=errno.EBADF if only_grows else errno.EINVAL)
    file.resize(max(size, file.content.size) if only_grows else size)


def sync(process: Process, number: int, *_: Any) -> None:
    process.get(number, File).content.sync()


def flags(process: Process, number: int, new: int, mask: int, *_: Any) -> int:
    """Set the flags in `mask`, and return them all."""
    file = process.get(number, File)
    file.flags = file.flags & ~mask | new & mask
    return file.flags


def pipe(process: Process, *_: Any) -> Reply:
    reader, writer = new_pipe()
    return process.keep(reader), process.keep(writer), b""


def socketpair(process: Process, *_: Any) -> Reply:
    one, other = new_socket_pair()
    return process.keep(one), process.keep(other), b""


def shutdown(process: Process, number: int, how: int, *_: Any) -> None:
    process.get(number, End).shut_down(how)


def await_peer(process: Process, number: int, *_: Any) -> int:
    return 0 if process.get(number, End).has_peer else -errno.EAGAIN


def is_attached(process: Process, number: int, *_: Any) -> int:
    return process.get(number, End).is_attached(process)


def control(process: Process, number: int, request: int, _b: int, _c: int, data: bytes) -> Reply:
    node = process.get(number, Kept).node
    return node.control(process, request, data) if isinstance(node, Terminal) else -errno.ENOTTY


def lockable(process: Process, _: int, flags: int, _b: int, _c: int, path: bytes) -> int:
    """Something to lock in place of a file that Gramine keeps. `view.py` names its copies so."""
    name = path.removesuffix(b" (deleted)").replace(b"/", b"|")
    return process.keep(File(_lockable[name.rpartition(b"||")[2][-200:].lstrip(b"|")], flags))


def lock(process: Process, number: int, command: int, _b: int, _c: int, data: bytes) -> Reply:
    return locks.lock(process, process.get(number, File), command, data)


def flock(process: Process, number: int, operation: int, *_: Any) -> None:
    locks.flock(process.get(number, Kept), operation)


def map(process: Process, number: int, offset: int, length: int, writes: int, _: bytes) -> Reply:
    """The extra says whether the copy is exchanged."""
    file = process.get(number, File)
    for access in {False, bool(writes)}:
        file.require(writes=access, otherwise=errno.EACCES)
    mapping = Mapping(file, file.content, offset, offset + length, bool(writes))
    mapping.stale[process] = set()
    return process.keep(mapping), mapping.is_exchanged, b""


def publish(process: Process, number: int, offset: int, _b: int, _c: int, both: bytes) -> None:
    """The blocks take effect together, just before the process's next request of another kind."""
    process.published.append(partial(process.get(number, Mapping).merge, process, offset, both))


def fetch(process: Process, *_: Any) -> Reply:
    return mappings.fetch(process)


def refresh(process: Process, number: int, *_: Any) -> None:
    """Forget what the process has of a mapping, or that it was signalled through a stand-in."""
    if isinstance(mapping := process.held.get(number), Mapping):
        mapping.stale[process].update(range(0, mapping.end - mapping.start, BLOCK_BYTES))
        process.is_stale = True
    else:
        process.get(number, End).signal_again(process)


def claim(_process: Process, number: int, turn: int, is_stream: int, *_: Any) -> int:
    if _turns.get(number, 0) != turn:
        raise Refused("shared_socket" if is_stream else "shared_offset")
    _turns[number] = turn + 1
    return turn + 1


def refuse(_process: Process, place: int, *_: Any) -> None:
    raise Refused(list(DIFFERENCES)[place])


def forked(process: Process, number: int, pid: int, *_: Any) -> None:
    if pid > 0:
        process.children[number].pid = pid
    else:
        unexplained.discard(process.children.pop(number))


def reaped(process: Process, pid: int, *_: Any) -> None:
    """Once a parent has waited, its child's locks are gone, even if the connection is not."""
    for child in list(process.children.values()):
        if child.pid == pid:
            unexplained.discard(child)
            end(process.children.pop(child.number))


def signalled(process: Process, pid: int, is_itself: int, *_: Any) -> None:
    if is_itself:  # its parent may not have given its pid yet
        unexplained.discard(process)
    else:
        note_signal(pid)


def leave(process: Process, *_: Any) -> None:
    process.has_left = True
    unexplained.discard(process)


def ping(*_: Any) -> None:
    pass


def end(process: Process) -> None:
    """Release all that a process held."""
    process.awaits, process.published, process.is_ending = None, [], True
    for number, kept in list(process.held.items()):
        if not kept.is_inherited:
            process.tell(Refused("lost_mapping"))
        with suppress(OSError):
            process.release(number)
