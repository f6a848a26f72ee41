"""The agent's loopback network, which the supervisor keeps so that no host's socket carries it.

A connection is a pair of pipes with addresses. Every address is held in IPv6's form.
"""
# ruff: noqa: D103 (each request is named after its system call)

import _thread
import errno
import json
import os
import stat
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from socket import AF_INET, AF_INET6, AF_UNSPEC, inet_pton
from typing import Any, NamedTuple

from enclave.contract import layout
from enclave.guest.shim import ELSEWHERE, PIPE_BYTES
from enclave.guest.shim.nodes import Node, fail
from enclave.guest.shim.pipes import Channel, End
from enclave.guest.shim.process import Process, Reply

MAX_BACKLOG = 4096
_FREE_PORTS = range(32768, 61000)
_REUSE_ADDRESS, _REUSE_PORT, _ONLY_IPV6 = 1, 2, 4  # as in `tcp.c`

# Held for each request, and by the thread that ends TLS whenever it uses a socket.
lock = _thread.RLock()


def host_of(text: str) -> bytes:
    """Raises OSError unless `text` is an IP address."""
    return inet_pton(AF_INET6, text if ":" in text else f"::ffff:{text}")


_ANY4, _ANY6, LOCAL4, _LOCAL6 = map(host_of, ("0.0.0.0", "::", "127.0.0.1", "::1"))  # noqa: S104
_IPV4, _LOOPBACK4 = _ANY4[:12], LOCAL4[:13]
_RUNNER = host_of(layout.RUNNER_ADDRESS[0])
_STAND_INS = host_of("127.77.0.0")[:14]  # the gateway's, one for each allowed name
_PEERS = host_of("127.77.253.0")[:15]  # among those, the supervisor's: one for each other agent
_OWN_NAMES = {"localhost": "127.0.0.1", layout.HOST_NAME: "127.0.1.1"}


class Address(NamedTuple):
    """An IP address and a port."""

    host: bytes
    port: int

    @classmethod
    def parse(cls, family: int, data: bytes) -> "Address":
        """From a `struct sockaddr`."""
        if data[:2] != family.to_bytes(2, sys.byteorder):
            fail(errno.EAFNOSUPPORT)
        port, host = struct.unpack_from("!2xH4s8x" if family == AF_INET else "!2xH4x16s", data)
        return cls(_IPV4 + host if family == AF_INET else host, port)

    def pack(self, family: int) -> bytes:
        form, host = ("!H4s8x", self.host[12:]) if family == AF_INET else ("!H4x16s4x", self.host)
        return family.to_bytes(2, sys.byteorder) + struct.pack(form, self.port, host)

    @property
    def is_inside(self) -> bool:
        """Whether it is the enclave's own. Any other is the runner's or the gateway's."""
        if self.host.startswith(_STAND_INS):
            return self.host.startswith(_PEERS)
        is_local = self.host.startswith(_LOOPBACK4) or self.host in (_LOCAL6, _ANY4, _ANY6)
        return is_local and self.host != _RUNNER and self not in _allowed_addresses()


@cache
def _allowed_addresses() -> set[Address]:
    """Those that a measured network rule names, such as a database on the host's loopback."""
    with open(layout.CONFIG, "rb") as file:
        rules = json.load(file)["network"]
    found = set()
    for rule in rules:
        with suppress(OSError):  # it is a name
            found.add(Address(host_of(_OWN_NAMES.get(rule["host"], rule["host"])), rule["port"]))
    return found


class _Backlog(Channel):
    """The connections that wait to be accepted."""

    def __init__(self) -> None:
        super().__init__(reopens=True)
        self.waiting: deque[Socket] = deque()

    @property
    def pending(self) -> int:
        return len(self.waiting)

    def read(self, length: int, peeks: bool) -> bytes:
        fail(errno.ENOTCONN)


_bound: "dict[int, list[Socket]]" = {}  # by port
_ports = cycle(_FREE_PORTS)
# Ports that only other agents have, each with how to report a connection to another address.
agents_ports: dict[int, Callable[[], None]] = {}


def listeners_at(target: Address) -> "list[Socket]":
    """In the order of their turns. One on that very address hides those on a wildcard."""
    found = [e for e in _bound.get(target.port, ()) if e.backlog and e.covers(target.host)]
    return [each for each in found if each.address == target] or found


class Socket(End):
    """A TCP socket. `on_change` is for one that the supervisor itself holds."""

    def __init__(self, family: int, options: int = 0) -> None:
        super().__init__(Node(stat.S_IFSOCK | 0o777), os.O_RDWR, None, None)
        self.family, self.options = family, options
        self.address = Address(_ANY4 if family == AF_INET else _ANY6, 0)
        self.peer: Address | None = None
        self.on_change: Callable[[], None] | None = None
        self.resets = False  # whether closing it tells the peer that the stream was cut
        self.aborts = False  # whether the agent has asked for that, with SO_LINGER

    @property
    def backlog(self) -> _Backlog | None:
        return self.source if isinstance(self.source, _Backlog) else None

    @property
    def is_writable(self) -> bool:
        """As on Linux, only once a good part is free, or if a write would fail at once."""
        return not self.sink or not self.sink.readers or self.sink.pending <= PIPE_BYTES // 2

    def covers(self, host: bytes) -> bool:
        own = self.address.host
        if own == host or host.startswith(_PEERS):
            return own == host
        if host.startswith(_IPV4):
            return own == _ANY4 or (own == _ANY6 and not self.options & _ONLY_IPV6)
        return own == _ANY6

    def bind(self, address: Address) -> None:
        if self.address.port:
            fail(errno.EINVAL)
        free = (port for port in islice(_ports, len(_FREE_PORTS)) if port not in _bound)
        port = address.port or next(free, 0) or fail(errno.EADDRINUSE)
        before, self.address = self.address, Address(address.host, port)
        if self._clashes():
            self.address = before
            fail(errno.EADDRINUSE)
        _bound.setdefault(port, []).append(self)

    def _clashes(self) -> bool:
        for other in _bound.get(self.address.port, ()):
            both = self.options & other.options
            may_share = both & _REUSE_PORT or (both & _REUSE_ADDRESS and not other.backlog)
            overlaps = self.covers(other.address.host) or other.covers(self.address.host)
            if other is not self and overlaps and not may_share:
                return True
        return False

    def listen(self) -> None:
        if self.peer or self._clashes():
            fail(errno.EINVAL if self.peer else errno.EADDRINUSE)
        if not self.address.port:
            self.bind(self.address)
        if not self.backlog:
            self.join(_Backlog(), None)

    def connect(self, target: Address) -> None:
        """The connection is whole at once, and its other end waits in a listener's backlog."""
        listener = next(iter(listeners_at(target)), None) or fail(errno.ECONNREFUSED)
        backlog = listener.backlog
        if not backlog or backlog.pending >= MAX_BACKLOG:
            fail(errno.ECONNREFUSED)
        if not self.address.port:
            self.bind(self.address)
        if self.address.host in (_ANY4, _ANY6):
            local = LOCAL4 if target.host.startswith(_IPV4) else _LOCAL6
            self.address = Address(local, self.address.port)
        accepted, there, back = Socket(listener.family), Channel(), Channel()
        accepted.address, accepted.peer, self.peer = target, self.address, target
        self.join(back, there)
        accepted.join(there, back)
        backlog.waiting.append(accepted)
        listener.signal()
        sharers = _bound[target.port]  # listeners on one port take turns
        sharers.append(sharers.pop(sharers.index(listener)))

    def accept(self) -> "Socket":
        waiting = (self.backlog or fail(errno.EINVAL)).waiting
        return waiting.popleft() if waiting else fail(errno.EAGAIN)

    def read(self, process: Process, length: int, peeks: bool) -> tuple[int, bool, bytes]:
        reply = super().read(process, length, peeks)
        for writer in self.source.writers if self.source else ():
            if isinstance(writer, Socket) and writer.on_change:
                writer.on_change()
        return reply

    def signal(self) -> None:
        super().signal()
        if self.on_change:
            self.on_change()

    def shut_down(self, how: int) -> None:
        if self.backlog:  # which is how some servers wake a thread from `accept`
            self.close()
        else:
            super().shut_down(how)

    def release(self, process: Process) -> None:
        # The host can end any process, and half of a reply must not pass for all of it.
        self.resets = self.aborts or (process.is_ending and not process.has_left)
        super().release(process)

    def close(self) -> None:
        if self.resets and self.sink:
            self.sink.is_reset = True
        backlog = self.backlog
        super().close()
        self.source = None
        for waiting in backlog.waiting if backlog else ():
            waiting.resets = True
            waiting.close()
        if self in (sharers := _bound.get(self.address.port, [])):
            sharers.remove(self)
            if not sharers:
                del _bound[self.address.port]


def _change(
    process: Process, number: int, family: int, options: int, change: Callable[[Socket], None]
) -> int:
    """Apply `change` to the socket of this number, or with 0 to a new one. Return its number."""
    socket = process.get(number, Socket) if number else Socket(family)
    socket.options = options
    change(socket)
    return number or process.keep(socket)


def bind(process: Process, number: int, family: int, options: int, _: int, data: bytes) -> int:
    address = Address.parse(family, data)
    if not address.is_inside or address.host.startswith(_PEERS):
        fail(errno.EADDRINUSE if address in _allowed_addresses() else errno.EADDRNOTAVAIL)
    return _change(process, number, family, options, lambda socket: socket.bind(address))


def listen(process: Process, number: int, family: int, options: int, *_: Any) -> int:
    return _change(process, number, family, options, Socket.listen)


def connect(process: Process, number: int, family: int, options: int, _: int, data: bytes) -> int:
    if number and process.get(number, Socket).source:
        fail(errno.EISCONN)
    if data[:2] == AF_UNSPEC.to_bytes(2, sys.byteorder):  # it disconnects one of Gramine's
        return ELSEWHERE
    host, port = Address.parse(family, data)
    target = Address({_ANY4: LOCAL4, _ANY6: _LOCAL6}.get(host, host), port)
    if not target.is_inside:
        if report := agents_ports.get(port):  # the host's resolver may have given that address
            report()
            fail(errno.ENETUNREACH)
        return ELSEWHERE
    return _change(process, number, family, options, lambda socket: socket.connect(target))


def accept(process: Process, number: int, *_: Any) -> Reply:
    """The extra says whether to take back the byte of the listener's stand-in."""
    listener = process.get(number, Socket)
    try:
        accepted = listener.accept()
    except BlockingIOError:
        return -errno.EAGAIN, listener.takes_back(process), b""
    peer = (accepted.peer or accepted.address).pack(accepted.family)
    return process.keep(accepted), listener.takes_back(process), peer


def name(process: Process, number: int, of_peer: int, *_: Any) -> Reply:
    socket = process.get(number, Socket)
    address = (socket.peer or fail(errno.ENOTCONN)) if of_peer else socket.address
    return len(packed := address.pack(socket.family)), 0, packed


def linger(process: Process, number: int, aborts: int, *_: Any) -> None:
    process.get(number, Socket).aborts = bool(aborts)


def room(process: Process, _: int, _a: int, _b: int, _c: int, numbers: bytes) -> bytes:
    """For each of these connections, one byte that says whether it can be written to."""
    return bytes(process.get(each, Socket).is_writable for each in memoryview(numbers).cast("q"))
