"""The time of one call to the clean room, as a ratio to a child process with no isolation.

It is timed inside the agent, against a broker that audits to disk, and holds all of a call: the
quote, the broker's voucher, both encryptions and the snippet.
"""

import json
import os

from benchmarks.harness import Bench
from tests.agents import write_agent
from tests.deployment import Deployment, succeed

ROUNDS = 41
AGENT = """
import json, os, subprocess, sys, time, enclave_agent

def timed(work):
    began = time.perf_counter()
    assert work() == "42\\n"
    return 1000 * (time.perf_counter() - began)

def room():
    return enclave_agent.run_code("print(6 * 7)").stdout

def child():
    return subprocess.check_output([sys.executable, "-c", "print(6 * 7)"], text=True)

calls = range(int(sys.argv[1]))
timed(room)
back_to_back = [timed(room) for _ in calls]
pause = 3 * max(back_to_back) / 1000  # as while a model thinks: the next room is ready
paced = [time.sleep(pause) or (timed(child), timed(room)) for _ in calls]
print(json.dumps({
    "a child process, no isolation": [each[0] for each in paced],
    "a room, after a pause": [each[1] for each in paced],
    "a room, back to back": back_to_back,
}))
"""


async def run(bench: Bench, backend: str = "sim") -> None:
    """The agent takes the rounds itself, in one run."""
    site, folder, calls = Deployment(bench.folder), bench.folder, bench.rounds
    site.as_owner("broker", "secret", "set", "probe/key", stdin=os.urandom(24).hex())
    manifest = write_agent(folder / "agent", AGENT, exec={}, secrets=[{"name": "key", "env": "K"}])
    options = ["--broker", site.broker / "identity.json", "--backend", backend]
    site.as_owner("build", manifest, "-o", "bundle", *options)
    site.as_owner("broker", "allow", "bundle", "--waive", "host_args")
    with site.serving() as url:
        site.enrol(url)
        words = [site.ship("bundle"), "--broker", url, "--backend", backend, "--", calls]
        bench.report("one call, ms", json.loads(succeed(site.as_host("run", *words))))
