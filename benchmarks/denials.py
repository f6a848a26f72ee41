"""What the guest's audit hook costs: python -m benchmarks.denials [BACKEND] [ROUNDS]

One agent is built with the hook and without, and the two are run in turn. Each times its own
work in CPU seconds. A round's figure is its fastest repeat; the ratio is the median over rounds.
"""

import asyncio
import json
import statistics
import sys
import tempfile
from pathlib import Path

import enclave
from sim.model_api import ModelApi
from tests.agents import write_agent

AGENT = """
    import copy, json, os, pathlib, time

    def timed(work, repeats):
        times = []
        for _ in range(repeats):
            began = clock()
            work()
            times.append(clock() - began)
        return min(times)

    clock = time.perf_counter if os.path.exists("/gramine") else time.process_time
    figures = {"import openai": timed(lambda: __import__("openai"), 1)}
    client = __import__("openai").OpenAI(api_key="sk-test")
    history = [{"role": "user", "content": "Is this claim covered? " * 20} for _ in range(10)]
    records = json.dumps([{"id": n, "text": "a claim " * 8} for n in range(100)])

    def agent_loop():
        for _ in range(5):
            client.chat.completions.create(model="small", messages=history)

    def documents():
        for n in range(20):
            path = pathlib.Path(f"/out/{n}.json")
            path.write_text(json.dumps(json.loads(records)))
            json.loads(path.read_text())
            path.unlink()

    def bare_opens():
        for _ in range(500):
            open("/app/agent.py", "rb").close()

    figures["agent loop: the openai SDK over TLS"] = timed(agent_loop, 20)
    figures["write, read, parse and delete 8 KiB files"] = timed(documents, 20)
    figures["open and close, nothing else"] = timed(bare_opens, 20)
    figures["copy.deepcopy, nothing else"] = timed(lambda: copy.deepcopy(history), 200)
    print(json.dumps(figures))
"""


async def measure(folder: Path, backend: str, rounds: int) -> None:
    async with ModelApi("sk-test") as api:
        bundles = {}
        for on in (True, False):
            manifest = write_agent(
                folder / str(on),
                AGENT,
                agent={"audit_hook": on},
                files_in_folder={"requirements.txt": "openai", "ca.pem": api.ca_pem},
                files=[{"path": "/out", "mode": "write"}],
                network=[{"host": "api.openai.com", "ca": "ca.pem"}],
            )
            bundles[on] = folder / f"{on}.bundle"
            await enclave.build(manifest, bundles[on], dev=True, gramine=backend != "sim")
        reroute = [f"api.openai.com:443:127.0.0.1:{api.port}"]
        figures = {True: [], False: []}
        async with enclave.Runner(dev=True, backend=backend, connect_to=reroute) as runner:
            for turn in range(rounds):
                for on in (True, False) if turn % 2 else (False, True):
                    result = await runner.run(bundles[on], mounts={"/out": folder / "out"})
                    assert (result.exit_code, result.report.denials) == (0, ()), result
                    figures[on].append(json.loads(result.stdout))
    for name in figures[True][0]:
        ratios = [on[name] / off[name] for on, off in zip(*figures.values(), strict=True)]
        low, median, high = statistics.quantiles(ratios)
        print(f"{name:<45}{median:6.3f}  (quartiles {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    backend, rounds = [*sys.argv[1:], *["sim", "15"][len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(Path(scratch), backend, int(rounds)))
