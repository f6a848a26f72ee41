"""Taking connections from a non-blocking listener, through failures that pass."""

import asyncio
import socket

from enclave.base.waiting import readable

_PAUSE_SECONDS = 0.1


async def try_accept(listener: socket.socket) -> socket.socket | None:
    """A readable listener's connection, or None if the caller should wait and try again."""
    try:
        connection, _ = listener.accept()
    except (BlockingIOError, ConnectionError):  # another run took it, or it has gone
        return None
    except OSError:  # out of descriptors, say, and the listener stays readable
        await asyncio.sleep(_PAUSE_SECONDS)
        return None
    connection.setblocking(False)
    return connection


async def next_connection(listener: socket.socket) -> socket.socket:
    """Unlike `sock_accept`, this outlasts a failure, and loses no connection when cancelled."""
    while True:
        await readable(listener.fileno())
        if connection := await try_accept(listener):
            return connection
