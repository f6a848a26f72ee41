"""An event loop for carrying bytes, which the guest and the runner both use.

A process that only passes messages on wakes with cold caches, and then a turn of asyncio's loop
costs more than the message does. So this one calls what `add_reader` was given straight from its
selector, and takes a whole turn only when something else is due.
"""

import asyncio
import select
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from operator import itemgetter
from typing import Any, TypeVarTuple

_Ts = TypeVarTuple("_Ts")
_EVENTS_AT_ONCE = 32


class _Selector(selectors.EpollSelector):
    """Waits on a second epoll, which holds the readers and asyncio's own epoll."""

    _fd_to_key: dict[int, selectors.SelectorKey]

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.is_turn_due = False
        self._loop = loop
        self._readers: dict[int, Callable[[], object]] = {}
        self._epoll = select.epoll()
        self._epoll.register(self.fileno(), select.EPOLLIN)

    def is_asyncios(self, descriptor: int) -> bool:
        return descriptor in self._fd_to_key  # `get_map` is slow to say no

    def watch(self, descriptor: int, read: Callable[[], object]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._readers[descriptor] = read

    def ignore(self, descriptor: int) -> bool:
        if not self._readers.pop(descriptor, None):
            return False
        with suppress(OSError):  # closing it has taken it out
            self._epoll.unregister(descriptor)
        return True

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        deadline = time.monotonic() + timeout if timeout else None
        self.is_turn_due, readers, has_others = timeout == 0, self._readers, False
        while ready := self._epoll.poll(timeout, _EVENTS_AT_ONCE):
            ready.sort(key=itemgetter(1))  # hang-ups last: closing is slow, and nobody waits for it
            for descriptor, read in [(each, readers.get(each)) for each, _ in ready]:
                if not read:
                    has_others = True
                elif timeout == 0:  # behind the callbacks that wait, which may yet remove it
                    self._loop.call_soon(self._call, descriptor, read)
                else:
                    self._call(descriptor, read)
            if has_others:
                return super().select(0)
            if self.is_turn_due or (deadline and (timeout := deadline - time.monotonic()) <= 0):
                break
        return []

    def _call(self, descriptor: int, read: Callable[[], object]) -> None:
        try:
            if read is self._readers.get(descriptor):  # or it has been removed meanwhile
                read()
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 (as asyncio does)
            context = {"message": f"Exception in callback {read!r}", "exception": error}
            self._loop.call_exception_handler(context)

    def close(self) -> None:
        self._readers.clear()
        self._epoll.close()
        super().close()


class DispatchingLoop(asyncio.SelectorEventLoop):
    """Remove a reader before closing its socket. Readers share one `contextvars` context."""

    def __init__(self) -> None:
        self._dispatcher = _Selector(self)
        super().__init__(self._dispatcher)

    def add_reader(self, fd: Any, callback: Callable[[*_Ts], object], *args: *_Ts) -> None:
        descriptor = fd if isinstance(fd, int) else fd.fileno()
        self.remove_reader(descriptor)
        self._dispatcher.watch(descriptor, partial(callback, *args))

    def remove_reader(self, fd: Any) -> bool:
        descriptor = fd if isinstance(fd, int) else fd.fileno()
        was_asyncios = self._dispatcher.is_asyncios(descriptor) and super().remove_reader(fd)
        return self._dispatcher.ignore(descriptor) or was_asyncios

    def call_soon(
        self, callback: Callable[[*_Ts], object], *args: *_Ts, context: Context | None = None
    ) -> asyncio.Handle:
        self._dispatcher.is_turn_due = True
        return super().call_soon(callback, *args, context=context)

    def call_at(
        self,
        when: float,
        callback: Callable[[*_Ts], object],
        *args: *_Ts,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        self._dispatcher.is_turn_due = True
        return super().call_at(when, callback, *args, context=context)

    def stop(self) -> None:
        self._dispatcher.is_turn_due = True
        super().stop()
