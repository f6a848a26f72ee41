"""A jail whose program has started."""

import asyncio
import contextlib
import os
import signal
import socket
import time

import msgspec

from enclave.jail import init
from enclave.jail.limits import SAMPLE_SECONDS, Enforcer
from enclave.jail.mounts import scratch_sizes
from enclave.jail.sampling import memory_in_use, processes_in_use
from enclave.jail.spec import Exit, JailSpec, LimitName, Listen, Usage

__all__ = ["Jail", "Started"]


class Started(msgspec.Struct, frozen=True):
    """What the launch got hold of."""

    pid: int
    program: int  # a pidfd
    root: int
    lifeline: socket.socket
    sockets: dict[Listen, socket.socket]


class Jail:
    """Made by `start_jail`. Its methods belong to the event loop's thread."""

    def __init__(
        self, spec: JailSpec, started: Started, enforcer: Enforcer, held: contextlib.ExitStack
    ) -> None:
        self.pid = started.pid  # the program's, as the host sees it
        self.sockets = started.sockets
        self.enforcement = enforcer.how
        self._spec, self._started, self._groups = spec, started, enforcer.groups
        self._loop = asyncio.get_running_loop()
        self._began = time.monotonic()
        self._exit: asyncio.Future[Exit] = self._loop.create_future()
        self._limit: LimitName | None = None
        self._clock_runs = False
        self._peaks: dict[LimitName, int] = {}
        self._watches = held.enter_context(contextlib.ExitStack())
        held.callback(self._finish)

        self._loop.add_reader(started.lifeline, self._finish)
        self._watches.callback(self._loop.remove_reader, started.lifeline)
        if (alarm := self._groups.memory_alarm()) is not None:
            self._watches.callback(os.close, alarm)
            self._loop.add_reader(alarm, self._on_memory_alarm, alarm)
            self._watches.callback(self._loop.remove_reader, alarm)
        for name, limit in enforcer.sampled.items():
            self._watches.callback(asyncio.create_task(self._sample(name, limit)).cancel)
        if not spec.hold_clock:
            self.start_clock()

    @property
    def has_ended(self) -> bool:
        return self._exit.done()

    async def wait(self) -> Exit:
        """Wait until the program has ended, and with it all that it started."""
        return await asyncio.shield(self._exit)

    def terminate(self) -> None:
        """Send SIGTERM to the program."""
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill the program, upon which process 1 kills the rest."""
        self._signal(signal.SIGKILL)

    def start_clock(self) -> None:
        """Start the time limit, if `hold_clock` kept it waiting."""
        if (seconds := self._spec.limits.time) and not self._clock_runs and not self._exit.done():
            self._clock_runs = True
            self._watches.callback(self._loop.call_later(seconds, self._on_time_up).cancel)

    def _signal(self, number: int) -> None:
        if not self._exit.done():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._started.program, number)

    def _on_time_up(self) -> None:
        self._limit = self._limit or "time"
        self.terminate()
        self._watches.callback(self._loop.call_later(self._spec.grace, self.kill).cancel)

    def _on_memory_alarm(self, alarm: int) -> None:
        os.eventfd_read(alarm)
        if self._groups.reached_memory_limit():
            self._limit = self._limit or "memory"
            self.kill()

    async def _sample(self, name: LimitName, limit: int) -> None:
        def measure() -> int:
            if name == "memory":
                return memory_in_use(self._started.root, scratch_sizes(limit), limit)
            return processes_in_use(self._started.root, limit)

        try:
            while (peak := self._peaks.get(name, 0)) <= limit:
                await asyncio.sleep(SAMPLE_SECONDS)
                self._peaks[name] = max(peak, await asyncio.to_thread(measure))
            self._limit = self._limit or name
        finally:
            self.kill()  # also if sampling failed: no limit, no run

    def _finish(self) -> None:
        if self._exit.done():
            return
        self._watches.close()
        wall = time.monotonic() - self._began
        status, usage = int(signal.SIGKILL), Usage(wall)  # if process 1 was killed, all were
        with contextlib.suppress(OSError):
            if report := self._started.lifeline.recv(init.REPORT.size):
                status, user, user_us, system, system_us, largest = init.REPORT.unpack(report)
                cpu = user + system + (user_us + system_us) / 1e6
                memory = max(largest * 1024, self._peaks.get("memory", 0))
                usage = Usage(wall, cpu, memory, self._peaks.get("processes"))
        code = os.waitstatus_to_exitcode(status)
        limit = self._limit or ("memory" if code and self._groups.killed_for_memory() else None)
        self._exit.set_result(
            Exit(128 - code if code < 0 else code, code < 0, limit, self._groups.refine(usage))
        )
