"""Answers the shim in each of the agent's processes. They are as trusted as the supervisor is."""

import errno
import os
import socket
import stat
import struct
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from typing import TypeVar

from enclave.guest import shim
from enclave.guest.loop import Loop
from enclave.guest.shim import files
from enclave.guest.shim.files import File, Refused
from enclave.guest.shim.pipes import Reader, Writer, new_pipe

_REQUEST, _REPLY = struct.Struct("<5q"), struct.Struct("<3q")
_SPARE_DESCRIPTORS = 8  # for renewing the lease, and for refusing the next connection
_NO_CLAIM = {
    True: "Under Gramine, a unix socket cannot be used by two processes that share it through a "
    "fork, because they would reuse an encryption nonce. Use a pipe, or a connection for each.",
    False: "Under Gramine, two processes cannot go on from one offset in a read-only file that "
    "they share through a fork. Open it in each, or seek first.",
}
_LOST_MAPPING = (
    "Under Gramine, a process that a signal ends loses its changes to a mapped file, and one had "
    "a file mapped for writing. Close the mapping first, or use write."
)

Kept = File | files.Mapping | Reader | Writer
Reply = int | bytes | tuple[int, int, bytes] | None  # a result, an answer, or all three parts
_K = TypeVar("_K", bound=Kept)


class Server:
    """`console` takes what is written to stdout and stderr. `refuse` tells of a refused call."""

    def __init__(
        self,
        loop: Loop,
        console: Mapping[str, Callable[[bytes], int]],
        refuse: Callable[[Refused], None],
    ) -> None:
        self._loop, self._refuse = loop, refuse
        self._console = {f"{shim.CONSOLE}/{name}".encode(): each for name, each in console.items()}
        self._numbers = count(1)
        self._kept: dict[int, Kept] = {}
        self._holders: Counter[int] = Counter()
        self._held: dict[int, set[int]] = {}  # by process
        self._turns: dict[int, int] = {}
        self._operations = [getattr(self, f"_{name}") for name in shim.OPERATIONS]
        self._process = 0  # the one being answered
        os.umask(0)  # each process applies its own
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(shim.ADDRESS)
        self._listener.listen()
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        """A connection begins with `join` or `attach`."""
        try:
            connection = self._listener.accept()[0]
            operation, number, process, _, _ = _receive(connection)
            joins = shim.OPERATIONS[operation] == "join"
            result, _, _ = self._perform(operation, [number, process, connection])
            connection.sendall(_REPLY.pack(result, 0, 0))
        except OSError:
            return  # the host dialled, or the caller has died
        if not joins and result == 0 and isinstance(end := self._kept.get(number), Reader | Writer):
            end.attach(process, connection)

    def _join(self, _number: int, parent: int, connection: socket.socket) -> int:
        _require_spare_descriptors()
        process = next(self._numbers)
        inherited = self._held.get(parent, ())
        self._held[process] = {n for n in inherited if not _is_writable_copy(self._kept[n])}
        self._holders.update(self._held[process])
        self._loop.watch(connection.fileno(), partial(self._answer, process, connection))
        return process

    def _attach(self, number: int, process: int, _connection: socket.socket) -> int:
        _require_spare_descriptors()
        return 0 if number in self._held.get(process, ()) else -errno.EBADF

    def _answer(self, process: int, connection: socket.socket) -> None:
        self._process = process
        try:
            operation, *arguments = _receive(connection)
            result, extra, answer = self._perform(operation, arguments)
            connection.sendall(_REPLY.pack(result, extra, len(answer)) + answer)
        except OSError:  # it has ended, or will at its next request
            self._loop.ignore(connection.fileno())
            connection.close()
            for number in list(self._held[process]):
                if isinstance(kept := self._kept[number], files.Mapping) and kept.must_write_back:
                    self._refuse(Refused(errno.EIO, _LOST_MAPPING))
                self._perform(shim.OPERATIONS.index("release"), [number])
            del self._held[process]

    def _perform(self, operation: int, arguments: list[object]) -> tuple[int, int, bytes]:
        try:
            reply: Reply = self._operations[operation](*arguments)
        except OSError as error:
            if isinstance(error, Refused):
                self._refuse(error)
            reply = -(error.errno or errno.EIO)
        except (ValueError, OverflowError):
            reply = -errno.EINVAL
        except KeyError:  # another thread has just closed it
            reply = -errno.EBADF
        except MemoryError:
            reply = -errno.ENOMEM
        if isinstance(reply, tuple):
            return reply
        return (0, 0, reply) if isinstance(reply, bytes) else (reply or 0, 0, b"")

    def _keep(self, kept: Kept) -> int:
        number = next(self._numbers)
        self._kept[number], self._holders[number] = kept, 1
        self._held[self._process].add(number)
        return number

    def _get(self, number: int, kind: type[_K], otherwise: int = errno.EINVAL) -> _K:
        if not isinstance(kept := self._kept.get(number), kind):
            raise OSError(otherwise, "not that kind of descriptor")
        return kept

    # Each operation takes the request's id, a, b and bytes.

    def _release(self, number: int, *_: object) -> Reply:
        self._held[self._process].remove(number)
        if isinstance(kept := self._kept[number], Reader):
            kept.detach(self._process)
        self._holders[number] -= 1
        if not self._holders[number]:
            del self._holders[number], self._kept[number]
            kept.close()
        return 0

    def _claim(self, number: int, turn: int, is_stream: int, _: bytes) -> Reply:
        if self._turns.get(number, 0) != turn:
            raise Refused(errno.EIO, _NO_CLAIM[bool(is_stream)])
        self._turns[number] = turn + 1
        return turn + 1

    def _refuse_program(self, *_: object) -> Reply:
        raise Refused(
            errno.EPERM,
            "Under Gramine, a statically linked program or one in Go cannot be started, because "
            "it could not share files and pipes safely. Use a build that is linked with glibc.",
        )

    def _lose_child(self, *_: object) -> Reply:
        raise Refused(
            errno.EIO,
            "One of the agent's processes was ended from outside, or lost its connection to the "
            "supervisor. What it wrote may be cut short.",
        )

    def _ping(self, *_: object) -> Reply:
        return 0

    def _pipe(self, *_: object) -> Reply:
        reader, writer = new_pipe()
        return self._keep(reader), self._keep(writer), b""

    def _open(self, _: int, flags: int, mode: int, path: bytes) -> Reply:
        if take := self._console.get(path):
            return self._keep(Writer(lambda data, _: take(data), lambda: None))
        if len(self._kept) > _SPARE_DESCRIPTORS:  # the check is slow
            _require_spare_descriptors()
        file = File(path, flags, mode)
        return self._keep(file), file.identity, b""

    def _stat(self, _: int, _a: int, _b: int, path: bytes) -> Reply:
        return files.status_of(path)

    def _access(self, _: int, mode: int, _b: int, path: bytes) -> Reply:
        os.stat(path)
        return 0 if os.access(path, mode) else -errno.EACCES

    def _mkdir(self, _: int, mode: int, _b: int, path: bytes) -> None:
        os.mkdir(path, mode)

    def _rmdir(self, _: int, _a: int, _b: int, path: bytes) -> None:
        os.rmdir(path)

    def _unlink(self, _: int, _a: int, _b: int, path: bytes) -> None:
        files.unlink(path)

    def _rename(self, _: int, _a: int, _b: int, paths: bytes) -> None:
        old, _nul, new = paths.partition(b"\0")
        files.rename(old, new)

    def _chmod(self, _: int, mode: int, _b: int, path: bytes) -> None:
        os.chmod(path, mode)

    def _truncate(self, _: int, size: int, _b: int, path: bytes) -> None:
        with closing(File(path, os.O_WRONLY, 0)) as file:
            file.resize(size)

    def _read(self, number: int, offset: int, length: int, _: bytes) -> Reply:
        if isinstance(reader := self._kept[number], Reader):
            data, takes_back = reader.read(self._process, length)
            return -errno.EAGAIN if data is None else len(data), takes_back, data or b""
        data, start = self._get(number, File, errno.EBADF).read(self._process, offset, length)
        return len(data), start, data

    def _write(self, number: int, offset: int, extends: int, data: bytes) -> Reply:
        """`extends` appends to a file, and overfills a pipe."""
        if isinstance(kept := self._kept[number], Reader):
            return -errno.EBADF
        return kept.write(offset, data, bool(extends))

    def _pending(self, number: int, *_: object) -> Reply:
        if isinstance(kept := self._kept[number], File):
            return max(0, kept.size - kept.seek(0, os.SEEK_CUR))
        return len(kept.data) if isinstance(kept, Reader) else 0

    def _seek(self, number: int, offset: int, whence: int, _: bytes) -> Reply:
        return self._get(number, File, errno.ESPIPE).seek(offset, whence)

    def _status(self, number: int, *_: object) -> Reply:
        if isinstance(file := self._kept[number], File):
            return files.status_of(file.fd)
        return files.packed_status(stat.S_IFIFO | 0o600, inode=number)

    def _name(self, number: int, *_: object) -> Reply:
        return self._get(number, File, errno.ENOTDIR).path + b"\0"

    def _entries(self, number: int, room: int, *_: object) -> Reply:
        found = self._get(number, File, errno.ENOTDIR).entries(room)
        return len(found), 0, found

    def _resize(self, number: int, size: int, only_grows: int, _: bytes) -> None:
        file = self._get(number, File)
        file.resize(max(size, file.size) if only_grows else size)

    def _sync(self, number: int, *_: object) -> None:
        os.fsync(self._get(number, File).fd)

    def _set_mode(self, number: int, mode: int, *_: object) -> None:
        os.fchmod(self._get(number, File).fd, mode)

    def _allow_locks(self, number: int, *_: object) -> None:
        self._get(number, File).allow_locks()

    def _map(self, number: int, offset: int, length: int, _: bytes) -> Reply:
        """`length` is negative if the copy is for reading alone."""
        file = self._get(number, File)
        return self._keep(files.Mapping(self._process, file, offset, abs(length), length > 0))


def _require_spare_descriptors() -> None:
    """A socket counts against both Gramine's limit and the host's."""
    try:
        with ExitStack() as spares:
            for _ in range(_SPARE_DESCRIPTORS):
                spares.enter_context(socket.socket())
    except OSError:
        raise Refused(
            errno.EMFILE,
            "Under Gramine, the pipes and writable files of all the agent's processes count "
            "towards one limit. Close some, or raise `open_files` under [limits].",
        ) from None


def _is_writable_copy(kept: Kept) -> bool:
    return isinstance(kept, files.Mapping) and kept.writable


def _receive(connection: socket.socket) -> tuple[int, int, int, int, bytes]:
    """One whole request. Under SGX a read gives one TLS record, however much more is waiting."""
    message, length = bytearray(), _REQUEST.size
    while len(message) < length:
        if not (piece := connection.recv(64 * 1024)):
            raise ConnectionError
        message += piece
        if len(message) >= _REQUEST.size:
            operation, number, a, b, size = _REQUEST.unpack_from(message)
            length = _REQUEST.size + size
    return operation, number, a, b, bytes(message[_REQUEST.size :])
