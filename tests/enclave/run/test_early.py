"""The command starts its guest before it has an event loop, by the path that every run takes."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

import enclave
from attest.errors import Refused
from enclave.base.waiting import without_loop
from enclave.bundle.stage import stage
from enclave.jail.cgroups import own_parents
from enclave.run.launcher import Begun
from tests.agents import probe, write_agent
from tests.enclave.run.processes import alive, descendants

# It stops the command at that import.
UNTIL_ASYNCIO = """
import os, sys
from enclave.cli.main import main

def watch(event, details):
    if event == "subprocess.Popen" and "--as-pid-1" in details[1]:
        os.write(1, b"jail ")
    if event == "import" and details[0] == "asyncio":
        os.write(1, b"asyncio")
        os._exit(0)

sys.addaudithook(watch)
main()
"""
SIGNALS_WHILE_IMPORTING = """
import signal, sys
from enclave.cli.main import main

def watch(event, details):
    while event == "import" and details[0] == "asyncio.streams" and numbers:
        signal.raise_signal(numbers.pop())

numbers = {}
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(watch)
sys.exit(main())
"""


@pytest.fixture
def bundle(deployment, monkeypatch):
    """One that this host has measured before."""
    monkeypatch.setenv("ENCLAVE_HOME", str(deployment.host_env["ENCLAVE_HOME"]))
    with stage(deployment.bundle):
        return deployment.bundle


def unconnected(**options):
    return enclave.Runner(brokers=["https://127.0.0.1:1"], **options)


def test_the_command_makes_the_jail_before_it_imports_asyncio(bundle):
    words = ["run", bundle, "--broker", "https://127.0.0.1:1"]
    said = subprocess.check_output([sys.executable, "-c", UNTIL_ASYNCIO, *words])
    assert said == b"jail asyncio"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("numbers", "code"),
    [([signal.SIGTERM], 143), ([signal.SIGINT], 130), ([signal.SIGINT] * 2, 130)],
)
def test_a_signal_before_the_loop_gets_a_report_and_leaves_nothing(bundle, tmp_path, numbers, code):
    script, report = SIGNALS_WHILE_IMPORTING.format([*map(int, numbers)]), tmp_path / "report"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        words = ["run", bundle, "--broker", url, "--report", report]
        with subprocess.Popen([sys.executable, "-c", script, *words]) as command:
            assert command.wait() == code
    assert json.loads(report.read_text())["outcome"] == "interrupted"
    for parent in own_parents().values():
        assert not [*parent.folder.glob(f"enclave-{command.pid}-*")]


async def test_a_runner_that_closes_ends_the_launches_of_its_pools(bundle):
    async with unconnected() as runner:
        pool = await runner.pool(bundle, size=1).__aenter__()
        await asyncio.sleep(0)
        assert runner.runs()
    try:
        assert not runner.runs()
        with pytest.raises(RuntimeError, match="use the Runner in"):
            await pool.ready()
    finally:
        await pool.__aexit__()


async def test_a_run_takes_over_a_guest_that_was_started_with_no_loop(bundle, scene):
    with ExitStack() as held:
        begun = await asyncio.to_thread(held.enter_context, scene.runner.begin_early(bundle))
        assert isinstance(begun, Begun)
        code = "print(open('/proc/self/oom_score_adj').read(), end='')"
        result = await scene.runner.run(begun, args=probe(code))
    assert (result.report.outcome, result.stdout) == ("exited", b"1000\n")
    assert result.report.secrets_released == ("key", "pem")


def test_a_guest_that_no_run_takes_over_is_ended(bundle):
    before = set(descendants(os.getpid()))
    with pytest.raises(KeyboardInterrupt), unconnected().begin_early(bundle):  # noqa: PT012
        jailed = set(descendants(os.getpid())) - before
        raise KeyboardInterrupt
    assert jailed
    assert not alive(jailed)


def test_a_host_that_has_not_enrolled_is_refused_as_early(bundle, tmp_path):
    with pytest.raises(Refused) as refusal, unconnected(home=tmp_path).begin_early(bundle):
        pass
    assert refusal.value.code == "host-not-enrolled"


def test_a_bundle_that_must_be_measured_is_left_to_the_run(bundle, tmp_path):
    with unconnected().begin_early(unknown := shutil.copy(bundle, tmp_path / "new")) as given:
        assert given == unknown


@pytest.mark.slow
async def test_a_guest_that_preloads_starts_as_early_and_its_agent_still_waits(
    deployment, scene, tmp_path
):
    manifest = write_agent(tmp_path / "agent", "print('ran')", agent={"preload": ["this"]})
    bundle, identity = tmp_path / "unknown.bundle", deployment.broker / "identity.json"
    deployment.as_owner("build", manifest, "-o", bundle, "--broker", identity)
    with stage(bundle), ExitStack() as held:
        begun = await asyncio.to_thread(held.enter_context, scene.runner.begin_early(bundle))
        assert isinstance(begun, Begun)
        result = await scene.runner.run(begun)
    assert (result.report.code, result.stdout) == ("measurement-mismatch", b"")


def test_other_waits_are_refused_with_no_loop():
    with pytest.raises(RuntimeError, match="needs an event loop"):
        without_loop(asyncio.sleep(0))
