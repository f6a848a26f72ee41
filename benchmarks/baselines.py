"""What lies behind the steady state's overhead: `python -m benchmarks.baselines`.

`hop` is the agent loop with no jail, through socat and directly: the price of any relay.
`hook` is the files workload on `sim`, with the audit hook and without it.
"""

import asyncio
import inspect
import os
import random
import socket
import tempfile
import time
from pathlib import Path

import enclave
from enclave.bench import workloads
from enclave.bench.processes import Command, find, server, worker
from enclave.bench.stats import paired_ratio
from tests.agents import write_agent

ROUNDS = 80
SCALE = 10
FILES = f"""
import tempfile, time, zlib
from pathlib import Path
{inspect.getsource(workloads.files)}
began = time.perf_counter()
files({SCALE})
print(time.perf_counter() - began)
"""


async def compare(name, seconds, ours, baseline):
    times = {ours: [], baseline: []}
    for _ in range(1 + ROUNDS):
        for each in random.sample([ours, baseline], 2):
            times[each].append(await seconds(each))
    ratio = paired_ratio(times[ours][1:], times[baseline][1:])
    print(f"{name}: {ratio.median:.2f}x, {ratio.low:.2f} to {ratio.high:.2f}")


async def hop():
    async def seconds(port):
        os.environ["MODEL_PORT"], began = str(port), time.perf_counter()
        workloads.agent_loop(SCALE)
        return time.perf_counter() - began

    os.environ["MODEL_KEY"] = os.urandom(16).hex()
    with worker("enclave.bench.servers") as ask:
        servers = ask(key=os.environ["MODEL_KEY"])
        workloads._CONTEXT.load_verify_locations(cadata=servers["roots"])
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ends = [
            f"TCP4-LISTEN:{port},bind=127.0.0.1,fork,nodelay",
            f"TCP4:127.0.0.1:{servers['model']},nodelay",
        ]
        with server(Command([find("socat", "socat"), *ends], {})):
            await asyncio.sleep(1)
            await compare("hop", seconds, port, servers["model"])


async def hook(folder):
    async def seconds(bundle):
        return float((await runner.run(bundle)).stdout)

    bundles = {is_on: folder / f"{is_on}.bundle" for is_on in (True, False)}
    for is_on, bundle in bundles.items():
        manifest = write_agent(folder / "agent", FILES, agent={"audit_hook": is_on})
        await enclave.build(manifest, bundle, dev=True)
    async with enclave.Runner(dev=True) as runner:
        await compare("hook", seconds, bundles[True], bundles[False])


if __name__ == "__main__":
    asyncio.run(hop())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ENCLAVE_HOME"] = f"{scratch}/home"
        asyncio.run(hook(Path(scratch)))
