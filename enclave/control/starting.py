"""A run whose jail is not up yet, as its operator sees it."""

import asyncio
import os
import time
from typing import TYPE_CHECKING

from attest.errors import BadInput, Problem
from enclave.control.channel import RunInfo
from enclave.events.report import BY_OPERATOR, Result

if TYPE_CHECKING:
    from enclave.control.live import LiveRun


class Killed(Problem):
    """The operator killed a run before its enclave was launched. `result` reports that."""

    def __init__(self, run_id: str) -> None:
        super().__init__(BY_OPERATOR.reason)
        self.result = Result(BY_OPERATOR.report(id=run_id))


class StartingRun:
    """From `Runner.runs()`, while the run is built or measured. It keeps its id once launched."""

    def __init__(self, name: str, work: asyncio.Timeout) -> None:
        self.id = os.urandom(6).hex()
        self.name = name  # of its file, until the agent's own has been read
        self.live: LiveRun | None = None
        self.was_killed = False
        self.ended = asyncio.Event()
        self._work = work
        self._began = time.monotonic()

    def describe(self) -> RunInfo:
        """Its row in `enclave ps`."""
        if self.live:
            return self.live.describe()
        return RunInfo(
            id=self.id,
            agent=self.name,
            state="ended" if self.ended.is_set() else "starting",
            backend="",
            measurement="",
            runner_pid=os.getpid(),
            pid=None,
            seconds=round(time.monotonic() - self._began, 3),
            network=[],
            open_connections=0,
            egress=0,
        )

    async def kill(self) -> None:
        """Return once it is certain that the agent will never start. Its outcome is "killed"."""
        if self.live:
            return await self.live.kill()
        if not (self.was_killed or self.ended.is_set()):
            self.was_killed = True
            self._work.reschedule(0)  # a deadline in the past cancels the work
        await self.ended.wait()
        return None

    def withdraw(self, rule: str) -> int:
        """As `LiveRun.withdraw`, once the run has been launched."""
        if self.live:
            return self.live.withdraw(rule)
        raise BadInput(f"Run {self.id} is still starting.", "Try again in a moment, or kill it.")
