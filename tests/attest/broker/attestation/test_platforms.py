"""A hardware broker admits only the SGX platforms that its owner has confirmed."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from attest.broker import open_broker
from attest.broker.leases.holders import Holders
from attest.broker.remote import remote_admin
from attest.broker.store import platforms
from attest.policy import Grant, parse_policy
from attest.wire import kbs, rooms
from attest.wire.encoding import b64
from enclave.host.simulation import load_vendor
from tests.attest.broker.hardware import Commands, enrol, hardware_site
from tests.attest.broker.harness import AGENT, OTHER_MEASUREMENT, VALUE, grant, refused
from tests.attest.sgx.support import UNSAFE_ATTRIBUTES, with_flags

RELEASED = Path(__file__).with_name("released") / "hardware-store.json"


@pytest.fixture
async def hardware(sqlite_folder, machine):
    async with hardware_site(sqlite_folder, machine) as site:
        yield site


@pytest.fixture
def stolen(sqlite_folder):
    """A genuine platform, and not the owner's."""
    return load_vendor(sqlite_folder).make_platform()


async def states(broker):
    return {each.ppid: each.state for each in await broker.platforms()}


@pytest.mark.parametrize("claims", [True, False])
async def test_an_enrolled_host_cannot_bring_its_own_platform(hardware, stolen, claims):
    await hardware.broker.allow(grant())
    await enrol(hardware, stolen.ppid if claims else None)
    assert await states(hardware.broker) == ({stolen.ppid: "claimed"} if claims else {})
    await hardware.broker.confirm_platforms([hardware.machine.platform.ppid])
    with refused("unconfirmed-platform", f"platforms confirm {stolen.ppid}"):
        await hardware.running(platform=stolen)
    assert (await states(hardware.broker))[stolen.ppid] == "waiting"


async def test_without_a_tpm_only_a_confirmed_platform_gets_the_secret(hardware, stolen):
    await hardware.broker.allow(grant(tpm=False))
    await hardware.broker.confirm_platforms([hardware.machine.platform.ppid])  # before any run
    assert await (await hardware.running(tpm=False)).secret() == VALUE
    with refused("unconfirmed-platform"):
        await hardware.running(tpm=False, platform=stolen)


async def test_the_owner_sees_what_waits_confirms_it_and_takes_that_back(hardware, capsys):
    broker, ppid = Commands(hardware, capsys), hardware.machine.platform.ppid
    assert "No SGX platform is confirmed yet" in await broker.allow()
    await enrol(hardware, None)
    job = await hardware.broker.create_job(AGENT)
    with refused("unconfirmed-platform"):
        await hardware.guest(job=job.id).attest()
    assert f"{ppid}  waiting  triage on node-1" in await broker("platforms", "list")
    assert "FAIL  confirmed" in await broker("policy", "explain", code=1)

    assert "32 hex" in await broker("platforms", "confirm", ppid, "abc", code=2)
    assert await states(hardware.broker) == {ppid: "waiting"}
    await broker("platforms", "confirm", f"0x{ppid.upper()}", "--why", "rack 4")
    [listed] = (await broker("platforms", "list", "--json"))["platforms"]
    assert (listed["state"], listed["why"]) == ("confirmed", "rack 4")
    await (guest := hardware.guest(job=job.id)).attest()  # the refusal had not used the job up

    await broker("platforms", "remove", ppid)
    with refused("unconfirmed-platform"):
        await guest.secret()
    assert "neither confirmed nor waiting" in await broker("platforms", "remove", ppid, code=2)
    actions = [record["action"] for record in await hardware.records()]
    assert [each for each in actions if "platforms" in each] == [
        "confirm-platforms",
        "remove-platforms",
    ]


async def test_a_grant_can_name_a_platform_or_waive_the_rule(hardware, stolen, capsys):
    broker = Commands(hardware, capsys)
    await broker.allow("--waive", "platforms", tpm=False)
    await hardware.running(tpm=False, platform=stolen)
    assert "refuses the running lease" in await broker.allow(tpm=False)  # a waiver is not carried
    with refused("unconfirmed-platform"):
        await hardware.running(tpm=False, platform=stolen)

    await broker.allow("--ppid", stolen.ppid, tpm=False)
    await hardware.running(tpm=False, platform=stolen)
    assert "would still admit it" in await broker("platforms", "remove", stolen.ppid, code=2)
    await broker("platforms", "confirm", hardware.machine.platform.ppid)
    with refused("platform-not-allowed"):
        await hardware.running(tpm=False)


async def test_confirming_lifts_no_revocation_and_needs_a_writing_credential(hardware, stolen):
    credential = await hardware.broker.add_credential("auditor", read_only=True)
    auditor = remote_admin(hardware.server.admin_url, credential)
    with refused("read-only"):
        await auditor.confirm_platforms([stolen.ppid])
    await hardware.broker.revoke("platform", stolen.ppid)
    with refused("platform-revoked"):
        await hardware.broker.confirm_platforms([stolen.ppid])
    assert await states(auditor) == {stolen.ppid: "revoked"}


async def test_unenrolled_platforms_cannot_crowd_the_list(hardware, sqlite_folder, monkeypatch):
    monkeypatch.setattr(platforms, "MAX_WAITING", 2)
    await hardware.broker.allow(grant(tpm=False))
    await enrol(hardware, None)
    with refused("unconfirmed-platform"):
        await hardware.running()
    others = [load_vendor(sqlite_folder).make_platform() for _ in range(4)]
    for platform in others[:3]:
        with refused("unconfirmed-platform"):
            await hardware.running(tpm=False, platform=platform)
    with refused("measurement-mismatch"):
        await hardware.running(tpm=False, platform=others[3], measurement=OTHER_MEASUREMENT)
    kept = {hardware.machine.platform.ppid, others[2].ppid}
    assert (await states(hardware.broker)).keys() == kept


async def voucher(guest, platform, flags=0x05):
    keys = {"lease": guest.lease["id"], "caller": {"x": "a"}, "room": {"x": "b"}}
    data = rooms.report_data(**keys)
    quote = platform.quote(mrenclave=bytes.fromhex(OTHER_MEASUREMENT), report_data=data)
    evidence = keys | {"quote": b64(with_flags(platform, quote, flags))}
    return await guest.ask(kbs.ROOM_PATH, {"caller": keys["caller"], "evidence": evidence})


async def test_a_room_needs_a_confirmed_platform_and_safe_attributes(hardware, stolen):
    platform = hardware.machine.platform
    await hardware.broker.allow(grant(tpm=False, rooms=(OTHER_MEASUREMENT,)))
    await hardware.broker.confirm_platforms([platform.ppid])
    guest = await hardware.running(tpm=False)
    assert (await voucher(guest, platform))["voucher"]
    with refused("room-elsewhere"):
        await voucher(guest, stolen)
    for flags, name in UNSAFE_ATTRIBUTES:
        with refused("unsafe-enclave", name):
            await voucher(guest, platform, flags)
    await hardware.broker.remove_platforms([platform.ppid])
    with refused("unconfirmed-platform"):
        await voucher(guest, platform)


async def test_a_simulated_broker_has_nothing_to_confirm(site, capsys):
    broker = Commands(site, capsys)
    await site.running()
    assert "admits them all" in await broker("platforms", "list")
    assert "simulated" in await broker("platforms", "confirm", "ab" * 16, code=2)


async def test_a_released_store_opens_whole_and_shows_what_to_confirm(tmp_path):
    old = json.loads(RELEASED.read_text())
    (tmp_path / "master.key").write_text(old["master_key"])
    with closing(sqlite3.connect(tmp_path / "store.db")) as db:
        db.executescript("\n".join(old["sql"]))
    ppids, leases = old["ppids"], old["leases"]

    async with open_broker(tmp_path, clock=lambda: old["time"] + 10, own_key=True) as broker:
        holders = Holders(broker.core, broker.secret_source, "")
        assert await states(broker) == {
            ppids["used"]: "waiting",
            ppids["named"]: "named",
            ppids["claimed"]: "claimed",
        }
        assert [each.code for each in await broker.warnings()] == [
            "unconfirmed-platform",
            "no-budget",
        ]
        assert (await holders.standing(leases["named"]))["live"]
        assert (await holders.standing(leases["used"]))["code"] == "unconfirmed-platform"
        await broker.confirm_platforms([ppids["used"]])
        assert (await holders.standing(leases["used"]))["live"]

        # The old grant with no budget stays in force, and stops no other agent's `allow`.
        before = parse_policy(await broker.policy()).grants
        await broker.allow(new := Grant(agent="new", measurements=(OTHER_MEASUREMENT,)))
        assert parse_policy(await broker.policy()).grants == (*before, new)
        assert (await broker.explain())[1].refusal.code == "measurement-mismatch"
