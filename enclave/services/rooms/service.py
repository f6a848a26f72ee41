"""Serves one run's calls, each with a room of its own, and keeps the next room booted."""

import asyncio
from contextlib import AsyncExitStack, suppress
from functools import partial

from attest.errors import Problem
from enclave.backends import plan_launch
from enclave.base.tasks import Throttle
from enclave.contract.rooms import ROOMS_ADDRESS
from enclave.jail.spec import Listen
from enclave.services import Plan, Run, RunService
from enclave.services.rooms.room import (
    Connection,
    PeerLost,
    Room,
    accepted,
    booted_room,
    in_time,
    unless,
)

MAX_ROOMS = 4  # at once, the waiting one included
ROOMS_PER_SECOND = 25
GRACE_SECONDS = 2.0  # for a room to report its own time-out, with the output so far


class RoomService(RunService):
    """Relays each of the agent's calls to a fresh clean room. No room outlives the agent."""

    listeners = (Listen(*ROOMS_ADDRESS),)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert plan.bundle.config.exec  # noqa: S101 (for the type checker)
        staged = plan.bundle.room()
        self._launch = plan_launch(staged, plan.launch.backend)
        self._config, self._terms = staged.config, plan.bundle.config.exec
        self._calls = 0

    async def watch(self, run: Run) -> None:
        self._listener = run.jail.sockets[self.listeners[0]]
        self._services = run.services
        self._note = partial(run.recorder.limit, "exec")
        await run.progress.started.wait()  # or the boot would compete with the agent's attestation
        throttle, places = Throttle(ROOMS_PER_SECOND), asyncio.Semaphore(MAX_ROOMS)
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
            with suppress(PeerLost):
                request = (await in_time(caller.receive("wish"))).body
                if not allowed:
                    self._note(
                        f"the run has made the {self._terms.calls:,} calls that [exec] allows"
                    )
                    await caller.send(ended="too-many-calls")
                # The spare may have died while it waited.
                elif not await self._relay(request, caller, spare):
                    await self._relay(request, caller, await self._boot(stack))

    async def _boot(self, stack: AsyncExitStack) -> Room | None:
        try:
            booting = booted_room(self._launch, self._config.limits, self.plan.site.waive)
            room = await stack.enter_async_context(booting)
            for service in self._services:
                await service.prepare_room(room.jail, self._config)
            return room
        except Problem as problem:
            self._note(problem.cause)
            return None

    async def _relay(self, request: str, caller: Connection, room: Room | None) -> bool:
        """Carry one call, unless the room does not get as far as attesting."""
        if room is None:
            return False
        try:
            evidence = await in_time(room.attest(request, self.plan.tee))
        except PeerLost:
            self._note("a room ended before it had attested")
            return False
        await in_time(caller.send(body=evidence))
        snippet = (await in_time(caller.receive("snippet"))).body
        # The caller sends nothing more, so its `receive` ends only when it hangs up.
        answer = await unless(caller.receive(), room.run(snippet, self._terms.time + GRACE_SECONDS))
        if isinstance(answer, str):
            self._note(f"a room was ended ({answer}); its limits are under [exec]")
            reply = {"ended": answer}
        else:
            reply = {"body" if answer.kind == "result" else "ended": answer.body}
        await in_time(caller.send(**reply))
        return True
