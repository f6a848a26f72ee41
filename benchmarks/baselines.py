"""Three causes of the overhead in a steady state.

`hop` is the agent loop with no jail, directly and through socat: the price of any proxy.
`hook` is the files workload on `sim`, without the audit hook and with it.
`copy` prints blocks to a raw console, directly and through a process that only reads and writes
them: the price of any masking.
"""

import asyncio
import inspect
import os
import socket
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import enclave
from benchmarks.harness import Bench, Figures
from enclave.bench import workloads
from enclave.bench.printing import Printer
from enclave.bench.processes import Command, find, server, worker
from tests.agents import write_agent

ROUNDS = 80
FILES = f"""
import sys, tempfile, time, zlib
from pathlib import Path
{inspect.getsource(workloads._files)}
began = time.perf_counter()
_files(int(sys.argv[1]))
print(1000 * (time.perf_counter() - began))
"""
COPIER = """
import atexit, fcntl, os, sys
source, sink = os.pipe()
fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 256 * 1024)  # as the supervisor does for a flood
if not os.fork():
    os.close(sink)
    while data := os.read(source, 64 * 1024):
        os.write(1, data)
    os._exit(0)
os.dup2(sink, 1)
os.close(sink)
atexit.register(lambda: (sys.stdout.flush(), os.dup2(source, 1), os.wait()))
"""


async def _hop(bench: Bench, scale: int) -> None:
    def through(port: int) -> Figures:
        os.environ["MODEL_PORT"], began = str(port), time.perf_counter()
        workloads._agent_loop(scale)
        return {"hop, ms": 1000 * (time.perf_counter() - began)}

    os.environ["MODEL_KEY"] = os.urandom(16).hex()
    with worker("enclave.bench.servers") as ask:
        servers = ask(key=os.environ["MODEL_KEY"])
        workloads._CONTEXT.load_verify_locations(cadata=servers["roots"])
        with socket.create_server(("127.0.0.1", 0)) as probe:
            ports = {"direct": servers["model"], "socat": probe.getsockname()[1]}
        listen = f"TCP4-LISTEN:{ports['socat']},bind=127.0.0.1,fork,nodelay"
        connect = f"TCP4:127.0.0.1:{ports['direct']},nodelay"
        with server(Command([find("socat", "socat"), listen, connect], {})):
            await asyncio.sleep(1)
            await bench.compare({name: partial(through, port) for name, port in ports.items()})


async def _hook(bench: Bench, scale: int) -> None:
    async def timed(bundle: Path) -> Figures:
        return {"hook, ms": float((await runner.run(bundle, args=[str(scale)])).stdout)}

    trials = {}
    for name, is_on in {"without": False, "with": True}.items():
        manifest = write_agent(bench.folder / "agent", FILES, agent={"audit_hook": is_on})
        built = await enclave.build(manifest, bench.folder / f"{name}.bundle", dev=True)
        trials[name] = partial(timed, built.path)
    async with enclave.Runner(dev=True) as runner:
        await bench.compare(trials)


async def _copy(bench: Bench) -> None:
    def cost(printer: Printer) -> Figures:
        return {"copy, µs a block": printer.block_microseconds()}

    with ExitStack() as held:
        trials = {
            name: partial(cost, Printer(bench.folder / name, "raw", held, bench.quick, preface))
            for name, preface in {"raw": "", "copied": COPIER}.items()
        }
        await bench.compare(trials)


async def run(bench: Bench) -> None:
    """Measure all three."""
    for part in (_hop, _hook):
        await part(bench, 1 if bench.quick else 10)
    await _copy(bench)
