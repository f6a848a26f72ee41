"""The supervisor's event loop."""

import _thread
import os
import select
import signal
from collections.abc import Callable


class Loop:
    """Calls a function whenever its descriptor is readable. It belongs to the main thread."""

    def __init__(self) -> None:
        # Another thread takes this to keep the agent's files still, under Gramine.
        self.serving = _thread.allocate_lock()
        self._poll = select.poll()
        self._watched: dict[int, Callable[[], object]] = {}
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self.watch(self._signals, lambda: os.read(self._signals, 4096))

    def watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._watched[descriptor] = on_readable
        self._poll.register(descriptor, select.POLLIN)

    def ignore(self, descriptor: int) -> None:
        del self._watched[descriptor]
        self._poll.unregister(descriptor)

    def step(self, seconds: float | None = None) -> bool:
        """Wait for a descriptor or a signal that has a handler. Return whether a signal came."""
        ready = [each for each, _ in self._poll.poll(None if seconds is None else seconds * 1000)]
        with self.serving:
            for descriptor in ready:
                self._watched[descriptor]()
        return self._signals in ready
