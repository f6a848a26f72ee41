"""Copies between the carrier's streams and this machine's pipes, sockets and threads."""

import asyncio
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from enclave.carrier.frames import MAX_PAYLOAD, Stream

STALL_SECONDS = 10.0  # for which a run's last bytes may make no progress
_T = TypeVar("_T")


async def copy_from(source: int, stream: Stream) -> None:
    """Send all that a descriptor gives. The stream is left for the caller to end."""
    loop = asyncio.get_running_loop()
    os.set_blocking(source, False)
    while True:
        try:
            if not (data := os.read(source, MAX_PAYLOAD)):
                return
        except BlockingIOError:
            await _ready(source, loop.add_reader, loop.remove_reader)
        else:
            await stream.write(data)


async def copy_to(sink: int, stream: Stream) -> None:
    """Write all that a stream gives. Raises OSError if either breaks."""
    loop = asyncio.get_running_loop()
    os.set_blocking(sink, False)
    while data := await stream.peek():
        try:
            stream.take(os.write(sink, data))
        except BlockingIOError:
            await _ready(sink, loop.add_writer, loop.remove_writer)


async def _ready(descriptor: int, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)


async def join(connection: socket.socket, stream: Stream) -> None:
    """Carry both directions, and then close both. A half-close stays one, and so does a reset."""
    is_whole = was_reset = False

    async def send() -> None:
        with suppress(OSError):
            await copy_from(connection.fileno(), stream)
            if not was_reset:  # or a failed write took the error that the read would have given
                stream.end()
        if not (stream.has_ended or stream.closed.is_set()):
            stream.close()

    sending = asyncio.create_task(send())
    closing = asyncio.create_task(stream.closed.wait())
    try:
        try:
            await copy_to(connection.fileno(), stream)
            connection.shutdown(socket.SHUT_WR)
            is_whole = True
        except OSError as error:
            was_reset = not isinstance(error, BrokenPipeError)
        await asyncio.wait([sending, closing], return_when=asyncio.FIRST_COMPLETED)
    finally:
        closing.cancel()
        sending.cancel()
        stream.close()
        if not is_whole:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        # Only once the task has stopped watching it, or its number could be another socket's.
        sending.add_done_callback(lambda _: connection.close())


def tcp_pair() -> tuple[socket.socket, socket.socket]:
    """Two ends of a loopback connection. Unlike a unix socket, it can pass on a reset."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.socket()
        try:
            near.settimeout(STALL_SECONDS)
            near.connect(listener.getsockname())
            while (accepted := listener.accept())[1] != near.getsockname():
                accepted[0].close()  # another process found the port
        except BaseException:
            near.close()
            raise
    for end in (near, accepted[0]):
        end.setblocking(False)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return near, accepted[0]


def keep_alive(connection: socket.socket) -> None:
    """Make a TCP carrier prompt, and have it fail within two minutes if its peer vanishes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        socket.TCP_NODELAY: 1,
        socket.TCP_KEEPIDLE: 30,
        socket.TCP_KEEPINTVL: 10,
        socket.TCP_USER_TIMEOUT: 120_000,
    }
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


async def settle(streams: Collection[Stream], is_busy: Callable[[Stream], object]) -> bool:
    """Wait until none is busy, for as long as they move bytes. Return whether none is."""
    moved, deadline = -1, 0.0
    while busy := [each for each in streams if is_busy(each)]:
        if moved != (moved := sum(each.moved for each in busy)):
            deadline = time.monotonic() + STALL_SECONDS
        elif time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.005)
    return True


async def in_thread(work: Callable[[], _T]) -> _T:
    """As `asyncio.to_thread`, for work that lasts as long as a run and would fill its pool."""
    outcome: Future[_T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 (raised in the caller)
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
