"""What both stores share: work that arrives together is done in one transaction."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from attest.broker.store.schema import Queries, T
from attest.errors import Unavailable

MAX_WAIT = 15.0  # seconds in the queue; by then, the caller has given up

Work = Callable[[Queries], Any]
Outcome = tuple[object, Exception | None]


class _Job(NamedTuple):
    work: Work
    done: asyncio.Future[Any]
    queued: float

    def answer(self, value: object, error: Exception | None) -> None:
        if self.done.cancelled():
            return
        if error is None:
            self.done.set_result(value)
        else:
            self.done.set_exception(error)


class Batches:
    """Hands `run` up to `size` pieces of work at a time, in up to `workers` tasks of its own.

    So a caller that is cancelled never cuts a transaction short. If `run` raises, all of it failed.
    """

    def __init__(
        self, run: Callable[[list[Work]], Awaitable[list[Outcome]]], size: int, workers: int = 1
    ) -> None:
        self._run, self._size, self._workers = run, size, workers
        self._waiting: deque[_Job] = deque()
        self._tasks: set[asyncio.Task[Any] | None] = set()
        self._starting = False

    async def submit(self, work: Callable[[Queries], T]) -> T:
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Job(work, done, time.monotonic()))
        self._add_worker()
        return await done

    async def finish(self) -> None:
        while tasks := [task for task in self._tasks if task]:
            await asyncio.wait(tasks)

    def _add_worker(self) -> None:
        if self._waiting and not self._starting and len(self._tasks) < self._workers:
            self._starting = True
            self._tasks.add(asyncio.create_task(self._drain()))

    async def _drain(self) -> None:
        self._starting = False
        try:
            while batch := self._take():
                self._add_worker()
                try:
                    outcomes = await self._run([job.work for job in batch])
                except Exception as error:  # noqa: BLE001 (it is raised again, in each caller)
                    outcomes = [(None, error)] * len(batch)
                for job, outcome in zip(batch, outcomes, strict=True):
                    job.answer(*outcome)
        finally:
            self._tasks.discard(asyncio.current_task())

    def _take(self) -> list[_Job]:
        batch: list[_Job] = []
        while self._waiting and len(batch) < self._size:
            if time.monotonic() - (job := self._waiting.popleft()).queued < MAX_WAIT:
                batch.append(job)
            else:
                job.answer(None, Unavailable("The broker's store is too slow.", "Try again."))
        return batch
