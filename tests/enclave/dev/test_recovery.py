"""A resident runner outlives its helpers, and a cancelled run leaves nothing with them."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import pytest
import pytest_asyncio

import enclave
from enclave.base.home import state_folder
from enclave.dev.client import Connection
from tests.agents import probe, write_agent
from tests.enclave.run.processes import alive, descendants
from tests.enclave.run.scene import Watched
from tests.support import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

WORK = {"args": ["import os; print(len(os.environ['KEY']))"], "secrets": {"key": "a value"}}
OF_OTHER_RUNNERS = set()  # the processes of other modules' fixtures, which last the session
BROKER, SWTPM, SHELL = b"enclave.dev.process", b"swtpm\0socket", b"\0supervisor\0"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    manifest = write_agent(folder / "agent", secrets=[{"name": "key", "env": "KEY"}])
    return (await enclave.build(manifest, folder / "probe.bundle", dev=True)).path


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def runner(bundle):
    OF_OTHER_RUNNERS.update(descendants(os.getpid()))
    async with enclave.Runner(dev=True) as runner:
        assert (await runner.run(bundle, **WORK)).stdout == b"7\n"
        yield runner
    assert helpers(BROKER) == helpers(SWTPM) == []


def helpers(mark):
    found = descendants(os.getpid())
    return [pid for pid in found.keys() - OF_OTHER_RUNNERS if mark in found[pid]]


def kill(*marks):
    for [pid] in [helpers(mark) for mark in marks]:
        os.kill(pid, signal.SIGKILL)


def tpm_folder():
    [pid] = helpers(SWTPM)
    return Path(os.readlink(f"/proc/{pid}/cwd"))


async def test_a_runner_restarts_its_swtpm_and_its_broker(runner, bundle):
    folder = tpm_folder()
    kill(BROKER, SWTPM)
    results = await asyncio.gather(*(runner.run(bundle, **WORK) for _ in range(3)))
    assert [(each.exit_code, each.stdout) for each in results] == [(0, b"7\n")] * 3
    assert (len(helpers(BROKER)), len(helpers(SWTPM)), folder.exists()) == (1, 1, False)


async def test_a_pools_waiting_enclaves_are_served_by_the_new_ones(runner, bundle):
    async with runner.pool(bundle, size=1) as pool:
        await pool.ready()
        [waiting] = runner.runs()
        kill(BROKER, SWTPM)
        result = await pool.run(**WORK)
    assert (result.exit_code, result.stdout, result.report.id) == (0, b"7\n", waiting.id)


async def test_an_swtpm_that_has_lost_its_folder_and_its_shell_is_replaced_and_ended(
    runner, bundle
):
    old, folder = helpers(SWTPM), tpm_folder()
    [shell] = helpers(SHELL)
    os.kill(shell, signal.SIGKILL)
    shutil.rmtree(folder)  # as a cleaner of /tmp does to a runner that has been up for days
    assert (await runner.run(bundle, **WORK)).stdout == b"7\n"
    await until(lambda: not alive(old))


async def test_a_run_whose_broker_dies_does_not_pass_for_closed(runner, bundle):
    output, stop = Watched(), asyncio.Event()
    code = "import signal; signal.signal(15, lambda *_: exit()); print('up'); signal.pause()"
    options = WORK | {"args": probe(code), "stdout": output, "stop": stop, "receipt": True}
    running = asyncio.create_task(runner.run(bundle, **options))
    await output.written.wait()
    old = helpers(BROKER)
    kill(BROKER)
    await until(lambda: helpers(BROKER) not in ([], old))  # with no new run to ask for it
    stop.set()
    report = (await running).report
    assert (report.outcome, report.exit_code, report.closed) == ("lease-lost", 126, False)
    assert report.remedy.startswith("The development broker died during this run")


async def test_a_broker_that_could_not_start_is_tried_again(runner, bundle):
    identity = state_folder() / "dev" / "broker" / "identity.json"
    whole = identity.read_bytes()
    identity.write_text("{")
    try:
        kill(BROKER)
        with pytest.raises(enclave.Unavailable, match=r"identity\.json"):
            await runner.run(bundle, **WORK)
    finally:
        identity.write_bytes(whole)
    assert (await runner.run(bundle, **WORK)).stdout == b"7\n"


async def test_a_run_that_is_cancelled_while_its_job_opens_leaves_no_secret(
    runner, bundle, tmp_path, monkeypatch
):
    """While it holds a secret for release, the broker will not allow a bundle that relays it."""
    relay = {"host": "api.example.com", "allow": ["GET /"]}
    manifest = write_agent(tmp_path / "a", secrets=[{"name": "key", "env": "KEY", "relay": relay}])
    relaying = (await enclave.build(manifest, tmp_path / "relaying.bundle", dev=True)).path
    running, send = asyncio.create_task(runner.run(bundle, **WORK)), Connection.send

    def cancel_on_opening(self, kind, **fields):
        if kind == "open-job":
            running.cancel()
        return send(self, kind, **fields)

    monkeypatch.setattr(Connection, "send", cancel_on_opening)
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (await runner.run(relaying, **WORK)).report.secrets_relayed == ("key",)


async def test_a_pool_replaces_what_was_lost_before_it_says_that_it_is_ready(runner, bundle):
    async with runner.pool(bundle, size=1) as pool:
        await pool.ready()
        [first] = runner.runs()
        await first.kill()
        await pool.ready()
        assert [run.describe()["state"] for run in runner.runs()] == ["waiting"]


async def test_a_pool_does_not_repeat_a_failure_that_has_been_mended(runner, bundle, tmp_path):
    async with runner.pool(tmp_path / "late.bundle", size=2) as pool:
        with pytest.raises(enclave.BadInput, match=r"late\.bundle"):
            await pool.ready()
        await until(lambda: not runner.runs())
        shutil.copy(bundle, tmp_path / "late.bundle")
        assert (await pool.run(**WORK)).stdout == b"7\n"
