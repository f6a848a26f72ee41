"""The time of one call to the clean room: `python -m benchmarks.rooms [BACKEND] [CALLS]`.

It is timed inside the agent, against a broker that audits to disk, and holds all of a call: the
quote, the broker's voucher, both encryptions and the snippet. Exits 1 if sim misses its target.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from tests.agents import write_agent
from tests.deployment import Deployment, succeed

TARGET_MS = 150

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
hurried = [timed(room) for _ in calls]
pause = 3 * max(hurried) / 1000  # as while a model thinks: the next room is ready
paced = [time.sleep(pause) or (timed(child), timed(room)) for _ in calls]
print(json.dumps({
    "a child process, no isolation": [each[0] for each in paced],
    "a room, after a pause": [each[1] for each in paced],
    "a room, back to back": hurried,
}))
"""


def measure(folder, backend, calls):
    site = Deployment(folder)
    site.as_owner("broker", "secret", "set", "probe/key", stdin=os.urandom(24).hex())
    manifest = write_agent(folder / "agent", AGENT, exec={}, secrets=[{"name": "key", "env": "K"}])
    options = ["--broker", site.broker / "identity.json", *["--gramine"] * (backend != "sim")]
    site.as_owner("build", manifest, "-o", "bundle", *options)
    site.as_owner("broker", "allow", "bundle", "--waive", "host_args")
    with site.serving() as url:
        site.enrol(url)
        words = [site.ship("bundle"), "--broker", url, "--backend", backend, "--", calls]
        return json.loads(succeed(site.as_host("run", *words)))


def main(backend="sim", calls="41"):
    print(f"{backend}, {calls} calls each, {os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        times = measure(Path(folder), backend, calls)
    baseline = statistics.median(next(iter(times.values())))
    for name, values in times.items():
        low, median, high = statistics.quantiles(values)
        print(
            f"{name}: {median:.0f} ms (quartiles {low:.0f} to {high:.0f}), {median / baseline:.1f}x"
        )
    slowest = max(map(statistics.median, times.values()))
    if backend == "sim":
        print(f"Under {TARGET_MS} ms a call: {'yes' if slowest < TARGET_MS else 'NO'}")
    return int(backend == "sim" and slowest >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
