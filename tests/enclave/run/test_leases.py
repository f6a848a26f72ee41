"""A running agent stops when its lease is lost, even if it has silenced the guest."""

import asyncio

import pytest

import enclave
from attest.policy import Grant
from enclave.builder import build as building
from tests.agents import write_agent

SLEEPING = "import time; print('up'); time.sleep(200)"
# A stopped supervisor passes nothing on, so the agent writes to the host itself.
SILENCING = f"""
import os, signal
sys.stdout = open(f'/proc/{{os.getppid()}}/fd/1', 'w', 1)
os.kill(os.getppid(), signal.SIGSTOP)
{SLEEPING}
"""


async def revoke_lease(scene):
    [lease] = [lease for lease in await scene.broker.leases() if lease.state == "live"]
    await scene.broker.revoke_lease(lease.id)


async def revoke_measurement(scene):
    await scene.broker.revoke("measurement", (await scene.broker.leases())[-1].measurement)


async def revoke_host(scene):
    await scene.broker.revoke("host", "the-host")


async def change_a_pcr(scene):
    await scene.extend_pcr(7)


async def downgrade_the_tcb(scene):
    await scene.reissue_collateral(tcb_status="OutOfDate")


async def revoke_the_platform(scene):
    await scene.reissue_collateral(revoked=[scene.platform])


@pytest.mark.parametrize("agent", [SLEEPING, SILENCING], ids=["guest", "guest silenced"])
@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (revoke_lease, "lease-revoked"),
        (revoke_measurement, "measurement-revoked"),
        (revoke_host, "host-revoked"),
        (change_a_pcr, "pcr-changed"),
        (downgrade_the_tcb, "tcb-status"),
        (revoke_the_platform, "revoked-platform"),
    ],
)
async def test_a_fault_stops_the_agent_long_before_its_lease_would_lapse(scene, agent, fault, code):
    await scene.amend_grant(renew=0.3, lifetime=30.0)
    running = await scene.start(agent)
    await fault(scene)
    report = (await running).report
    assert (report.outcome, report.exit_code, report.code) == ("lease-lost", 126, code)


@pytest.mark.parametrize("agent", [SLEEPING, SILENCING], ids=["guest", "guest silenced"])
async def test_a_lapsed_lease_stops_the_agent(scene, agent):
    await scene.amend_grant(renew=0.3, lifetime=1.5)
    running = await scene.start(agent)
    await scene.stop_serving()
    report = (await running).report
    assert (report.outcome, report.exit_code, report.code) == ("lease-lost", 126, "lease-lapsed")


async def test_an_agent_outlasts_an_outage_and_gets_a_new_file_but_no_new_variable(scene):
    await scene.amend_grant(renew=0.2, lifetime=100.0)
    running = await scene.start("""
        import os, time
        print('up')
        while open('/run/secrets/pem').read() != 'second':
            time.sleep(0.02)
        print(os.environ['KEY'].upper())
    """)
    await scene.stop_serving()
    await asyncio.sleep(0.6)  # the outage: three renewals fail
    for name in ("key", "pem"):
        await scene.broker.set_secret("probe", name, b"second")
    await scene.start_serving()
    assert (await running).exit_code == 0
    assert running.output.seen.decode().split() == ["up", scene.deployment.secret.upper()]


async def test_a_capped_lease_is_given_back_however_the_agent_exits(scene):
    await scene.amend_grant(max_leases=1)
    for code, exit_code in [("pass", 0), ("1 / 0", 1), ("raise SystemExit(3)", 3)]:
        assert (await scene.run(code)).exit_code == exit_code
    await scene.broker.set_secret("probe", "key", b"no variable holds \0")
    assert (await scene.run()).report.code == "unusable-secret"
    assert await scene.broker.leases() == []


async def test_a_guest_that_gives_its_lease_back_cannot_run_on(scene, tmp_path, monkeypatch):
    sources = building.guest_sources()
    giving_back = b"\nRenewal._renew_until_lost = lambda self: give_back(self._attester)\n"
    sources["enclave/guest/renewal.py"] += giving_back
    monkeypatch.setattr(building, "guest_sources", lambda: sources)
    identity = scene.deployment.broker / "identity.json"
    built = await enclave.build(write_agent(tmp_path / "a"), tmp_path / "b", broker=identity)
    measurements = (built.measurement,)
    await scene.broker.allow(Grant(agent="probe", measurements=measurements, renew=0.3), only=True)
    report = (await scene.run(SLEEPING, bundle=built.path)).report
    assert (report.exit_code, report.code) == (126, "lease-finished")


async def test_native_code_that_holds_the_gil_keeps_its_lease(scene):
    await scene.amend_grant(renew=0.3, lifetime=1.5)
    result = await scene.run("import ctypes; ctypes.PyDLL(None).sleep(3); print('awake')")
    assert (result.report.outcome, result.report.closed, result.stdout) == ("exited", 1, b"awake\n")


async def test_nor_can_it_outlive_a_lease_that_is_revoked(scene):
    await scene.amend_grant(renew=0.3, lifetime=30.0)
    running = await scene.start("import ctypes; print('up'); ctypes.PyDLL(None).sleep(200)")
    await revoke_lease(scene)
    assert (await running).report.code == "lease-revoked"


async def test_a_silenced_agent_cannot_hide_a_changed_pcr_by_asking_for_quotes(scene):
    await scene.amend_grant(renew=0.3, lifetime=30.0)
    asking = """
import socket
runner = socket.create_connection(('127.0.0.2', 7001)).makefile('rw')
print('up')
while True:
    print('{"kind": "tpm-quote", "qualifying_data": "%s="}' % ('A' * 43), file=runner, flush=True)
    assert 'pcrs' in runner.readline()
"""
    running = await scene.start(SILENCING.replace(SLEEPING, asking))
    await change_a_pcr(scene)
    assert (await running).report.code == "pcr-changed"


async def test_a_pcr_that_may_change_does_not_end_a_run_during_an_outage(scene):
    await scene.amend_grant(renew=0.3, lifetime=1.5)
    running = await scene.start(SLEEPING)
    await scene.stop_serving()
    await scene.extend_pcr(10)
    assert (await running).report.code == "lease-lapsed"
