"""The runner's end of a line to a caller or a room. Either may be hostile, so all is bounded."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Annotated, TypeVar

import msgspec

from enclave.contract.rooms import MAX_LINE_BYTES

__all__ = ["Line", "Message", "Silence", "accepted", "patiently", "unless"]

PATIENCE_SECONDS = 60.0  # for each step of a call but the snippet itself

_T = TypeVar("_T")


class Message(msgspec.Struct, frozen=True):
    kind: str
    body: str = ""  # for the other enclave
    report_data: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)] = bytes(64)


class Silence(Exception):
    """The other end hung up, or did not say what was due."""


class Line:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def receive(self, *kinds: str) -> Message:
        try:
            message = msgspec.json.decode(await self._reader.readline(), type=Message)
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
            raise Silence from None
        if message.kind not in kinds:
            raise Silence
        return message

    async def send(self, **fields: object) -> None:
        try:
            self._writer.write(msgspec.json.encode(fields) + b"\n")
            await self._writer.drain()
        except OSError:
            raise Silence from None


@asynccontextmanager
async def accepted(listener: socket.socket) -> AsyncIterator[Line]:
    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reader, writer = await asyncio.open_connection(sock=connection, limit=MAX_LINE_BYTES)
    writer.transport.set_write_buffer_limits(0)  # so that `send` returns only once all is sent
    try:
        yield Line(reader, writer)
    finally:
        writer.transport.abort()


async def unless(end: Awaitable[object], work: Awaitable[_T]) -> _T:
    """The result of `work`, or `Silence` if `end` comes first."""
    ending, working = asyncio.ensure_future(end), asyncio.ensure_future(work)
    try:
        await asyncio.wait([ending, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise Silence
    finally:
        ending.cancel()
        working.cancel()
        await asyncio.gather(ending, working, return_exceptions=True)


async def patiently(step: Awaitable[_T]) -> _T:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await step
    except TimeoutError:
        raise Silence from None
