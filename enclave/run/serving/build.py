"""One build of a service, from its launch to its report."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from attest.wire.kbs import ANY_LEASE
from enclave.base.tasks import Tasks
from enclave.bundle.stage import StagedBundle
from enclave.contract.messages import STANDING_BY
from enclave.events.report import LISTENING, Result, Step
from enclave.run.request import RunOptions
from enclave.run.serving.leases import LeaseFiles

if TYPE_CHECKING:
    from enclave.control.live import LiveRun

_LOOK_SECONDS = 0.2


class Build:
    """Starts at once, as `task`. With `take_over`, it may end a lease that it knows nothing of."""

    def __init__(
        self,
        bundle: StagedBundle,
        launch: Callable[[RunOptions], Awaitable[Result]],
        options: RunOptions,
        leases: LeaseFiles | None,
        take_over: bool = False,
    ) -> None:
        self.bundle = bundle
        self.live: LiveRun | None = None
        # It has passed the broker's every check, and waits for a free lease of its order.
        self.standing_by = asyncio.Event()
        self.admitted = asyncio.Event()  # it has been given a lease
        self.ready = asyncio.Event()  # its agent listens or, if it has no port, has started
        self._launch, self._options, self._leases = launch, options, leases
        self._stop, self._is_stopped = asyncio.Event(), False
        self._lease = ""
        self.task = asyncio.create_task(self._run([ANY_LEASE] if take_over else []))

    def stop(self) -> None:
        """Drain it, as SIGTERM does."""
        self._is_stopped = True
        self._stop.set()

    async def reaches(self, *events: asyncio.Event, seconds: float | None) -> bool:
        """Whether one of these happens in time, and with the build still running."""
        waits = Tasks()
        try:
            either = [self.task, *(waits.start(event.wait()) for event in events)]
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await waits.cancel()
        return not self.task.done() and any(event.is_set() for event in events)

    async def _run(self, others: list[str]) -> Result:
        while True:
            result = await self._attempt(others)
            if self._is_stopped or not self._stop.is_set():
                return result
            self._stop, self._lease = asyncio.Event(), ""

    async def _attempt(self, others: list[str]) -> Result:
        leases, watches, held = self._leases, Tasks(), ExitStack()
        dead = leases.dead() if leases else []

        def on_launch(live: "LiveRun") -> None:
            self.live = live
            if tell := self._options.get("on_launch"):
                tell(live)
            if not self.bundle.config.listen:
                watches.start(self._ready_once_started(live))

        def on_step(step: Step) -> None:
            if step.name == LISTENING:
                self.ready.set()
            elif step.name == STANDING_BY and leases:
                self.standing_by.set()
                watches.start(self._start_again_after_a_death(leases, dead))
            if tell := self._options.get("on_step"):
                tell(step)

        def on_lease(lease: str) -> None:
            self._lease = lease
            self.admitted.set()
            if leases:
                if file := leases.hold(lease):
                    held.enter_context(file)
                leases.forget(dead)

        own = RunOptions(stop=self._stop, replaces=[*dead, *others])
        own |= RunOptions(on_launch=on_launch, on_step=on_step, on_lease=on_lease)
        with held:
            try:
                result = await self._launch(self._options | own)
            finally:
                await watches.cancel()
            if leases and result.report.closed:
                leases.forget([self._lease])
        return result

    async def _ready_once_started(self, live: "LiveRun") -> None:
        await live.started.wait()
        self.ready.set()

    async def _start_again_after_a_death(self, leases: LeaseFiles, known: list[str]) -> None:
        """A guest hears only once which leases it may replace."""
        while not self._lease:
            if set(leases.dead()).difference(known):
                self._stop.set()
                return
            await asyncio.sleep(_LOOK_SECONDS)
