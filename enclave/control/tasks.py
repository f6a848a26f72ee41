"""Background tasks that end with their owner."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

_T = TypeVar("_T")


class Tasks(set[asyncio.Task[Any]]):
    """Holds each task until it is done."""

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task

    async def cancel(self) -> None:
        """Cancel them all, and wait until they have ended."""
        for task in self:
            task.cancel()
        await asyncio.gather(*self, return_exceptions=True)
