"""Where runners listen, and who is at the other end.

Each `Runner` has an abstract unix socket. That is no file, so nothing outlasts a killed runner, and
no jail can reach it, having a network namespace of its own. But it has no permissions either: any
user can connect to one or take a name, so each end asks the kernel who the other is.

A connection carries one line of JSON each way.
"""

import os
import socket
import struct
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, TypedDict

__all__ = [
    "FORMAT",
    "MAX_REPLY_BYTES",
    "MAX_REQUEST_BYTES",
    "PATIENCE_SECONDS",
    "Peer",
    "RunInfo",
    "name_prefix",
    "peer_of",
]

FORMAT = 1
MAX_REQUEST_BYTES = 4096
MAX_REPLY_BYTES = 64 * 2**20
PATIENCE_SECONDS = 10.0

_CREDENTIALS = struct.Struct("=iII")


class RunInfo(TypedDict):
    id: str
    agent: str
    state: str  # "starting", one of `enclave.run.lifecycle.State`, or "ended"
    backend: str
    measurement: str
    runner_pid: int
    pid: int | None  # the agent's, as the host sees it; None while the run is starting
    seconds: float  # since its launch
    network: list[str]  # each rule still in force, as HOST:PORT
    open_connections: int
    egress: int


class Peer(NamedTuple):
    pid: int
    uid: int


def name_prefix(home: Path) -> str:
    """How the names of the sockets start, for runners that keep their state in `home`."""
    return f"enclave-runner/{sha256(os.fsencode(os.path.realpath(home))).hexdigest()[:32]}/"


def peer_of(connection: socket.socket) -> Peer:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(packed)[:2])
