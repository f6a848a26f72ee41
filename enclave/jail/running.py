"""A jail whose program has started."""

import asyncio
import contextlib
import functools
import os
import resource
import signal
import socket
import time
from collections.abc import Callable

import msgspec

from enclave.jail import init
from enclave.jail.libc import pidfd_send_signal
from enclave.jail.limits import SAMPLE_SECONDS, Enforcer
from enclave.jail.mounts import scratch_sizes
from enclave.jail.sampling import (
    MemoryMeter,
    children_on_host,
    live_processes,
    processes_in_use,
    read_mounts,
)
from enclave.jail.spec import Enclaves, Exit, JailSpec, LimitName, Listen, Usage


class Jail(msgspec.Struct, dict=True, eq=False):
    """A running jail, from `start_jail`. Call its methods on the event loop's thread."""

    spec: JailSpec
    enforcer: Enforcer
    pid: int  # the program's, as the host sees it
    root: int  # a descriptor of its root folder
    sockets: dict[Listen, socket.socket]
    mounts_at_launch: bytes  # its mountinfo
    _program: int  # a pidfd
    _lifeline: socket.socket
    _meter: MemoryMeter | None  # if its memory is sampled
    _held: contextlib.ExitStack

    def __post_init__(self) -> None:
        self.enforcement, self._groups = self.enforcer.how, self.enforcer.groups
        self.scratch = scratch_sizes(self.spec)
        self.is_dying = False
        self._loop = asyncio.get_running_loop()
        self._began = time.monotonic()
        self._exit: asyncio.Future[Exit] = self._loop.create_future()
        self._limit: LimitName | None = None
        self._by_enclaves = False
        self._clock_runs = False
        self._peaks: dict[LimitName, int] = {}
        self._watches = self._held.enter_context(contextlib.ExitStack())
        self._held.callback(self._finish)

        self._loop.add_reader(self._lifeline, self._finish)
        self._watches.callback(self._loop.remove_reader, self._lifeline)
        if (alarm := self._groups.memory_alarm()) is not None:
            self._watches.callback(os.close, alarm)
            self._loop.add_reader(alarm, self._on_memory_alarm, alarm)
            self._watches.callback(self._loop.remove_reader, alarm)
            if self._groups.killed_for_memory():  # before the alarm was set
                os.eventfd_write(alarm, 1)
        for name, seconds in self.enforcer.sampled.items():
            measure: Callable[[int], int] = functools.partial(processes_in_use, self.root)
            if name == "memory" and self._meter:
                measure = self._meter.measure
            sampling = self._sample(name, seconds, measure)
            self._watches.callback(asyncio.create_task(sampling).cancel)
        if enclaves := self.spec.enclaves:
            self._watches.callback(asyncio.create_task(self._sample_enclaves(enclaves)).cancel)
        if not self.spec.hold_clock:
            self.start_clock()

    @property
    def has_ended(self) -> bool:
        return self._exit.done()

    async def wait(self) -> Exit:
        """Wait until the program has ended, and with it all that it started."""
        return await asyncio.shield(self._exit)

    def terminate(self) -> None:
        """Send SIGTERM to the program."""
        if not self.has_ended:
            with contextlib.suppress(ProcessLookupError):
                pidfd_send_signal(self._program, signal.SIGTERM)

    def kill(self) -> None:
        """Kill every process, through process 1, which no CPU limit slows down."""
        if not (self.has_ended or self.is_dying):
            self.is_dying = True
            with contextlib.suppress(OSError):  # it has exited
                self._lifeline.shutdown(socket.SHUT_WR)
            self._groups.unthrottle()

    def cap_file_size(self, size: int) -> None:
        """Limit the size of any one file."""
        self.enforcer.lower(self.pid, resource.RLIMIT_FSIZE, size)
        # The guest forks at boot, and what it preloads may too. Parents go first, so that a process
        # born meanwhile inherits the limit. The drift monitor holds them all to it.
        generation = [self.pid]
        while generation := children_on_host(*generation):
            for each in generation:
                with contextlib.suppress(ProcessLookupError):
                    self.enforcer.lower(each, resource.RLIMIT_FSIZE, size)

    def read_mounts(self) -> bytes:
        return read_mounts(self.root)

    def start_clock(self) -> None:
        """Start the time limit and `wall_seconds`, if `hold_clock` kept them waiting."""
        if self._clock_runs or self.has_ended:
            return
        self._clock_runs, self._began = True, time.monotonic()
        if seconds := self.spec.limits.time:
            self._watches.callback(self._loop.call_later(seconds, self._on_time_up).cancel)

    def _on_time_up(self) -> None:
        self._limit = self._limit or "time"
        self.terminate()
        self._watches.callback(self._loop.call_later(self.spec.grace, self.kill).cancel)

    def _on_memory_alarm(self, alarm: int) -> None:
        os.eventfd_read(alarm)
        if self._groups.reached_memory_limit():
            self._limit = self._limit or "memory"
            self.kill()

    async def _sample(self, name: LimitName, seconds: float, measure: Callable[[int], int]) -> None:
        limit: int = getattr(self.enforcer.limits, name)
        try:
            while (peak := self._peaks.get(name, 0)) <= limit:
                await asyncio.sleep(seconds)
                self._peaks[name] = max(peak, await asyncio.to_thread(measure, limit))
            self._limit = self._limit or name
        finally:
            self.kill()  # also if sampling failed, for then nothing enforces the limit

    async def _sample_enclaves(self, allowed: Enclaves) -> None:
        """End a run with too many enclaves. A process shows long before SGX fills its enclave."""
        try:
            reached = None
            while not reached:
                await asyncio.sleep(SAMPLE_SECONDS)
                reached = await self._reached_by(allowed)
            if not self._limit:
                self._limit, self._by_enclaves = reached, True
        finally:
            self.kill()

    async def _reached_by(self, allowed: Enclaves) -> LimitName | None:
        threads = await asyncio.to_thread(live_processes, self.root)
        if allowed.threads and max(threads.values(), default=0) > allowed.threads:
            return "processes"
        if len(threads) <= allowed.most:
            return None
        # Gramine reports a child's end before its process has gone, and the next may have begun.
        await asyncio.sleep(allowed.ending_seconds)
        earlier = list(threads)[:-1]  # /proc lists them in the order of their ids
        remaining = await asyncio.to_thread(live_processes, self.root)
        return "memory" if len(remaining.keys() & earlier) >= allowed.most else None

    def _finish(self) -> None:
        if self.has_ended:
            return
        self.is_dying = True
        self._watches.close()
        wall = time.monotonic() - self._began
        status, usage = int(signal.SIGKILL), Usage(wall)  # if process 1 was killed, all were
        with contextlib.suppress(OSError):
            if report := self._lifeline.recv(init.REPORT.size):
                status, user, user_us, system, system_us, largest = init.REPORT.unpack(report)
                cpu = user + system + (user_us + system_us) / 1e6
                memory = max(largest * 1024, self._peaks.get("memory", 0))
                usage = Usage(wall, cpu, memory, self._peaks.get("processes"))
        code = os.waitstatus_to_exitcode(status)
        limit = self._limit or ("memory" if code and self._groups.killed_for_memory() else None)
        usage = self._groups.add_counters(usage)
        self._exit.set_result(
            Exit(128 - code if code < 0 else code, code < 0, limit, usage, self._by_enclaves)
        )
