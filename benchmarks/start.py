"""Cold starts against podman, and the floor of each.

A trivial agent is timed to its exit, with and without --dev. With --sdk, one on the `openai` SDK is
timed to its first line. --gramine does that under `gramine-direct`, against runc.

A floor is the run as if our own modules took no time to import. A fresh Python imports the
standard and third-party modules that the real command was seen to import, in the same order. With
--dev it forks where the command does, and the fork imports the broker's. Where the command
launches its jail, it waits for a warm runner to do so, and then imports the rest while the guest
and swtpm start. Last, that runner attests, runs the agent, and stops the jail and swtpm.

A floor errs low. It leaves out parsing the command, loading the TPM's binding, writing the report,
opening and ending the development broker, and whatever is slower the first time in a process. Nor
does its runner share a thread with the imports.
"""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any

from msgspec.structs import replace

from benchmarks.floors import imports
from benchmarks.harness import Bench, Figures
from enclave.bench.lab import DEV, Lab, enclave_command
from enclave.bench.processes import Timed, time_command
from enclave.bench.program import Job
from enclave.bench.resident import StampedOutput
from enclave.bench.rounds import Failed, Pace
from enclave.bench.targets.goals import require
from enclave.bench.targets.sdk import sdk_lab
from enclave.run.runner import Runner

ROUNDS = 31

_SCRIPT = [sys.executable, "-P", imports.__file__]


class _PacedRunner(Runner):
    """Stops where the command imports: it says when it has launched, and waits to attest."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def _begin(self, *arguments: Any) -> Any:
        begun = await super()._begin(*arguments)
        self.writer.write(b"!")
        return begun

    async def _serve(self, *arguments: Any) -> Any:
        await self.reader.readexactly(1)
        return await super()._serve(*arguments)

    async def stop_sources(self) -> None:
        while self._sources:
            await self._sources.popitem()[1].close()


def _to_exit(timed: Timed) -> Figures:
    return {"start, ms": timed.seconds * 1000}


def _to_first_line(timed: Timed) -> Figures:
    return {"openai agent's first line, ms": timed.stamps[0] * 1000}


@asynccontextmanager
async def _floor(lab: Lab, on: str) -> AsyncIterator[Callable[[], Awaitable[Timed]]]:
    if on == DEV:
        bundle, secrets = lab.folder / "dev.bundle", lab.subject.secrets
        runner = _PacedRunner(dev=True, home=lab.folder / "dev")
    else:
        bundle, secrets = (deployment := lab.deployment(on)).bundle(on), {}
        runner = _PacedRunner(brokers=[deployment.url], home=deployment.host, backend=on)
    folder = lab.private_dir(f"floor{on}")
    noted, address = folder / "imports", folder / "socket"
    lab.run(on, Job())  # a first run imports more than later ones
    lab.run(on, Job(), under=[*_SCRIPT, "record", noted])
    replay = replace(enclave_command(runner.home), argv=[*_SCRIPT, "replay", noted, address])
    callers: asyncio.Queue[Any] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    async def answer() -> None:
        runner.reader, runner.writer = await callers.get()
        with closing(runner.writer):
            output = StampedOutput(partial(loop.call_soon_threadsafe, runner.writer.write, b"\n"))
            report = (await runner.run(bundle, secrets=secrets, stdout=output)).report
            await runner.stop_sources()
            runner.writer.write(b"!")
        if report.exit_code:
            raise Failed(f"its run ended as {report.outcome}: {report.reason}")
        lab.subject.check((), output.getvalue(), {})

    async def trial() -> Timed:
        _, timed = await asyncio.gather(answer(), asyncio.to_thread(time_command, replay))
        return timed

    server = await asyncio.start_unix_server(lambda *ends: callers.put_nowait(ends), address)
    async with server, runner:
        await trial()  # which warms the runner, even in a quick run
        yield trial


async def _compare(
    bench: Bench, lab: Lab, figures: Callable[[Timed], Figures], peer: str, *ours: str
) -> None:
    """Time the peer, each of our commands and its floor in the same rounds."""
    for name in (peer, *ours):
        require(lab, name)

    def whole(on: str) -> Figures:
        return figures(lab.run(on, Job()))

    async def least(floor: Callable[[], Awaitable[Timed]]) -> Figures:
        return figures(await floor())

    trials = {peer: partial(whole, peer)}
    async with AsyncExitStack() as held:
        for on in ours:
            command = f"enclave run {DEV}" if on == DEV else "enclave run"
            floor = await held.enter_async_context(_floor(lab, on))
            trials |= {f"floor of {command}": partial(least, floor), command: partial(whole, on)}
        gc.freeze()  # or the floors would pay for this process's size
        await bench.compare(trials)


async def run(bench: Bench, *, sdk: bool = False, gramine: bool = False) -> None:
    """With either, time the agent on the `openai` SDK in place of the trivial one."""
    with ExitStack() as held:
        lab = Lab(None, None, held)
        if sdk or gramine:
            lab = held.enter_context(sdk_lab(lab, "sdk", Pace(bench.rounds, quick=bench.quick)))
            compared = ("runc", "gramine-direct") if gramine else ("podman", "sim")
            await _compare(bench, lab, _to_first_line, *compared)
        else:
            await _compare(bench, lab, _to_exit, "podman", "sim", DEV)
