"""Answers the shim in each of the agent's processes. They are as trusted as the supervisor is."""

import errno
import os
import socket
import stat
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from enclave.guest import shim
from enclave.guest.loop import Loop
from enclave.guest.shim import by_descriptor, by_name, measured, network
from enclave.guest.shim.differences import Refused
from enclave.guest.shim.host import require_spare_descriptors
from enclave.guest.shim.pipes import Console, End, Stream
from enclave.guest.shim.process import Process, Reply, unexplained
from enclave.guest.shim.terminals import Multiplexer
from enclave.guest.shim.tree import Elsewhere, Tree

_REQUEST, _REPLY = struct.Struct("<6q"), struct.Struct("<4q")
_PATH_BYTES = 4096
_JOIN, _PUBLISH, _FETCH = map(shim.OPERATIONS.index, ("join", "publish", "fetch"))
_OPERATIONS: dict[int, Callable[..., Reply]] = {
    shim.OPERATIONS.index(name): getattr(module, name)
    for module, names in (
        (by_name, shim.BY_NAME),
        (by_descriptor, shim.BY_DESCRIPTOR),
        (network, shim.NETWORK),
        (measured, shim.MEASURED),
    )
    for name in names
}


class Server:
    """`console` takes what is written to stdout and stderr. `tell` is told of a refused call."""

    def __init__(
        self,
        loop: Loop,
        tree: Tree,
        console: Mapping[str, Callable[[bytes], int]],
        tell: Callable[[Refused], None],
    ) -> None:
        self._loop, self._tree, self._tell = loop, tree, tell
        self._processes: dict[int, Process] = {}
        for name, take in console.items():
            stream = Stream(stat.S_IFIFO | 0o200, Console(take))
            tree.roots[shim.CONSOLE.encode()].add(name.encode(), stream)
        terminals = tree.roots[shim.TERMINALS.encode()]
        terminals.add(b"ptmx", Multiplexer(terminals))
        os.umask(0)  # each process applies its own
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(shim.ADDRESS)
        self._listener.listen()
        loop.watch(self._listener.fileno(), self._accept)

    def report_lost_children(self) -> None:
        """At the end. A cut ends a child's pipes as if it had finished, and nobody need wait."""
        if any(child.pid and not child.is_connected for child in unexplained):
            self._tell(Refused("lost_child"))

    def _accept(self) -> None:
        """A connection is a new process's (`join`), or a pipe's stand-in (`attach`)."""
        try:
            connection = self._listener.accept()[0]
            operation, number, process, pid, _, _ = _receive(connection)
            act = self._join if operation == _JOIN else self._attach
            result, _, _ = self._perform(act, connection, self._processes.get(process), number, pid)
            connection.sendall(_REPLY.pack(result, 0, 0, 0))
        except (OSError, MemoryError):
            return  # the host dialled, or the caller has died
        if operation != _JOIN and result == 0:
            holder = self._processes[process]
            with network.lock:
                holder.get(number, End).attach(holder, connection)

    def _join(self, connection: socket.socket, parent: Process | None, _: int, pid: int) -> int:
        require_spare_descriptors()
        process = parent.fork() if parent else Process(self._tree, self._tell)
        process.pid = pid
        self._processes[process.number] = process
        self._loop.watch(connection.fileno(), partial(self._answer, process, connection))
        return process.number

    def _attach(self, _: socket.socket, process: Process | None, number: int, _pid: int) -> int:
        require_spare_descriptors()
        return 0 if process and isinstance(process.held.get(number), End) else -errno.EBADF

    def _answer(self, process: Process, connection: socket.socket) -> None:
        try:
            operation, *arguments = _receive(connection)
            if process.published and operation != _PUBLISH:
                changes, process.published = process.published, []
                for merge in changes:  # if one fails, the process must not go on
                    merge()
            process.awaits = None
            result, extra, answer = self._perform(_OPERATIONS[operation], process, *arguments)
            is_stale = bool(process.fetching) if operation == _FETCH else process.is_stale
            connection.sendall(_REPLY.pack(result, extra, is_stale, len(answer)) + answer)
        except (OSError, MemoryError) as error:  # it has ended, or will at its next request
            if isinstance(error, Refused):
                self._tell(error)
            process.is_connected = False
            self._loop.ignore(connection.fileno())
            connection.close()
            with network.lock:
                by_descriptor.end(self._processes.pop(process.number))

    def _perform(self, operation: Callable[..., Reply], *arguments: Any) -> tuple[int, int, bytes]:
        try:
            with network.lock:
                reply = operation(*arguments)
        except Elsewhere as elsewhere:
            if len(elsewhere.path) < _PATH_BYTES:
                return shim.ELSEWHERE, 0, elsewhere.path + b"\0"
            reply = -errno.ENAMETOOLONG
        except OSError as error:
            if isinstance(error, Refused):
                self._tell(error)
            reply = -(error.errno or errno.EIO)
        except (ValueError, OverflowError, struct.error):
            reply = -errno.EINVAL
        except (MemoryError, RecursionError):
            reply = -errno.ENOMEM
        if isinstance(reply, tuple):
            return reply
        return (0, 0, reply) if isinstance(reply, bytes) else (reply or 0, 0, b"")


def _receive(connection: socket.socket) -> tuple[int, int, int, int, int, bytes]:
    """One whole request. Under SGX a read gives one TLS record, however much more is waiting."""
    pieces, missing, head = [], _REQUEST.size, None
    while missing > 0:
        pieces.append(piece := connection.recv(64 * 1024))
        if not piece:
            raise ConnectionError
        missing -= len(piece)
        if not head and missing <= 0:
            head = _REQUEST.unpack_from(b"".join(pieces))
            missing += head[-1]
    assert head  # noqa: S101 (the loop has read it)
    operation, number, a, b, c, _ = head
    return operation, number, a, b, c, b"".join(pieces)[_REQUEST.size :]
