"""How fast a kill is, what limits and the monitor cost, and how far a disk filler gets.

    python -m benchmarks.control [kill] [start] [monitor] [disk]

It keeps its own ENCLAVE_HOME, and signals only the runs that it starts.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from enclave.config import Limits
from enclave.control import client, registry
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from tests.enclave.jail.harness import shell
from tests.enclave.services.limits.runs import MIB, runs_on
from tests.support import ENCLAVE, REPOSITORY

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


class Folders:
    def __init__(self, top):
        self._top = top

    def mktemp(self, name):
        return Path(tempfile.mkdtemp(prefix=name, dir=self._top))


def spread(seconds):
    return f"{median(seconds) * 1000:6.1f} ms (worst {max(seconds) * 1000:.0f})"


def command(*words):
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


async def kill(folders):
    """From the call, or from starting the command, until the last process has been reaped."""
    ways = {"client.kill": client.kill, "enclave kill": lambda run: command(*ENCLAVE, "kill", run)}
    bare = []
    for _ in range(ROUNDS):
        began = time.monotonic()
        command(sys.executable, "-c", "pass")
        bare.append(time.monotonic() - began)
    print(f"python -c pass: {spread(bare)}")
    for backend in TREES if shutil.which("gramine-direct") else ["sim"]:
        async with runs_on(backend, folders) as runs:
            for tree, (code, limits) in TREES[backend].items():
                for way, call in ways.items():
                    times = []
                    for _ in range(ROUNDS):
                        run = await runs.start(code, limits)
                        await asyncio.sleep(0.1)
                        began = time.monotonic()
                        killing = asyncio.create_task(asyncio.to_thread(call, run.live.id))
                        await run.live.jail.wait()
                        times.append(time.monotonic() - began)
                        await killing
                        assert (await run).report.outcome == "killed"
                    print(f"{backend:15}{tree:22}{way:14}{spread(times)}")


async def start(_):
    times = {"no limits": [], "the defaults": []}
    for _ in range(41):
        for each, defaults in zip(times.values(), (Limits(), jail_defaults()), strict=True):
            began = time.monotonic()
            async with start_jail(shell("true", defaults=defaults)) as jail:
                await jail.wait()
            each.append(time.monotonic() - began)
    for name, each in times.items():
        print(f"a jail with {name}: {spread(each)}")


async def monitor(folders):
    """The runner's CPU while a hundred agents sleep, with a bundle of 10,000 more files."""
    for period in (3600, registry.MONITOR_SECONDS):
        registry.MONITOR_SECONDS = period
        async with runs_on("sim", folders) as runs:
            runs.extra_files = {f"data/{n // 100}/{n}": "" for n in range(10_000)}
            started = [await runs.start(IDLE) for _ in range(100)]
            await asyncio.sleep(4)
            began, cpu = time.monotonic(), time.process_time()
            await asyncio.sleep(12)
            share = (time.process_time() - cpu) / (time.monotonic() - began)
            began = time.monotonic()
            assert len((await asyncio.to_thread(client.kill_all)).runs) == 100
            took = time.monotonic() - began
            await asyncio.gather(*started)
            print(
                f"monitor every {period:g} s: {share:.1%} of a CPU; kill_all {took * 1000:.0f} ms"
            )


async def disk(folders):
    async with runs_on("sim", folders) as runs:
        over = []
        for _ in range(ROUNDS):
            out = runs.folder()
            assert (await runs.run(FILLER, {"disk": "64MiB"}, out)).report.limit == "disk"
            over.append(sum(file.stat().st_size for file in out.iterdir()) // MIB - 64)
            shutil.rmtree(out)
        print(f"a filler passes disk = 64MiB by {median(over)} MiB (worst {max(over)})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kill, start, monitor, disk)}
    with tempfile.TemporaryDirectory() as top:
        os.environ["ENCLAVE_HOME"] = f"{top}/home"
        os.environ.setdefault("ENCLAVE_CACHE", str(REPOSITORY / ".cache" / "builds"))
        for name in sys.argv[1:] or parts:
            asyncio.run(parts[name](Folders(top)))
