"""The run's own endpoint, which its guest calls for quotes and tells of its progress.

Once the agent runs it can call here too. So everything is bounded, and the most that a caller can
get is a quote over this run's own measurement.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from attest.errors import Problem
from enclave.base.messages import MessageDecoder
from enclave.contract.messages import Failed, Message
from enclave.control.tasks import Tasks
from enclave.run.lifecycle import TRANSITIONS
from enclave.services.throttle import Throttle

MAX_MESSAGE_BYTES = 64 * 1024
MAX_CONNECTIONS = 4
MESSAGES_PER_SECOND = 100
MESSAGE_BURST = 100

_DECODER = MessageDecoder(*{message for moves in TRANSITIONS.values() for message in moves})


class ControlEndpoint:
    """`answer` returns the reply, or None for a message that takes none."""

    def __init__(
        self, listener: socket.socket, answer: Callable[[Message[Any]], Awaitable[object]]
    ) -> None:
        self._listener, self._answer = listener, answer
        self._throttle = Throttle(MESSAGES_PER_SECOND, MESSAGE_BURST)
        self._workers = Tasks()

    async def __aenter__(self) -> None:
        self._workers.start(self._accept())

    async def __aexit__(self, *_: object) -> None:
        await self._workers.cancel()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        places = asyncio.Semaphore(MAX_CONNECTIONS)
        while True:
            await places.acquire()
            await self._throttle.wait()
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError:  # out of descriptors, say; the throttle spaces the retries
                places.release()
                continue
            worker = self._workers.start(self._serve(connection))
            worker.add_done_callback(partial(_release, connection, places))

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        pending = b""
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while len(pending) <= MAX_MESSAGE_BYTES:
                await self._throttle.wait()
                line, complete, rest = pending.partition(b"\n")
                if complete:
                    pending = rest
                    if (reply := await self._reply_to(line)) is not None:
                        await loop.sock_sendall(connection, msgspec.json.encode(reply) + b"\n")
                elif received := await loop.sock_recv(connection, MAX_MESSAGE_BYTES):
                    pending += received
                else:
                    return

    async def _reply_to(self, line: bytes) -> object:
        try:
            message = _DECODER.decode(line)
        except ValueError as error:
            return Failed(error=f"The runner cannot read that message: {error}.", remedy="")
        try:
            return await self._answer(message)
        except Problem as problem:
            return Failed(error=problem.cause, remedy=problem.remedy)


def _release(connection: socket.socket, places: asyncio.Semaphore, _worker: object) -> None:
    places.release()
    connection.close()
