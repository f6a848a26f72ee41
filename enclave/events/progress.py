"""How far a run has got, and why it must end."""

import asyncio
import time
from collections.abc import Callable
from enum import StrEnum

from enclave.events.report import Ending, Step

MAX_STEPS = 64


class State(StrEnum):
    """`enclave.run.lifecycle` has the transitions between these."""

    BOOTING = "booting"
    WAITING = "waiting"  # the guest is up, and has no order yet
    ATTESTING = "attesting"
    ATTESTED = "attested"
    RUNNING = "running"


class Progress:
    """Made just before the launch. The first ending that is given is the one that counts."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.state = State.BOOTING
        self.steps: list[Step] = []
        self.on_step: Callable[[Step], None] = lambda _: None
        self.booted, self.started = asyncio.Event(), asyncio.Event()  # the guest, and the agent
        self.ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()

    def record(self, name: str, seconds: float) -> None:
        if len(self.steps) < MAX_STEPS:
            self.steps.append(Step(name, seconds))
            self.on_step(self.steps[-1])

    def end(self, ending: Ending) -> None:
        if not self.ending.done():
            self.ending.set_result(ending)
