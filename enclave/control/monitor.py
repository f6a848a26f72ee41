"""Paces the checks for drift so that they stay cheap, and halts a run that has drifted."""

import asyncio
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from enclave.control.drift import Namespaces, bundle_drift, host_namespaces, jail_drift
from enclave.control.live import LiveRun
from enclave.events.report import Ending

IDLE_RATIO = 200  # each kind of check gets at most this fraction of a CPU
MAX_PERIODS = 30  # no check is put off for longer, however slow the agent makes it
_RECHECK_SECONDS = 0.05

_Finding = TypeVar("_Finding")


class _Paced(Generic[_Finding]):
    """A check that is repeated only when it is due. Until then, callers get the last result."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._due = 0.0
        self._turn = asyncio.Lock()

    async def latest(self, check: Callable[[], _Finding]) -> _Finding:
        def timed() -> tuple[_Finding, float]:
            began = time.thread_time()
            return check(), time.thread_time() - began

        async with self._turn:
            if (began := time.monotonic()) >= self._due:
                self._result, cost = await asyncio.to_thread(timed)
                periods = min(max(1, IDLE_RATIO * cost / self._period), MAX_PERIODS)
                self._due = began + periods * self._period
            return self._result


class Monitor:
    """One for each runner. Its runs share one search of the host, and one check of each bundle."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._host: _Paced[Namespaces] = _Paced(period)
        self._bundles: weakref.WeakValueDictionary[object, _Paced[Ending | None]]
        self._bundles = weakref.WeakValueDictionary()

    async def watch(self, run: LiveRun) -> None:
        copy = self._bundles.setdefault(run.bundle.root, _Paced(self._period))
        own: _Paced[Ending | None] = _Paced(self._period)
        while not run.jail.is_dying:
            check = partial(jail_drift, run.jail, await self._host.latest(host_namespaces))
            if drift := await own.latest(check):
                # A process or a jail that is just ending can look amiss for a moment.
                await asyncio.sleep(_RECHECK_SECONDS)
                drift = await asyncio.to_thread(check)
            drift = drift or await copy.latest(partial(bundle_drift, run.bundle))
            if drift and not run.jail.is_dying:
                run.halt(drift)
                return
            await asyncio.sleep(self._period)
