"""Every benchmark still runs. These check what it prints, never how fast anything is."""

import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.harness import NAMES, Bench
from enclave.bench.rounds import Failed
from tests.support import REPOSITORY

# The program that each needs beyond the usual ones, and a row that it prints near its end.
EXPECTED = {
    "agent": (None, "whole run +sim"),
    "baselines": ("socat", "copy, µs a block +copied"),
    "broker": (None, "peak memory, MB +after the flood"),
    "checkpoints": (None, "launch to a restored agent, ms +sim, 1 MB, files"),
    "control": (None, "written past the limit, MiB +disk = 64MiB"),
    "denials": (None, "copy.deepcopy, nothing else, ms +with"),
    "gramine": ("gramine-direct", "pass, CPU s +recipe"),
    "prune": ("pg_lsclusters", "postgres, bytes a run +in the archive"),
    "rebuild": (None, "CPU, s +flit_core"),
    "relay": (None, "completions, ms +aws-sigv4"),
    "replicas": ("pg_lsclusters", "postgres, revocation, ms +3 streams"),
    "rooms": (None, "one call, ms +a room, back to back"),
    "sealed": ("age", "peak memory, MB +enclave unseal"),
    "sgx": (None, "simulated, us +dcap-qvl"),
    "snp": (None, "simulated azure-snp, us +known chip"),
    "soak": (None, "descriptors, at the end +broker"),
    "start": ("podman", "start, ms +enclave run --dev"),
}


def benchmark(*words):
    command = [sys.executable, "-m", "benchmarks", *words]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_runs_at_its_smallest_size(name):
    program, row = EXPECTED[name]
    if program and not shutil.which(program):
        pytest.skip(f"needs {program}")
    done = benchmark(name, "--quick")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"^  {row} +\d", done.stdout, re.MULTILINE), done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("age"), reason="needs age")
def test_a_missed_target_fails():
    """Python alone takes far longer to start than `age` does to seal one small file."""
    done = benchmark("sealed", "--mebibytes=1", "--files=1", "--rounds=1")
    assert (done.returncode, "at least 0.5: MISSED" in done.stdout) == (1, True)


async def test_each_measure_is_a_ratio_to_the_first_trial(tmp_path):
    async def slow():
        return {"time": 6, "extra": 1}

    bench = Bench(tmp_path, rounds=3, quick=False)
    await bench.compare({"fast": lambda: {"time": 2}, "slow": slow})
    assert [(r.measure, r.on, r.samples, r.ratio and r.ratio.median) for r in bench.rows] == [
        ("time", "fast", (2, 2, 2), None),
        ("time", "slow", (6, 6, 6), 3),
        ("extra", "slow", (1, 1, 1), None),
    ]


async def test_a_failed_trial_fails_the_benchmark(tmp_path):
    def wrong():
        raise Failed("wrong answer")

    with pytest.raises(Failed, match="bad: wrong answer"):
        await Bench(tmp_path, rounds=3, quick=False).compare({"bad": wrong})
