"""The runner's watch on a lease, when the broker's clocks and its own disagree."""

import asyncio
import time
import types

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from attest.wire import statements
from attest.wire.keys import CURVE, to_jwk
from enclave.run.statements import LeaseWatch
from tests.support import until

KEY = ec.generate_private_key(CURVE)


@pytest.fixture
def watch(monkeypatch):
    watch = LeaseWatch(types.SimpleNamespace(statement_key=to_jwk(KEY.public_key())), "m")
    watch.now = 0.0
    monkeypatch.setattr(
        "enclave.run.statements.time", types.SimpleNamespace(monotonic=lambda: watch.now)
    )
    return watch


def ends_after(watch, *, given_at, iat):
    watch.now = given_at
    claims = {"id": "a", "measurement": "m", "iat": iat, "exp": iat + 300}
    watch.accept(statements.sign(statements.LEASE, claims, KEY))
    return watch.deadline


def test_a_hoarded_lease_buys_no_time(watch):
    assert ends_after(watch, given_at=0, iat=5000) == 300
    assert ends_after(watch, given_at=290, iat=5001) == 301
    watch.compare_clocks(asked=295, broker_time=5295)
    assert watch.deadline == 301


def test_a_brokers_clock_that_leaps_ahead_buys_no_time(watch):
    ends_after(watch, given_at=0, iat=5000)
    assert ends_after(watch, given_at=60, iat=9000) == 360


def test_a_brokers_clock_that_falls_behind_costs_none(watch):
    ends_after(watch, given_at=0, iat=5000)
    assert ends_after(watch, given_at=250, iat=5010) == 310
    watch.compare_clocks(asked=251, broker_time=5011)
    assert watch.deadline == 550
    watch.compare_clocks(asked=252, broker_time=0)
    assert watch.deadline == 550


@pytest.mark.slow
@pytest.mark.parametrize("step", [-600, 600])
async def test_a_run_outlasts_a_step_of_the_date_but_not_its_lease(scene, step):
    core = scene.broker.core
    core.lease_time = core.lease_clock.read  # from now on, the scene's skew is the date's alone
    await scene.amend_grant(renew=0.3, lifetime=3.0)
    running = await scene.start("import time; print('up'); time.sleep(200)")
    scene.skew, began = step, time.time() + step

    async def renewed_past_a_lifetime():
        assert not running.done(), running.result().report
        await asyncio.sleep(0.1)
        return any(began + 4 < each.renewed < began + 100 for each in await scene.broker.leases())

    await until(renewed_past_a_lifetime)
    await scene.stop_serving()
    assert (await running).report.code == "lease-lapsed"
