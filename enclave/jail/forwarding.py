"""Lets a jail reach a service of the host by its unix socket, even after that service restarts.

A mount holds on to one inode. A service that restarts makes a new socket, and systemd may make its
folder anew too. So the jail is given a socket of the runner's, which dials the path each time.
"""

import asyncio
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from enclave.jail.spec import JailSpec, Mount

MAX_CONNECTIONS = 8  # at once; any more wait their turn
RESTART_SECONDS = 5.0  # for which a connection waits for a service that is away

_STREAM = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
_RETRY_SECONDS = 0.1
_CHUNK_BYTES = 64 * 1024


def with_services_forwarded(spec: JailSpec, starting: ExitStack, held: ExitStack) -> JailSpec:
    """Mount our own sockets, which are named until `starting` closes, and served until `held`."""
    mounts = [_forward(each, starting, held) if each.service else each for each in spec.mounts]
    return msgspec.structs.replace(spec, mounts=mounts)


def _forward(mount: Mount, starting: ExitStack, held: ExitStack) -> Mount:
    import tempfile  # slow to import, and few runs need it

    folder = starting.enter_context(tempfile.TemporaryDirectory(prefix="enclave-socket-"))
    listener = socket.socket(socket.AF_UNIX, _STREAM)
    serving = asyncio.create_task(_serve(listener, mount.source))
    serving.add_done_callback(lambda _: listener.close())
    held.callback(serving.cancel)
    opened = os.open(folder, os.O_PATH)
    starting.callback(os.close, opened)
    listener.bind(f"/proc/self/fd/{opened}/socket")  # TMPDIR may be too long for an address
    listener.listen()
    source = Path(folder, "socket")
    return msgspec.structs.replace(mount, source=source, trusted=True, service=False)


async def _serve(listener: socket.socket, service: Path) -> None:
    accepting = asyncio.Lock()

    async def serve_one_at_a_time() -> None:
        while True:
            try:
                async with accepting:
                    client, _ = await asyncio.get_running_loop().sock_accept(listener)
                with client, socket.socket(socket.AF_UNIX, _STREAM) as server:
                    async with asyncio.timeout(RESTART_SECONDS):  # nothing tells of its return
                        while server.connect_ex(os.fspath(service)):  # noqa: ASYNC110
                            await asyncio.sleep(_RETRY_SECONDS)
                    await asyncio.gather(_copy(client, server), _copy(server, client))
            except OSError:  # the client sees its connection close, and may try again
                await asyncio.sleep(_RETRY_SECONDS)

    async with asyncio.TaskGroup() as workers:
        for _ in range(MAX_CONNECTIONS):
            workers.create_task(serve_one_at_a_time())


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while chunk := await loop.sock_recv(source, _CHUNK_BYTES):
            await loop.sock_sendall(sink, chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
