"""Fetches sealed files from the runner's porter, and hands it new ones. It is not trusted.

A request is one line of JSON, and so is each reply. A file follows a `fetch`'s reply, to the end of
the connection. It follows a `store` in frames, and only an empty frame says that it is whole.
"""

import json
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from enclave.contract import layout
from enclave.guest.failures import Failure
from enclave.guest.link import connect

FRAME_PREFIX_BYTES = 4
MAX_LINE_BYTES = 16 * 1024

_CHUNK = 256 * 1024
_TIMEOUT = 600.0  # the porter may have a folder of large files to look through


def fetch(path: str, digest: str) -> Iterator[bytes]:
    with _asking(kind="fetch", path=path, digest=digest) as (_, replies):
        yield from iter(lambda: replies.read(_CHUNK), b"")


@contextmanager
def storing(path: str) -> Iterator[Callable[[bytes], None]]:
    with _asking(kind="store", path=path) as (connection, replies):

        def send(data: bytes) -> None:
            try:
                connection.sendall(len(data).to_bytes(FRAME_PREFIX_BYTES, "big") + data)
            except ConnectionError:
                _hear(replies)  # it may have said why
                raise

        yield lambda data: send(data) if data else None
        send(b"")
        _hear(replies)


@contextmanager
def _asking(**request: str) -> Iterator[tuple[socket.socket, BinaryIO]]:
    try:
        with (
            connect(layout.PORTER_ADDRESS, _TIMEOUT) as connection,
            connection.makefile("rb") as replies,
        ):
            connection.sendall(json.dumps(request).encode() + b"\n")
            _hear(replies)
            yield connection, replies
    except (ConnectionError, TimeoutError):
        raise Failure("host-failed", f"The host broke off carrying {request['path']}.") from None


def _hear(replies: BinaryIO) -> None:
    try:
        reply = dict(json.loads(replies.readline(MAX_LINE_BYTES)))
    except (ValueError, TypeError, RecursionError):
        raise ConnectionError from None
    if reply:
        raise Failure("host-failed", str(reply.get("error")), str(reply.get("remedy", "")))
