"""Serves one run's calls, each with a room of its own, and keeps the next room booted."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from attest.errors import Problem
from enclave.backends import Launch, plan_launch
from enclave.bundle.room_view import staged_room
from enclave.bundle.stage import StagedBundle
from enclave.config import Exec
from enclave.contract.rooms import ROOMS_ADDRESS
from enclave.events.recorder import Recorder
from enclave.host.identity import Host
from enclave.jail.running import Jail
from enclave.jail.spec import Listen
from enclave.run.control import Throttle
from enclave.services.rooms.line import Line, Silence, accepted, patiently, unless
from enclave.services.rooms.room import Room, booted_room

__all__ = ["Rooms"]

MAX_ROOMS = 4  # at once, the waiting one included
ROOMS_PER_SECOND = 25
ROOM_BURST = 25
GRACE_SECONDS = 2.0  # for a room to report its own time-out, with the output so far


class Rooms:
    listener = Listen(*ROOMS_ADDRESS)  # in the agent's jail

    def __init__(
        self, bundle: StagedBundle, terms: Exec, agent: Launch, host: Host, waive: frozenset[str]
    ) -> None:
        staged = staged_room(bundle)
        self._launch = plan_launch(staged, agent.backend)
        self._limits, self._terms = staged.config.limits, terms
        self._host, self._waive = host, waive
        self._calls = 0

    @asynccontextmanager
    async def serving(
        self, agent: Jail, started: asyncio.Event, recorder: Recorder
    ) -> AsyncIterator[None]:
        """No room outlives the block, or the agent."""
        self._listener, self._recorder = agent.sockets[self.listener], recorder

        async def keep() -> None:
            with suppress(Silence):
                await unless(agent.wait(), self._keep_one_ahead(started))

        keeping = asyncio.create_task(keep())
        try:
            yield
        finally:
            keeping.cancel()
            await asyncio.wait([keeping])
            if not keeping.cancelled():
                keeping.result()

    async def _keep_one_ahead(self, started: asyncio.Event) -> None:
        await started.wait()  # no sooner, or the boot would compete with the agent's attestation
        throttle, places = Throttle(ROOMS_PER_SECOND, ROOM_BURST), asyncio.Semaphore(MAX_ROOMS)
        with self._listener:  # if this fails, callers are turned away and not left waiting
            async with asyncio.TaskGroup() as group:
                while True:
                    await throttle.wait()
                    await places.acquire()
                    taken = asyncio.Event()
                    call = group.create_task(self._serve_one(taken))
                    call.add_done_callback(lambda _: places.release())
                    await taken.wait()

    async def _serve_one(self, taken: asyncio.Event) -> None:
        async with AsyncExitStack() as stack:
            allowed = self._calls < self._terms.calls
            spare = await self._boot(stack) if allowed else None
            caller = await stack.enter_async_context(accepted(self._listener))
            self._calls += 1
            taken.set()
            with suppress(Silence):
                wish = (await patiently(caller.receive("wish"))).body
                if not allowed:
                    self._note(
                        f"the run has made the {self._terms.calls:,} calls that [exec] allows"
                    )
                    await caller.send(ended="too-many-calls")
                # The spare may have died while it waited.
                elif not await self._relay(wish, caller, spare):
                    await self._relay(wish, caller, await self._boot(stack))

    def _note(self, reason: str) -> None:
        self._recorder.limit("exec", reason)

    async def _boot(self, stack: AsyncExitStack) -> Room | None:
        try:
            room = booted_room(self._launch, self._limits, self._waive)
            return await stack.enter_async_context(room)
        except Problem as problem:
            self._note(problem.cause)
            return None

    async def _relay(self, wish: str, caller: Line, room: Room | None) -> bool:
        """Carry one call, unless the room does not get as far as attesting."""
        if room is None:
            return False
        try:
            evidence = await patiently(room.attest(wish, self._host))
        except Silence:
            self._note("a room ended before it had attested")
            return False
        await patiently(caller.send(body=evidence))
        snippet = (await patiently(caller.receive("snippet"))).body
        # A caller has nothing more to say, so this waits for it to hang up.
        answer = await unless(caller.receive(), room.run(snippet, self._terms.time + GRACE_SECONDS))
        if answer.kind == "died":
            self._note(f"a room was ended ({answer.body}); its limits are under [exec]")
        field = "body" if answer.kind == "result" else "ended"
        await patiently(caller.send(**{field: answer.body}))
        return True
