"""Rate limits."""

import time


class TokenBucket:
    """Allows `burst` events at once, and `per_second` on average."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._left, self._checked = burst, time.monotonic()

    def spend(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._checked) * self._per_second)
        self._checked = now
        if self._left < 1:
            return False
        self._left -= 1
        return True
