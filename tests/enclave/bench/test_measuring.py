"""Real runs. They check what is measured and what is left behind, never how fast anything is."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from enclave.bench.lab import Deployment, enclave_command
from enclave.bench.processes import Command, time_command
from enclave.bench.rounds import Failed
from enclave.bench.subject import Subject
from enclave.bench.suite import MEASURES
from enclave.bench.targets import TARGETS
from enclave.manifest import load_manifest
from sim.model_api import ModelApi
from tests import deployment
from tests.agents import write_agent
from tests.enclave.bench.support import rows_of, traces
from tests.support import ENCLAVE, enclave

SECRET = "sk-bench-0123456789"


def python(code):
    return Command([sys.executable, "-S", "-c", code], {})


def test_the_stopwatch_counts_the_work_of_orphans_and_not_our_memory():
    ballast = b"x" * (200 << 20)
    orphan = """
import os, time
print("one\\ntwo", flush=True)
if not os.fork():
    held = b"x" * (60 << 20)
    while time.process_time() < 0.1: pass
"""
    timed = time_command(python(orphan))
    assert (timed.stdout, len(timed.stamps)) == (b"one\ntwo\n", 2)
    assert timed.cpu_seconds >= 0.1
    assert 60 << 20 < timed.peak_memory < len(ballast)


def test_a_timed_command_is_lent_no_file_of_the_hosts():
    """gVisor, run by root, makes `nobody` the owner of its three streams."""
    look = "import os; print(os.read(0, 1), *(oct(os.fstat(n).st_mode >> 12) for n in range(3)))"
    assert time_command(python(look)).stdout == b"b'' 0o1 0o1 0o1\n"  # empty, and all pipes


def test_a_command_that_fails_or_hangs_gives_no_time():
    with pytest.raises(Failed, match=r"exit code 1: bad key \[secret\]$"):
        time_command(python(f"raise SystemExit('bad key {SECRET}')"), secrets=[SECRET.encode()])
    with pytest.raises(Failed, match=r"still running after 0\.1 s"):
        time_command(python("import os, signal; os.fork(); signal.pause()"), timeout=0.1)


def test_a_run_must_match_the_first_or_print_what_is_expected():
    same = Subject(manifest=None, secrets={})
    same.check([], b"42", {"/out/a": "1"})
    with pytest.raises(Failed, match="output differs"):
        same.check([], b"", {"/out/a": "1"})
    with pytest.raises(Failed, match="files that it wrote differ"):
        same.check([], b"42", {})
    varying = Subject(manifest=None, secrets={}, expect=b"done", varies=True)
    varying.check([], b"done in 1 s", {})
    varying.check([], b"done in 2 s", {})
    with pytest.raises(Failed, match="lacks 'done': sorry"):
        varying.check([], b"sorry", {})


@pytest.mark.slow
def test_the_built_in_suite_gives_one_answer_natively_and_in_the_jail():
    done = enclave("bench", "--quick", "--rounds=3", "--on=native,sim,gramine-sgx", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_of(done)
    for measure in MEASURES:
        assert len(rows[measure, "sim"]["samples"]) == 3
        assert rows[measure, "sim"]["baseline"] == "native"
        assert rows[measure, "gramine-sgx"]["status"] == "not measured"
    phases = rows["start-up", "sim"]["phases"]
    steps = ("launch", "TPM quote", "SGX quote", "verification", "release", "agent start")
    assert all(phases[step] > 0 for step in steps)
    report = json.loads(done.stdout)
    if "strace is not installed" not in report["model_note"]:
        modelled = {each["measure"]: each for each in report["modelled"]}
        assert 20_000 <= modelled["syscalls"]["system_calls"] < 20_100
        assert (modelled["cpu"]["enclaves"], modelled["subprocess"]["enclaves"]) == (0, 1)


OWN_AGENT = """
import json, os, urllib.request
assert os.listdir("/out") == ["kept"]
body = {"model": "m", "messages": [{"role": "user", "content": open("/in/question").read()}]}
key = {"Authorization": "Bearer " + os.environ["KEY"]}
assert open("/run/secrets/again").read() == os.environ["KEY"]
url = "https://api.example.test/v1/chat/completions"
request = urllib.request.Request(url, json.dumps(body).encode(), key)
reply = json.load(urllib.request.urlopen(request))
open("/out/answer", "w").write(reply["choices"][0]["message"]["content"])
"""


@pytest.mark.slow
async def test_a_users_agent_gets_its_secrets_folders_and_hosts_everywhere(tmp_path):
    (tmp_path / "key").write_text(SECRET)
    before = traces()
    async with ModelApi(SECRET, "api.example.test") as model:
        manifest = write_agent(
            tmp_path / "agent",
            OWN_AGENT,
            files_in_folder={"ca.pem": model.ca_pem, "in/question": "Why?", "out/kept": ""},
            files=[
                {"path": "/in", "from": "in", "mode": "read"},
                {"path": "/out", "from": "out", "mode": "write"},
            ],
            network=[{"host": "api.example.test", "ca": "ca.pem"}],
            secrets=[
                {"name": "key", "env": "KEY"},
                {"name": "again", "file": "/run/secrets/again"},
            ],
            limits={"memory": "512MiB", "processes": 64},
        )
        words = ["--secret", f"again={tmp_path / 'key'}", "--rounds=3", "--json"]
        words += ["--connect-to", f"api.example.test:443:127.0.0.1:{model.port}"]
        done = await asyncio.to_thread(enclave, "bench", manifest, *words, env={"KEY": SECRET})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "will run up to 29 times" in done.stderr
    statuses = {on: each["status"] for (_, on), each in rows_of(done).items()}
    assert (statuses["native"], statuses["sim"]) == ("measured", "measured")
    assert "failed" not in statuses.values(), done.stdout
    assert 4 * list(statuses.values()).count("measured") <= model.requests <= 29
    assert os.listdir(tmp_path / "agent/out") == ["kept"]
    assert [each["enclaves"] for each in json.loads(done.stdout)["modelled"]] in ([2], [])
    assert SECRET not in done.stdout + done.stderr
    assert traces() <= before


@pytest.mark.slow
def test_an_agent_that_skips_its_work_in_the_jail_fails_and_is_not_fast(tmp_path):
    code = "import socket\nprint('skipped' if socket.gethostname() == 'enclave' else 'worked')"
    done = enclave("bench", write_agent(tmp_path, code), "--on=native,sim", "--rounds=3", "--json")
    jailed = rows_of(done)["whole run", "sim"]
    assert (done.returncode, jailed["status"]) == (1, "failed")
    assert "output differs" in jailed["why"]
    assert "median" not in jailed


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_target_is_measured_or_says_what_is_missing():
    done = enclave("bench", "--targets", "--quick", "--rounds=3", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_of(done, "targets").values()
    assert len(rows) == sum(len(each.goals) for each in TARGETS.values())
    assert all(len(each.get("samples", ())) == 3 or each["why"] for each in rows)
    assert {each["status"] for each in rows if each["measure"].startswith("conc")} == {"measured"}


@pytest.mark.slow
@pytest.mark.parametrize("on", ["native", "runc", "podman", "gvisor", "sim"])
def test_ctrl_c_during_a_run_leaves_nothing(tmp_path, on):
    """Each run's copy of /out lies under TMPDIR, where the test sees that the agent has begun."""
    code = "import time\nopen('/out/begun', 'w').close()\ntime.sleep(200)"
    manifest = write_agent(tmp_path / "a", code, files=[{"path": "/out", "mode": "write"}])
    scratch, before = tmp_path / "scratch", traces()
    scratch.mkdir()
    with subprocess.Popen(
        [*ENCLAVE, "bench", manifest, f"--on={on}", f"--mount=/out={tmp_path / 'out'}"],
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as bench:
        while bench.poll() is None and not any("begun" in names for *_, names in os.walk(scratch)):
            time.sleep(0.2)
        if bench.poll() is not None:
            said = bench.stdout.read()
            assert "not measured" in said
            pytest.skip(said)
        assert traces() - before
        os.killpg(bench.pid, signal.SIGINT)
        said = bench.communicate()[0]
    assert bench.returncode == 130, said
    assert "Traceback" not in said
    assert traces() <= before
    assert list(scratch.iterdir()) == []


@pytest.mark.slow
def test_a_copy_of_the_owners_broker_serves_and_the_original_is_unchanged(tmp_path, monkeypatch):
    """What --sgx-broker does, with a simulated broker in the place of a hardware one."""
    real = deployment.Deployment(tmp_path)
    with real.serving() as url:
        real.enrol(url)
    before = {path: path.read_bytes() for path in real.broker.rglob("*") if path.is_file()}
    monkeypatch.setenv("ENCLAVE_HOME", str(real.host_env["ENCLAVE_HOME"]))
    code, secrets = "import os\nprint(len(os.environ['KEY']))", [{"name": "key", "env": "KEY"}]
    manifest = load_manifest(write_agent(tmp_path / "agent", code, secrets=secrets))
    subject = Subject(manifest=manifest, secrets={"key": b"12345"})
    (tmp_path / "private").mkdir()
    with ExitStack() as held:
        copy = Deployment(subject, tmp_path / "work", tmp_path / "private", held, real.broker)
        run = enclave_command(copy.host, "run", copy.bundle("sim"), "--broker", copy.url)
        assert time_command(run).stdout == b"5\n"
    assert {path: path.read_bytes() for path in real.broker.rglob("*") if path.is_file()} == before
