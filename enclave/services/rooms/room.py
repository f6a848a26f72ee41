"""One launched room, and the runner's connections to it and to its caller. Either may be hostile.

A room's jail has no gateway, and it can connect to the runner only at boot.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TypeVar

import msgspec

from attest.errors import Unavailable
from enclave.backends.seam import Launch
from enclave.base.accepting import next_connection
from enclave.base.messages import MessageDecoder
from enclave.config import Limits
from enclave.contract import layout
from enclave.contract.messages import MAX_REPLY_BYTES, RoomMessage, TeeQuote
from enclave.host.quotes import QuoteSource, Subject
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.running import Jail
from enclave.jail.spec import JailSpec, Listen

STEP_SECONDS = 60.0  # for each step of a call but the snippet itself

_T = TypeVar("_T")
_DECODER = MessageDecoder(RoomMessage, TeeQuote)
_M = TypeVar("_M", RoomMessage, TeeQuote)

BOOT_SECONDS = 300.0  # SGX measures every page of two enclaves
DYING_SECONDS = 1.0
_MAX_OUTPUT_BYTES, _MAX_SHOWN = 64 * 1024, 400
_LIMITS = {"memory": "memory-limit", "processes": "process-limit"}
_CONTROL = Listen(*layout.RUNNER_ADDRESS)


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
    connection = await next_connection(listener)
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


class Room:
    """A booted room, which attests once and runs one snippet."""

    def __init__(self, launch: Launch, jail: Jail, connection: Connection) -> None:
        self._launch, self.jail, self._connection = launch, jail, connection

    async def attest(self, request: str, tee: QuoteSource | None) -> str:
        """The room's evidence. It gets its one quote here, before it has seen any snippet."""
        await self._connection.send(body=request)
        if tee:
            asked = await self._connection.next(TeeQuote)
            subject = Subject(self._launch.measurement)
            await self._connection.send(**await tee.quote(asked.report_data, subject))
        return (await self._connection.receive("evidence")).body

    async def run(self, snippet: str, seconds: float) -> RoomMessage | str:
        """The room's answer, or else why it died. Once it has a snippet, it gets no reply."""
        try:
            async with asyncio.timeout(seconds):
                await self._connection.send(body=snippet)
                return await self._connection.receive("result", "refused")
        except TimeoutError:
            return "time-limit"
        except PeerLost:
            with suppress(TimeoutError):
                async with asyncio.timeout(DYING_SECONDS):
                    return _LIMITS.get((await self.jail.wait()).limit or "", "crashed")
            return "crashed"
        finally:
            self.jail.kill()


@asynccontextmanager
async def booted_room(launch: Launch, limits: Limits, waive: frozenset[str]) -> AsyncIterator[Room]:
    """Launch a room and wait until it is ready. It is killed when the block ends."""
    async with AsyncExitStack() as stack:
        # Read only if the room fails to boot, so a snippet has no console to write to.
        output, theirs = os.pipe()
        os.set_blocking(output, False)
        for end in (output, theirs):
            stack.callback(os.close, end)
        spec = JailSpec(
            launch.argv,
            env=launch.env,
            cwd=launch.cwd,
            mounts=launch.mounts,
            limits=limits,
            defaults=jail_defaults(),
            enclaves=launch.enclaves,
            listeners=[_CONTROL],
            stdout=theirs,
            stderr=theirs,
            waive=waive,
        )
        jail = await stack.enter_async_context(start_jail(spec))
        try:
            async with asyncio.timeout(BOOT_SECONDS):
                with jail.sockets[_CONTROL] as listener:
                    connection = await unless(
                        jail.wait(), stack.enter_async_context(accepted(listener))
                    )
                await connection.receive("ready")
        except (PeerLost, TimeoutError):
            raise await _boot_failure(jail, output) from None
        yield Room(launch, jail, connection)


async def _boot_failure(jail: Jail, output: int) -> Unavailable:
    jail.kill()
    if limit := (await jail.wait()).limit:
        return Unavailable(f"a room reached its limit on {limit} under [exec] while it started")
    said = b""
    with suppress(BlockingIOError):
        said = os.read(output, _MAX_OUTPUT_BYTES)
    last = " ".join(said.decode(errors="replace").split())[-_MAX_SHOWN:]
    return Unavailable(f"a room ended while it started: {last or 'it said nothing'}")
