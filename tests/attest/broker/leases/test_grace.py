"""Intel's early track, the grace that follows a lowered rating, and the warnings."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from attest.broker import open_broker, serve
from attest.broker.leases.notices import Announcer
from attest.broker.store.platforms import SOURCE_LABEL
from attest.collateral.cache import Source
from attest.policy import Grant
from attest.wire import kbs
from enclave.host.simulation import load_vendor
from sim.sgx.vendor import FMSPC
from tests.attest.broker.hardware import Commands
from tests.attest.broker.harness import AGENT, MEASUREMENT, VALUE, Guest, refused
from tests.attest.sgx.pccs import Pccs
from tests.attest.sgx.support import amended

DAY = 86400.0
LOWERED = {"evaluation": 2, "tcb_status": "OutOfDate", "advisories": ["INTEL-SA-01234"]}
USUAL = Grant(
    agent=AGENT, measurements=(MEASUREMENT,), secrets=("key",), tpm=False, lifetime=400 * DAY
)


@pytest.fixture
async def vendor(site):
    await site.broker.allow(USUAL, override=["all"])
    return load_vendor(site.folder)


@pytest.fixture
async def pccs(vendor):
    """The standard track has yet to hear of what the early one says."""
    service = Pccs()
    service.serve(vendor.collateral(), vendor.root)
    service.early = vendor.collateral(**LOWERED)
    await service.start()
    yield service
    await service.stop()


async def graces(broker):
    return [notice for notice in await broker.warnings() if notice.code == "tcb-grace"]


async def test_a_lowered_rating_is_announced_and_ends_leases_only_on_its_date(site, pccs, capsys):
    broker, guest = Commands(site, capsys), await site.running()
    assert "early track" in await broker("collateral", "source", pccs.url)
    assert await broker("warnings") == "No warnings.\n"
    assert "Warning: Intel now rates the platform" in await broker("collateral", "fetch")

    [notice] = await graces(site.broker)
    assert abs(notice.deadline - timedelta(days=30) - datetime.now(UTC)) < timedelta(minutes=5)
    for words in (site.machine.platform.ppid, "node-1", "INTEL-SA-01234", f"{notice.deadline:%F}"):
        assert words in notice.text
    assert notice.text in await broker("leases")
    credential = await site.broker.add_credential("prometheus", read_only=True)
    scraper = Guest(site.server.admin_address, site.broker.identity, None)
    metrics = await scraper.ask("/metrics", None, {"Authorization": f"Bearer {credential.token}"})
    assert 'enclave_broker_warnings{code="tcb-grace"} 1\n' in metrics
    assert f"enclave_broker_tcb_grace_end_seconds {notice.deadline.timestamp()}\n" in metrics

    site.clock.ahead = 29.9 * DAY
    assert await guest.secret() == VALUE
    await guest.attest()
    assert (await site.records())[-1]["details"]["tcb_status"] == "OutOfDate"
    site.clock.ahead = 30.1 * DAY
    with refused("tcb-status"):
        await guest.secret()
    with refused("tcb-status", f"grace ended at {notice.deadline:%F %T}"):
        await site.running()

    until = (datetime.now(UTC) + timedelta(days=90)).replace(microsecond=0)
    await site.broker.allow(replace(USUAL, tcb_grace_until=until))
    await site.running()
    assert [notice.deadline for notice in await graces(site.broker)] == [until]
    site.clock.ahead = 90.1 * DAY
    with refused("tcb-status"):
        await site.running()


async def test_a_broker_that_was_on_the_standard_track_moves_and_warns_by_itself(
    site, pccs, monkeypatch, caplog
):
    monkeypatch.setattr("attest.broker.http.server._REFRESH_EVERY", 0.01)
    guest, core = await site.running(), site.broker.core
    as_released = f'{{"url":"{pccs.url}","api_key":null,"ca":null}}'.encode()
    await core.store.write(lambda db: core.master.put(db, SOURCE_LABEL, as_released))
    async with (
        open_broker(site.folder) as broker,
        serve(broker, ("127.0.0.1", 0)),
        asyncio.timeout(30),
    ):
        while (await site.records())[-1]["action"] != "warning":
            await asyncio.sleep(0.01)
    assert "Its grace for triage ends at" in caplog.text
    assert [held.evaluation for held in await site.broker.collateral()] == [2]
    assert await guest.secret() == VALUE


async def test_the_standard_track_must_be_asked_for(site, pccs):
    await site.broker.set_collateral_source(Source(pccs.url, track="standard"))
    assert [held.evaluation for held in await site.broker.fetch_collateral([])] == [1]


async def test_a_warning_is_repeated_daily_and_outlasts_a_short_run(site, vendor):
    await site.broker.import_collateral(vendor.collateral(**LOWERED).to_json())
    await (await site.running()).ask(kbs.FINISH_PATH, {})
    announcer = Announcer(site.broker.core)
    for site.clock.ahead, count in [(0, 1), (3600, 1), (1.1 * DAY, 2), (31 * DAY, 2)]:
        await site.broker.tidy()
        await announcer.announce()
        assert [each["action"] for each in await site.records()].count("warning") == count


async def test_the_warning_goes_once_the_platform_is_up_to_date(site, vendor):
    await site.broker.import_collateral(vendor.collateral(**LOWERED).to_json())
    await (await site.running()).ask(kbs.FINISH_PATH, {})
    assert len(await graces(site.broker)) == 1
    await site.broker.import_collateral(vendor.collateral(evaluation=3).to_json())
    await site.running()
    assert await graces(site.broker) == []


async def test_a_grace_admits_nothing_that_was_refused_before(site, vendor):
    await site.broker.import_collateral(vendor.collateral(**LOWERED).to_json())
    with refused("tcb-status"):
        await site.running(tpm=False, platform=vendor.make_platform(cpu_svn=bytes([2] * 16)))


@pytest.mark.parametrize("level", [True, False])
async def test_a_revocation_has_no_grace(site, vendor, level):
    guest = await site.running()
    fault = {"tcb_status": "Revoked"} if level else {"revoked": [site.machine.platform], **LOWERED}
    await site.broker.import_collateral(vendor.collateral(**{"evaluation": 2} | fault).to_json())
    with refused("revoked-platform"):
        await guest.secret()


async def test_later_editions_do_not_prolong_a_grace(site, vendor):
    await site.running()
    for day, evaluation, advisories in [(0, 2, ["SA-1"]), (10, 2, ["SA-1"]), (20, 3, ["SA-2"])]:
        site.clock.ahead = day * DAY
        terms = {"evaluation": evaluation, "advisories": advisories, "at": site.broker.core.now()}
        await site.broker.import_collateral(vendor.collateral(**terms).to_json())
    site.clock.ahead = 29 * DAY
    await site.running()
    site.clock.ahead = 31 * DAY
    with refused("tcb-advisory"):
        await site.running()


async def test_a_quoting_enclave_lowered_through_another_family_has_its_grace(site, vendor):
    guest, other = await site.running(), vendor.collateral(evaluation=2, fmspc="00aa00000000")
    other = amended(
        other,
        "qe_identity",
        vendor.tcb_signer,
        lambda identity: identity["tcbLevels"][0].update(tcbStatus="OutOfDate"),
    )
    await site.broker.import_collateral(other.to_json())
    assert await guest.secret() == VALUE
    [notice] = await graces(site.broker)
    assert "OutOfDate" in notice.text


async def test_collateral_is_not_left_to_expire_unannounced(site):
    short = load_vendor(site.folder).collateral(evaluation=2, lifetime=timedelta(days=10))
    await site.broker.import_collateral(short.to_json())
    assert await site.broker.warnings() == []
    site.clock.ahead = 4 * DAY
    [notice] = await site.broker.warnings()
    assert (notice.code, FMSPC in notice.text) == ("collateral-expiring", True)


async def test_no_collateral_is_no_success(site, capsys, tmp_path):
    broker, file = Commands(site, capsys), tmp_path / "export"
    await site.broker.core.store.write(lambda db: db.run("DELETE FROM collateral"))
    assert "none to renew" in await broker("collateral", "fetch", code=2)
    assert "No collateral is current" in await broker("collateral", "export", file, code=2)
    assert not file.exists()
    file.write_text('{"format": 1, "collateral": []}')
    assert "holds no collateral" in await broker("collateral", "import", file, code=2)
