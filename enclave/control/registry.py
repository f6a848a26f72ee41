"""A runner's live runs, and the socket at which `enclave ps`, `kill` and `withdraw` find them.

Every run imports this module, so it imports the request handler and the drift monitor on first use.
"""

import asyncio
import os
import socket
import weakref
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from enclave.base.home import make_private
from enclave.control.channel import RUNNER_NUMBERS, mark_presence, name_prefix, peer_of
from enclave.control.starting import Killed, StartingRun
from enclave.control.tasks import Tasks
from enclave.events.report import Ending

if TYPE_CHECKING:
    from enclave.control.live import LiveRun
    from enclave.control.monitor import Monitor

MONITOR_SECONDS = 2.0
_ACCEPT_RETRY_SECONDS = 0.1

_presences: weakref.WeakSet[ExitStack] = weakref.WeakSet()


class Registry:
    """Lists one runner's runs, and answers for them while its `async with` block lasts."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._runs: list[StartingRun] = []
        self._tasks = Tasks()
        self._monitor: Monitor | None = None

    async def __aenter__(self) -> Self:
        number = int.from_bytes(os.urandom(8)) % RUNNER_NUMBERS
        with ExitStack() as held:
            self._listener = held.enter_context(socket.socket(socket.AF_UNIX))
            self._listener.setblocking(False)
            self._listener.bind(f"\0{name_prefix(self._home)}{number:016x}")
            self._listener.listen(socket.SOMAXCONN)
            home = os.open(make_private(self._home), os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, home)
            mark_presence(home, number)
            self._presence = held.pop_all()
        _presences.add(self._presence)
        self._accepting = asyncio.create_task(self._accept())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._accepting.cancel()
        try:
            # Requests are not cancelled, because whoever killed the last run awaits an answer.
            await asyncio.gather(self._accepting, *self._tasks, return_exceptions=True)
        finally:
            self._presence.close()

    def runs(self) -> list["LiveRun | StartingRun"]:
        """Those that have not ended, oldest first."""
        return [run.live or run for run in self._runs if not run.live or run.live.is_active]

    @asynccontextmanager
    async def starting(self, name: str) -> AsyncIterator[StartingRun]:
        """List a run while the block lasts. A kill before its launch raises `Killed` from it."""
        work = asyncio.timeout(None)
        run = StartingRun(name, work)
        self._runs.append(run)
        try:
            async with work:
                yield run
        except TimeoutError:
            if run.was_killed:
                raise Killed(run.id) from None
            raise
        finally:
            self._runs.remove(run)
            run.ended.set()

    @asynccontextmanager
    async def launched(self, run: StartingRun, live: "LiveRun") -> AsyncIterator[None]:
        """From here on a kill goes to the jail. Watch that for drift while the block lasts."""
        if run.was_killed:  # just now, and its cancellation has yet to arrive
            raise Killed(run.id)
        run.live = live
        watching = asyncio.create_task(self._watch(live))
        try:
            yield
        finally:
            watching.cancel()

    async def _watch(self, run: "LiveRun") -> None:
        # Ids are random, so runs that start together are looked at in turn.
        await asyncio.sleep(MONITOR_SECONDS * (0.5 + int(run.id[:2], 16) / 256))
        try:
            from enclave.control.monitor import Monitor

            self._monitor = self._monitor or Monitor(MONITOR_SECONDS)
            await self._monitor.watch(run)
        except Exception as error:  # noqa: BLE001 (a run must not go on unmonitored)
            run.halt(Ending("drift", "monitor-failed", f"The drift monitor failed: {error!r}."))

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError:  # out of descriptors, say
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if peer_of(connection).uid in (0, os.geteuid()):
                from enclave.control.requests import answer

                self._tasks.start(answer(connection, self.runs))
            else:
                connection.close()
            await asyncio.sleep(0)  # a flood from another user must not starve the loop


def _close_presences() -> None:
    """A fork of the runner must not keep its name or its lock alive."""
    for presence in list(_presences):
        presence.close()


os.register_at_fork(after_in_child=_close_presences)
