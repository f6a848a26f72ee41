"""One launched room. Its jail has no gateway, and it can connect to the runner only at boot."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from attest.errors import Unavailable
from enclave.backends import Launch
from enclave.config import Limits
from enclave.contract import layout
from enclave.contract.messages import RoomMessage, TeeQuote
from enclave.host.quotes import QuoteSource, Subject
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.running import Jail
from enclave.jail.spec import JailSpec, Listen
from enclave.services.rooms.connection import Connection, PeerLost, accepted, unless

BOOT_SECONDS = 300.0  # SGX measures every page of two enclaves
DYING_SECONDS = 1.0
_MAX_OUTPUT_BYTES, _MAX_SHOWN = 64 * 1024, 400
_LIMITS = {"memory": "memory-limit", "processes": "process-limit"}
_CONTROL = Listen(*layout.RUNNER_ADDRESS)


class Room:
    """A booted room, which attests once and runs one snippet."""

    def __init__(self, launch: Launch, jail: Jail, connection: Connection) -> None:
        self._launch, self._jail, self._connection = launch, jail, connection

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
            return await self._cause_of_death()
        finally:
            self._jail.kill()

    async def _cause_of_death(self) -> str:
        with suppress(TimeoutError):
            async with asyncio.timeout(DYING_SECONDS):
                return _LIMITS.get((await self._jail.wait()).limit or "", "crashed")
        return "crashed"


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
