"""Jobs and receipts with a real guest, runner and broker, and the commands that users type."""

import asyncio
import json

import pytest

import enclave
from attest.broker.attestation.exchange import Exchange
from attest.broker.http.listener import Listener
from attest.receipts import open_receipt
from tests.agents import probe, write_agent
from tests.attest.broker.runs.support import never_closed
from tests.enclave.run.scene import Watched
from tests.support import enclave as command

pytestmark = pytest.mark.slow

UNTIL_SIGNALLED = (
    "import signal; signal.signal(15, lambda *_: sys.exit()); print('up'); signal.pause()"
)


async def started(scene, **options):
    """A run's task, and the event that makes its agent exit with 0."""
    output, live = Watched(), []
    run = scene.run(UNTIL_SIGNALLED, stdout=output, on_launch=live.append, **options)
    task = asyncio.create_task(run)
    await output.written.wait()
    return task, live[0].jail.terminate


async def test_a_pool_serves_each_job_once(scene):
    code = "print(sys.argv[1:])"
    jobs = [await scene.broker.create_job("probe", args=[code, name]) for name in ("a", "b")]
    async with scene.runner.pool(scene.deployment.bundle, size=1) as pool:
        results = [await pool.run(job=job.id.upper(), args=["host's"]) for job in jobs]
        again = (await pool.run(job=jobs[0].id)).report
    assert [result.stdout for result in results] == [b"['a', \"host's\"]\n", b"['b', \"host's\"]\n"]
    assert [(each.report.job, each.report.closed, each.receipt) for each in results] == [
        (job.id, True, None) for job in jobs
    ]
    assert (again.outcome, again.code, again.exit_code) == ("refused", "job-used", 126)
    with pytest.raises(enclave.BadInput, match="32 hex digits"):
        await scene.run(job="")


async def test_a_job_survives_the_loss_of_the_brokers_first_answer(scene, monkeypatch):
    attest, lost = Exchange.attest, []

    async def losing_the_first(*words):
        answer = await attest(*words)
        if not lost:
            lost.append(answer)
            raise enclave.Unavailable("The answer was lost.")
        return answer

    monkeypatch.setattr(Exchange, "attest", losing_the_first)
    job = await scene.broker.create_job("probe", args=["print('ordered')"])
    result = await scene.runner.run(scene.deployment.bundle, job=job.id)
    assert (result.stdout, result.report.closed, len(lost)) == (b"ordered\n", True, 1)


async def test_a_job_whose_agent_cannot_start_is_at_once_listed_as_never_closed(scene):
    await scene.broker.set_secret("probe", "key", b"no variable holds \0")
    job = await scene.broker.create_job("probe")
    report = (await scene.run(job=job.id)).report
    assert (report.code, report.closed) == ("unusable-secret", False)
    assert await never_closed(scene.broker) == {report.lease: "given-back"}
    assert (await scene.broker.job(job.id)).state == "never-closed"


async def test_a_short_run_closes_on_the_connection_that_it_attested_on(scene, monkeypatch):
    admitted, admit = [], Listener.admit
    monkeypatch.setattr(Listener, "admit", lambda *both: (admitted.append(1), admit(*both)))
    assert (await scene.run()).report.closed
    assert len(admitted) == 1


async def test_a_close_waits_for_a_broker_that_is_restarting(scene):
    task, finish = await started(scene, receipt=True)
    await scene.stop_serving()
    finish()
    await asyncio.sleep(0.5)
    assert not task.done()
    await scene.start_serving()
    result = await task
    seen = open_receipt(result.receipt, scene.broker.identity).observed
    assert (result.exit_code, seen.host.name, seen.released) == (0, "the-host", ("key", "pem"))


async def test_with_no_broker_left_a_job_fails_and_a_plain_run_says_so(scene):
    async def cut_off(**options):
        task, finish = await started(scene, **options)
        await scene.stop_serving()
        finish()
        return (await task).report

    plain = await cut_off()
    assert (plain.outcome, plain.exit_code, plain.closed) == ("exited", 0, False)
    assert "cannot be reached" in plain.closing_trouble
    await scene.start_serving()
    await scene.amend_grant(renew=0.3, lifetime=3.0)  # a job tries until its lease lapses
    ordered = await cut_off(job=(await scene.broker.create_job("probe")).id)
    assert (ordered.exit_code, ordered.closed) == (126, False)
    assert ordered.code in ("never-closed", "lease-lapsed")  # by who noticed first


async def test_a_run_that_ends_before_it_hears_of_its_revocation_is_not_clean(scene):
    job = await scene.broker.create_job("probe")
    task, finish = await started(scene, job=job.id, receipt=True)
    [lease] = await scene.broker.revoke("job", job.id)
    finish()
    result = await task
    report = result.report
    assert (report.outcome, report.code, report.exit_code) == ("lease-lost", "job-revoked", 126)
    assert (result.receipt, await never_closed(scene.broker)) == (None, {lease: "job-revoked"})


async def test_an_agent_cannot_make_the_runner_believe_in_a_close(scene):
    forging = """
        import signal, socket
        runner = socket.create_connection(('127.0.0.2', 7001)).makefile('rw')
        print('{"kind": "closed", "countersignature": "a.b.c"}', file=runner, flush=True)
        print(runner.readline(), flush=True)
        signal.pause()
    """
    running = await scene.start(forging)
    await scene.runner.runs()[0].kill()
    assert b"refuses this close" in running.output.seen
    assert not (await running).report.closed


def test_an_owner_orders_a_run_and_both_sides_get_its_receipt(deployment):
    owner, host = deployment.as_owner, deployment.as_host
    agent = {"name": "clerk", "host_args": False, "args": ["measured"]}
    code = "import sys; print(sys.argv[1:])\nwhile 'flood' in sys.argv: print('x' * 1000)"
    manifest = write_agent(deployment.owner / "clerk", code, agent=agent, limits={"output": "1MiB"})
    bundle = deployment.publish(manifest, "clerk.bundle", "--require-job")
    create = ["broker", "job", "create", "clerk", "--expires", "2h", "--"]
    job, doomed = (owner(*create, *words).strip() for words in (["--json", "é b"], ["flood"]))
    with deployment.serving() as url:
        run = ["run", bundle, "--broker", url]
        assert "requires a job" in host(*run).stderr
        unwritable = host(*run, "--job", job, "--receipt", "missing/receipt.json")
        assert (unwritable.returncode, "Cannot write" in unwritable.stderr) == (125, True)
        done = host(*run, "--job", job, "--receipt", "receipt.json")
        assert (done.returncode, done.stdout) == (0, "['measured', '--json', 'é b']\n")
        died = host(*run, "--job", doomed, "--receipt", "none.json")
    assert (died.returncode, "there is no receipt" in died.stderr) == (137, True)
    assert [path.name for path in deployment.host.glob("*.json*")] == ["receipt.json"]

    hosts_copy = json.loads((deployment.host / "receipt.json").read_text())
    assert json.loads(owner("broker", "receipt", job))["payload"] == hosts_copy["payload"]
    assert "closed, exit status 0" in owner("broker", "job", "show", job)
    owner("broker", "revoke", "--job", doomed)
    states = {
        each["id"]: each["state"]
        for each in json.loads(owner("broker", "job", "list", "--json"))["jobs"]
    }
    assert (states[job], states[doomed]) == ("closed", "revoked")
    [lost] = json.loads(owner("broker", "audit", "--json"))["never_closed"]
    assert (lost["job"], lost["why"]) == (doomed, "job-revoked")
    assert "1 run(s) never closed" in owner("broker", "audit")


def test_a_development_run_makes_its_own_job_and_its_receipt_verifies(tmp_path):
    manifest, receipt = write_agent(tmp_path / "agent"), tmp_path / "receipt.json"
    done = command("run", manifest, "--dev", "--receipt", receipt, "--", *probe("pass"))
    assert (done.returncode, "verify receipt" in done.stderr) == (0, True)
    checked = command("verify", "receipt", receipt, "--dev", "--json")
    assert json.loads(checked.stdout)["ok"]
    refusal = command("run", manifest, "--dev", "--job", "0" * 32)
    assert (refusal.returncode, "--job goes with --broker" in refusal.stderr) == (125, True)
