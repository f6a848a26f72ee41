"""One launched room. Its jail has no gateway, and its only line to the runner is taken at boot."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from attest.errors import Unavailable
from enclave.backends import Launch
from enclave.config import Limits
from enclave.contract import layout
from enclave.host.identity import Host
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.running import Jail
from enclave.jail.spec import JailSpec, Listen
from enclave.services.rooms.line import Line, Message, Silence, accepted, unless

__all__ = ["Room", "booted_room"]

BOOT_SECONDS = 300.0  # SGX measures every page of two enclaves
DYING_SECONDS = 1.0
_MAX_COMPLAINT_BYTES, _MAX_SHOWN = 64 * 1024, 400
_LIMITS = {"memory": "memory-limit", "processes": "process-limit"}
_CONTROL = Listen(*layout.RUNNER_ADDRESS)


class Room:
    def __init__(self, launch: Launch, jail: Jail, line: Line) -> None:
        self._launch, self._jail, self._line = launch, jail, line

    async def attest(self, wish: str, host: Host) -> str:
        """The room's evidence. It gets its one quote here, before it has seen any snippet."""
        await self._line.send(body=wish)
        if self._launch.simulated:
            asked = await self._line.receive("sgx-quote")
            quote = host.simulated_quote(self._launch.measurement, asked.report_data)
            await self._line.send(quote=quote)
        return (await self._line.receive("evidence")).body

    async def run(self, snippet: str, seconds: float) -> Message:
        """One more line is read from the room, for the caller alone, and none is answered."""
        try:
            async with asyncio.timeout(seconds):
                await self._line.send(body=snippet)
                return await self._line.receive("result", "refused")
        except TimeoutError:
            return Message("died", "time-limit")
        except Silence:
            return Message("died", await self._cause_of_death())
        finally:
            self._jail.kill()

    async def _cause_of_death(self) -> str:
        with suppress(TimeoutError):
            async with asyncio.timeout(DYING_SECONDS):
                return _LIMITS.get((await self._jail.wait()).limit or "", "crashed")
        return "crashed"


@asynccontextmanager
async def booted_room(launch: Launch, limits: Limits, waive: frozenset[str]) -> AsyncIterator[Room]:
    async with AsyncExitStack() as stack:
        # Read only if the room fails to boot, so a snippet has no console to write to.
        complaints, theirs = os.pipe()
        os.set_blocking(complaints, False)
        for end in (complaints, theirs):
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
                    line = await unless(jail.wait(), stack.enter_async_context(accepted(listener)))
                await line.receive("ready")
        except (Silence, TimeoutError):
            raise await _boot_failure(jail, complaints) from None
        yield Room(launch, jail, line)


async def _boot_failure(jail: Jail, complaints: int) -> Unavailable:
    jail.kill()
    if limit := (await jail.wait()).limit:
        return Unavailable(f"a room reached its limit on {limit} under [exec] while it started")
    said = b""
    with suppress(BlockingIOError):
        said = os.read(complaints, _MAX_COMPLAINT_BYTES)
    last = " ".join(said.decode(errors="replace").split())[-_MAX_SHOWN:]
    return Unavailable(f"a room ended while it started: {last or 'it said nothing'}")
