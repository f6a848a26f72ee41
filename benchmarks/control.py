"""How fast a kill is, what limits and the monitor cost, and how far a disk filler gets.

PARTS are any of kill, start, monitor and disk. It signals only the runs that it starts.
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from attest.errors import BadInput
from benchmarks.harness import Bench, Figures
from enclave.config import Limits
from enclave.control import client, registry
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from tests.enclave.jail.harness import shell
from tests.enclave.services.limits.runs import MIB, Runs, runs_on
from tests.support import ENCLAVE

ROUNDS = 7
IDLE = "import time; print('up', flush=True); time.sleep(120)"
SPINNERS = """
    import os, time
    gate, opener = os.pipe()
    for _ in range({count}):
        if os.fork() == 0:
            os.close(opener), os.setsid(), os.read(gate, 1)
            break
    else:
        print('up', flush=True), os.close(opener)
    end = time.time() + 10
    while time.time() < end:
        pass
"""
TREES = {
    "sim": {
        "one idle process": (IDLE, {}),
        "holding 1 GiB": (f"held = b'x' * 2**30; {IDLE}", {}),
        "100 busy processes": (SPINNERS.format(count=100), {}),
        "10 busy, cpus = 0.2": (SPINNERS.format(count=10), {"cpus": 0.2}),
    },
    "gramine-direct": {"one idle process": (IDLE, {}), "4 busy": (SPINNERS.format(count=4), {})},
}
FILLER = """
    block = bytes(2**20)
    for n in range(1500):
        open(f'/out/{n}', 'wb').write(block)
"""


def _runs(bench: Bench, backend: str = "sim") -> AbstractAsyncContextManager[Runs]:
    folders = SimpleNamespace(mktemp=lambda name: Path(tempfile.mkdtemp(name, dir=bench.folder)))
    return runs_on(backend, folders)


def _command(*words: str) -> Figures:
    began = time.monotonic()
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return {"a command, ms": 1000 * (time.monotonic() - began)}


async def _kill(bench: Bench) -> None:
    """From the call, or from starting the command, until the last process has been reaped."""

    async def timed(runs: Runs, tree: str, kill: Callable[[str], object]) -> Figures:
        run = await runs.start(*TREES[runs.backend][tree])
        await asyncio.sleep(0.1)
        began = time.monotonic()
        killing = asyncio.create_task(asyncio.to_thread(kill, run.live.id))
        await run.live.jail.wait()
        seconds = time.monotonic() - began
        await killing
        assert (await run).report.outcome == "killed"
        return {f"kill on {runs.backend}, {tree}, ms": 1000 * seconds}

    ways = {"client.kill": client.kill, "enclave kill": partial(_command, *ENCLAVE, "kill")}
    await bench.compare({"python -c pass": partial(_command, sys.executable, "-c", "pass")})
    for backend in TREES if shutil.which("gramine-direct") and not bench.quick else ["sim"]:
        async with _runs(bench, backend) as runs:
            for tree in list(TREES[backend])[: 1 if bench.quick else None]:
                trials = {way: partial(timed, runs, tree, kill) for way, kill in ways.items()}
                await bench.compare(trials, warm_up=False)


async def _start(bench: Bench) -> None:
    async def timed(defaults: Limits) -> Figures:
        times = []
        for _ in range(6):
            began = time.monotonic()
            async with start_jail(shell("true", defaults=defaults)) as jail:
                await jail.wait()
            times.append(1000 * (time.monotonic() - began))
        return {"a jail, ms": median(times)}

    limits = {"no limits": Limits(), "the defaults": jail_defaults()}
    await bench.compare({name: partial(timed, each) for name, each in limits.items()})


async def _monitor(bench: Bench) -> None:
    """The runner's CPU while a hundred agents sleep, with a bundle of 10,000 more files."""
    agents, files, seconds = (2, 10, 0.3) if bench.quick else (100, 10_000, 12)
    for period in (3600, registry.MONITOR_SECONDS):
        registry.MONITOR_SECONDS, on = period, f"monitor every {period:g} s"
        async with _runs(bench) as runs:
            runs.extra_files = {f"data/{n // 100}/{n}": "" for n in range(files)}
            started = [await runs.start(IDLE) for _ in range(agents)]
            await asyncio.sleep(seconds / 3)
            began, cpu = time.monotonic(), time.process_time()
            await asyncio.sleep(seconds)
            share = (time.process_time() - cpu) / (time.monotonic() - began)
            bench.note("the runner, % of a CPU", on, 100 * share)
            began = time.monotonic()
            assert len((await asyncio.to_thread(client.kill_all)).runs) == agents
            bench.note("kill_all, ms", on, 1000 * (time.monotonic() - began))
            await asyncio.gather(*started)


async def _disk(bench: Bench) -> None:
    async def fill() -> Figures:
        out = runs.folder()
        assert (await runs.run(FILLER, {"disk": "64MiB"}, out)).report.limit == "disk"
        written = sum(file.stat().st_size for file in out.iterdir())
        shutil.rmtree(out)
        return {"written past the limit, MiB": written // MIB - 64}

    async with _runs(bench) as runs:
        await bench.compare({"disk = 64MiB": fill}, warm_up=False)


async def run(bench: Bench, *parts: str) -> None:
    """Measure the named parts, or else all."""
    known = {"kill": _kill, "start": _start, "monitor": _monitor, "disk": _disk}
    if unknown := set(parts) - known.keys():
        raise BadInput(f"There is no part {min(unknown)!r}.", f"Choose from: {', '.join(known)}.")
    for name in parts or known:
        await known[name](bench)
