"""The runner's connection to a caller or a room. Either may be hostile, so all is bounded."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import msgspec

from enclave.base.messages import MessageDecoder
from enclave.contract.messages import MAX_REPLY_BYTES, RoomMessage, TeeQuote

STEP_SECONDS = 60.0  # for each step of a call but the snippet itself

_T = TypeVar("_T")
_DECODER = MessageDecoder(RoomMessage, TeeQuote)
_M = TypeVar("_M", RoomMessage, TeeQuote)


class PeerLost(Exception):
    """The other end hung up, or did not send the message that was due."""


class Connection:
    """Carries one JSON object a line. Any failure raises `PeerLost`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def receive(self, *kinds: str) -> RoomMessage:
        """The next message, which must be of one of those kinds."""
        if (message := await self.next(RoomMessage)).kind not in kinds:
            raise PeerLost
        return message

    async def next(self, expected: type[_M]) -> _M:
        with suppress(OSError, ValueError):
            if isinstance(message := _DECODER.decode(await self._reader.readline()), expected):
                return message
        raise PeerLost

    async def send(self, **fields: object) -> None:
        try:
            self._writer.write(msgspec.json.encode(fields) + b"\n")
            await self._writer.drain()
        except OSError:
            raise PeerLost from None


@asynccontextmanager
async def accepted(listener: socket.socket) -> AsyncIterator[Connection]:
    """Accept one connection, and abort it when the block ends."""
    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader, writer = await asyncio.open_connection(sock=connection, limit=MAX_REPLY_BYTES)
    writer.transport.set_write_buffer_limits(0)  # so that `send` returns only once all is sent
    try:
        yield Connection(reader, writer)
    finally:
        writer.transport.abort()


async def unless(end: Awaitable[object], work: Awaitable[_T]) -> _T:
    """The result of `work`, or `PeerLost` if `end` comes first."""
    ending, working = asyncio.ensure_future(end), asyncio.ensure_future(work)
    try:
        await asyncio.wait([ending, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise PeerLost
    finally:
        ending.cancel()
        working.cancel()
        await asyncio.gather(ending, working, return_exceptions=True)


async def in_time(step: Awaitable[_T]) -> _T:
    """The result of `step`, or `PeerLost` if it takes longer than `STEP_SECONDS`."""
    try:
        async with asyncio.timeout(STEP_SECONDS):
            return await step
    except TimeoutError:
        raise PeerLost from None
