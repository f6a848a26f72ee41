"""What the guest's audit hook costs.

One agent is built without the hook and with it. Each run times its own work, in CPU time or, under
Gramine, on the clock. A round's figure is its fastest repeat.
"""

import json
from functools import partial
from pathlib import Path

import enclave
from benchmarks.harness import Bench, Figures
from sim.model_api import ModelApi
from tests.agents import write_agent

ROUNDS = 15
AGENT = """
    import copy, json, os, pathlib, sys, time

    def timed(work, repeats):
        times = []
        for _ in range(min(repeats, int(sys.argv[1]))):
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


async def run(bench: Bench, backend: str = "sim") -> None:
    """Run both builds in turn, against a stand-in for the model."""

    async def timed(bundle: Path) -> Figures:
        repeats, mounts = "1" if bench.quick else "200", {"/out": bench.folder / "out"}
        result = await runner.run(bundle, args=[repeats], mounts=mounts)
        assert (result.exit_code, result.report.denials) == (0, ()), result
        return {f"{name}, ms": 1000 * each for name, each in json.loads(result.stdout).items()}

    async with ModelApi("sk-test") as api:
        trials = {}
        for name, is_on in {"without": False, "with": True}.items():
            manifest = write_agent(
                bench.folder / name,
                AGENT,
                agent={"audit_hook": is_on},
                files_in_folder={"requirements.txt": "openai", "ca.pem": api.ca_pem},
                files=[{"path": "/out", "mode": "write"}],
                network=[{"host": "api.openai.com", "ca": "ca.pem"}],
            )
            bundle = bench.folder / f"{name}.bundle"
            await enclave.build(manifest, bundle, dev=True, backend=backend)
            trials[name] = partial(timed, bundle)
        reroute = [f"api.openai.com:443:127.0.0.1:{api.port}"]
        async with enclave.Runner(dev=True, backend=backend, connect_to=reroute) as runner:
            await bench.compare(trials)
