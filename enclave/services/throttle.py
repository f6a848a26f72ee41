"""Slows down a guest that asks too often."""

import asyncio
import time


class Throttle:
    """A token bucket that makes the caller wait."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second
        self._headroom = burst * self._interval
        self._paid_until = 0.0

    async def wait(self) -> None:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now) + self._interval
        if (delay := self._paid_until - now - self._headroom) > 0:
            await asyncio.sleep(delay)
