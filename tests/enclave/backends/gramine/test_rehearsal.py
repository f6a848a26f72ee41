"""gramine-direct fails where SGX would: on an enclave's size, their number, and their slots."""

import json

import pytest

from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.support import enclave

pytestmark = [needs_gramine, pytest.mark.slow]


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    """Room for the guest's two enclaves of 256 MiB and one child, each with 20 slots."""
    folder = tmp_path_factory.mktemp("rehearsal")
    manifest = write_agent(folder / "agent", limits={"memory": "768M", "enclave_threads": 20})
    built = enclave("build", manifest, "-o", folder / "bundle", "--dev", "--gramine")
    assert built.returncode == 0, built.stderr

    def run(code):
        words = ["--dev", "--backend", "gramine-direct", "--report", folder / "report"]
        done = enclave("run", folder / "bundle", *words, "--", code)
        return done, json.loads((folder / "report").read_text())

    return run


def test_an_agent_that_keeps_within_its_enclaves_runs(rehearse):
    done, report = rehearse(
        "import os, threading, time\n"
        "print([os.system(':') for _ in range(3)], os.environ['OMP_NUM_THREADS'])\n"
        "[threading.Thread(target=time.sleep, args=[0.3]).start() for _ in range(10)]\n"
        "print(len(bytearray(100 << 20)) >> 20)"
    )
    assert (done.returncode, done.stdout) == (0, "[0, 0, 0] 1\n100\n"), done.stderr
    assert report["enforcement"]["memory"].endswith("at most 3 enclaves of 256 MiB")


def test_more_than_one_enclave_holds_is_a_memory_error(rehearse):
    done, _ = rehearse("bytearray(256 << 20)")
    assert (done.returncode, done.stderr.split()[-1]) == (1, "MemoryError")


def test_one_child_too_many_ends_the_run_and_says_why(rehearse):
    done, report = rehearse("import os, time; os.fork(); os.fork(); time.sleep(60)")
    assert (done.returncode, report["outcome"]) == (137, "memory-limit")
    assert "an enclave of 256 MiB, and the limit has room for 3" in done.stderr


def test_more_threads_than_slots_end_the_run_and_say_why(rehearse):
    done, report = rehearse(
        "import threading, time\n"
        "[threading.Thread(target=time.sleep, args=[60]).start() for _ in range(20)]"
    )
    assert (done.returncode, report["outcome"]) == (137, "processes-limit")
    assert "Raise `enclave_threads`" in done.stderr
