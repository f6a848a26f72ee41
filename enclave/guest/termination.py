"""Notices a SIGTERM that would have killed the agent, so that its run can close first.

The agent still sees SIG_DFL, may set a handler of its own or the default again, and forks children
that die as usual. A Python handler runs only once the main thread leaves native code, so
`faulthandler`, whose handler is native, also writes to a pipe that the guest's own thread watches.
"""

import _thread
import faulthandler
import os
import sys
from collections.abc import Callable
from select import select
from time import sleep
from typing import Any

_signal: Any = sys.modules["_signal"]  # `signal` looks its functions up here, at every call
SIGTERM: int = _signal.SIGTERM
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class Termination:
    """Make it in the main thread. `react` is then called in that thread, in ours, or in both."""

    def __init__(self, react: Callable[[], None]) -> None:
        self._react = react
        self._handler = lambda *_: react()
        self._alarm, self._bell = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._pipe = _identity(self._alarm)
        self._forked = False
        self._masks: dict[int, set[int]] = {}
        self._set(SIGTERM, _signal.SIG_DFL)
        _signal.signal, _signal.getsignal = self._set, self._get
        os.register_at_fork(
            before=self._hold, after_in_parent=self._release, after_in_child=self._leave_child
        )

    def pause(self, seconds: float) -> None:
        """Sleep, and react if SIGTERM comes meanwhile."""
        if not self._has_pipe():
            return sleep(seconds)
        try:
            rang = select([self._alarm], [], [], seconds)[0]
            if rang and self._has_pipe() and os.read(self._alarm, 65536):
                self._react()
            elif rang:
                self._pipe = None
        except OSError:
            self._pipe = None
        return None

    def _has_pipe(self) -> bool:
        """An agent may close descriptors that it never opened, and use their numbers again."""
        return self._pipe is not None and self._pipe == _identity(self._alarm)

    def _set(self, number: int, handler: object, /) -> object:
        if number != SIGTERM or self._forked:
            return _set_handler(number, handler)
        is_default = type(handler) is int and handler == _signal.SIG_DFL
        chosen = self._handler if is_default else handler
        previous = _set_handler(SIGTERM, chosen)  # refuses what Python would
        faulthandler.unregister(SIGTERM)  # which may put an older handler back
        _set_handler(SIGTERM, chosen)
        if is_default and self._has_pipe():
            faulthandler.register(SIGTERM, self._bell, all_threads=False, chain=True)
        return self._as_seen(previous)

    def _get(self, number: int, /) -> object:
        return self._as_seen(_get_handler(number))

    def _as_seen(self, handler: object) -> object:
        return _signal.SIG_DFL if handler is self._handler else handler

    def _hold(self) -> None:
        """Or a child that is terminated at birth would ring its parent's bell."""
        self._masks[_thread.get_ident()] = _signal.pthread_sigmask(_signal.SIG_BLOCK, [SIGTERM])

    def _release(self) -> None:
        if SIGTERM not in self._masks.pop(_thread.get_ident(), ()):
            _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [SIGTERM])

    def _leave_child(self) -> None:
        self._forked = True
        if _get_handler(SIGTERM) is self._handler:
            faulthandler.unregister(SIGTERM)
            _set_handler(SIGTERM, _signal.SIG_DFL)
        self._release()


def _identity(descriptor: int) -> tuple[int, int, int] | None:
    try:
        found = os.fstat(descriptor)
    except OSError:
        return None
    return found.st_mode, found.st_dev, found.st_ino
