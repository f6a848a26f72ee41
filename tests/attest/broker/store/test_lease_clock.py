"""Setting the broker's date neither ends a lease nor lengthens one."""

import asyncio
import shutil
import time
from contextlib import asynccontextmanager

import pytest

from attest.broker import open_broker, serve
from attest.broker.store import lease_clock
from attest.broker.store.postgres.store import PostgresStore
from attest.broker.store.schema import setting
from attest.broker.store.sqlite import SqliteStore
from enclave.host.simulation import init_simulated_broker
from tests.attest.broker.harness import AGENT, VALUE, Site, grant, refused
from tests.attest.broker.runs.support import begin, begin_job
from tests.attest.relay.support import staged, token_of
from tests.postgres import on_chosen_store
from tests.support import until

STEPS = pytest.mark.parametrize("step", [-3000, -310, 310, 86400])


class Clocks:
    """A machine's two clocks, each of which the test can move alone."""

    def __init__(self, monkeypatch):
        self.date = self.uptime = 0.0
        self.boot = "first"
        uptime = lease_clock._uptime
        for store in (SqliteStore, PostgresStore):
            monkeypatch.setattr(store, "clock", lambda _: time.time() + self.date)
        monkeypatch.setattr(lease_clock, "_uptime", lambda: uptime() + self.uptime)
        monkeypatch.setattr(lease_clock, "_boot_id", lambda: self.boot)

    def wait(self, seconds):
        self.date += seconds
        self.uptime += seconds


@pytest.fixture
def clocks(monkeypatch):
    return Clocks(monkeypatch)


@asynccontextmanager
async def serving(folder, machine):
    async with open_broker(folder) as broker, serve(broker, ("127.0.0.1", 0)) as server:
        yield Site(folder, broker, server, None, machine)


@pytest.fixture
async def site(clocks, folder, machine):
    async with serving(folder, machine) as site:
        await site.broker.tidy()
        yield site


async def states(folder):
    """As a command sees them, which is another process."""
    async with open_broker(folder) as broker:
        return [lease.state for lease in await broker.leases(ended=True)]


@STEPS
async def test_a_lease_lasts_exactly_its_lifetime_across_a_step(site, clocks, step):
    await site.broker.allow(grant(audiences=("vault",)))
    guest, waiting = await site.running(), site.guest()
    first = guest.lease
    await waiting.challenge()
    clocks.date += step
    await site.broker.tidy()
    assert (await guest.secret(), await states(site.folder)) == (VALUE, ["live"])
    assert await guest.token_for("vault")
    await waiting.submit(waiting.evidence())
    clocks.wait(100)
    await guest.attest()
    assert 100 <= guest.lease["iat"] - first["iat"] < 160
    expires = max(lease.expires for lease in await site.broker.leases())
    assert expires == pytest.approx(time.time() + clocks.date + 300, abs=30)  # shown as a date
    clocks.wait(250)
    assert (await guest.standing())["live"] is True
    clocks.wait(51)
    with refused("lease-lapsed"):
        await guest.secret()
    with refused("lease-lapsed"):
        await guest.attest()


async def test_setting_the_date_back_revives_no_lease_and_refuses_no_new_run(site, clocks):
    guest = await site.running()
    clocks.wait(400)
    await site.broker.tidy()
    clocks.date -= 400
    assert (await guest.standing())["code"] == "lease-lapsed"
    assert await states(site.folder) == ["lease-lapsed"]
    assert await (await site.running()).secret() == VALUE


@STEPS
async def test_a_step_while_the_broker_is_stopped_changes_nothing(clocks, folder, machine, step):
    async with serving(folder, machine) as site:
        await site.running()
        await site.broker.tidy()
    clocks.date += step
    assert await states(folder) == ["live"]
    clocks.wait(301)
    assert await states(folder) == ["lease-lapsed"]


async def test_after_a_reboot_the_date_says_how_long_it_took(clocks, folder, machine):
    async with serving(folder, machine) as site:
        await site.running()
        clocks.date += 86400
        await site.broker.tidy()
    clocks.boot, clocks.uptime = "second", -1000
    assert await states(folder) == ["live"]
    clocks.date += 301
    assert await states(folder) == ["lease-lapsed"]


@STEPS
async def test_a_replica_on_another_machine_learns_of_a_step(site, clocks, step):
    def reading():
        return site.broker.core.store.read(lambda db: setting(db, "lease-clock"))

    async def has_changed():
        return await reading() != before

    await site.running()
    before = await reading()
    clocks.date += step
    await until(has_changed, 5)  # sooner than the next sweep
    clocks.boot = "another machine's"
    assert await states(site.folder) == ["live"]
    clocks.wait(301)
    assert await states(site.folder) == ["lease-lapsed"]


async def test_a_replica_that_was_paused_catches_up(site, clocks):
    guest = await site.running()
    clocks.boot = "another machine's"
    clocks.date += 301  # which is all that the paused one can see of it
    async with open_broker(site.folder) as other:
        await other.tidy()
    await asyncio.sleep(0.3)
    assert (await guest.standing())["code"] == "lease-lapsed"


@pytest.fixture
async def stage(clocks, tmp_path_factory, tmp_path, monkeypatch):
    template = tmp_path_factory.getbasetemp() / "lease-clock"
    if not template.exists():
        init_simulated_broker(template)
    monkeypatch.setattr("tests.attest.relay.support.Clock", lambda: None)
    async with staged(on_chosen_store(shutil.copytree(template, tmp_path / "broker"))) as stage:
        yield stage


@STEPS
async def test_a_relay_token_lasts_as_long_as_its_lease(stage, clocks, step):
    clocks.date += step
    await stage.broker.tidy()
    assert await stage.outcome() == 200
    clocks.wait(301)
    assert await stage.outcome() == "lease-lapsed"


async def test_a_step_back_lets_no_fresh_lease_escape_a_jobs_budget(stage, clocks):
    await begin_job(stage, max_requests=1)
    clocks.date -= 1000
    with refused("job-required", f"{AGENT}/key"):
        await token_of(await begin(stage))
