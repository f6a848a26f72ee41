"""Where runners listen, and who is at the other end.

Each `Runner` has an abstract unix socket. That is no file, so nothing outlasts a killed runner, and
no jail can reach it, having a network namespace of its own. But it has no permissions either: any
user can connect to one or take a name, so each end asks the kernel who the other is.

A command in another network namespace cannot see the socket either. So that it does not report
that there are no runs, each runner also locks one byte of ENCLAVE_HOME, at the number in its name.

A connection carries one line of JSON each way.
"""

import fcntl
import os
import socket
import struct
from collections.abc import Iterable
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import TypedDict

FORMAT = 1
MAX_REQUEST_BYTES = 4096
MAX_REPLY_BYTES = 64 * 2**20
ANSWER_SECONDS = 10.0
MAX_START_SECONDS = 3600.0  # that `enclave replace` may give a build
RUNNER_NUMBERS = 2**62  # each runner takes one below this, at random

_CREDENTIALS = struct.Struct("=iII")
_LOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # not every build of Python names these


class RunInfo(TypedDict):
    """One run, as `enclave ps --json` shows it."""

    id: str
    agent: str
    state: str  # "starting", one of `enclave.events.report.State`, or "ended"
    backend: str
    measurement: str
    runner_pid: int
    pid: int | None  # the agent's, as the host sees it; None while the run is starting
    seconds: float  # since its launch
    network: list[str]  # each rule still in force, as HOST:PORT
    open_connections: int
    egress: int


def name_prefix(home: Path) -> str:
    """How the names of the sockets start, for runners that keep their state in `home`."""
    return f"enclave-runner/{sha256(os.fsencode(os.path.realpath(home))).hexdigest()[:32]}/"


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid of the other end, from the kernel, so that the peer cannot forge them."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(packed)[:2]


def mark_presence(home: int, number: int) -> None:
    """Show that runner `number` lives, until the descriptor `home` is closed."""
    fcntl.fcntl(home, _F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, number, 1, 0))


def has_other_runner(home: int, names: Iterable[str]) -> bool:
    """Whether any runner lives whose socket has none of those `names`."""
    known = (int(name[-16:], 16) for name in names)
    edges = [-1, *sorted(number for number in known if number < RUNNER_NUMBERS), RUNNER_NUMBERS]
    gaps = [(low + 1, high - low - 1) for low, high in pairwise(edges) if high - low > 1]
    asked = (_LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0) for start, length in gaps)
    found = (_LOCK.unpack(fcntl.fcntl(home, _F_OFD_GETLK, question))[0] for question in asked)
    return any(kind != fcntl.F_UNLCK for kind in found)
