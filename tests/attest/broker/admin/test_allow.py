"""`allow` keeps the owner's restrictions, and a hardware broker demands budgets."""

import asyncio
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from attest.base.net.relayed import RelayRule
from attest.broker.remote import remote_admin
from attest.policy import parse_policy
from tests.attest.broker.hardware import Commands, hardware_site
from tests.attest.broker.harness import MEASUREMENT, OTHER_MEASUREMENT, grant, refused

RULE = RelayRule(host="api.example.com", allow=("POST /v1/chat",))
PPID, PCR = "c3" * 16, "d4" * 32
RESTRICTING = [
    *("--require-job", "--max-leases=2", "--renew=10s", "--lifetime=30s", "--expires=2999-01-31"),
    *(f"--ppid={PPID}", "--host=node-1", f"--pcr=7={PCR}", f"--pcr=0={PCR}", "--paired"),
    *("--secure-boot", "--max-requests=100", "--max-bytes=1KiB", "--tcb-grace=2d"),
]
LOOSENING = [
    *("--tcb=OutOfDate", "--advisory=INTEL-SA-00615", "--audience=vault"),
    *("--waive=platforms", "--tcb-grace-until=2999-01-01"),
]
STRICT = grant(
    job=True,
    max_leases=2,
    renew=10.0,
    lifetime=30.0,
    expires=datetime(2999, 1, 31, tzinfo=UTC),
    ppids=(PPID,),
    hosts=("node-1",),
    pcrs={7: (PCR,), 0: (PCR,)},
    paired=True,
    secure_boot=True,
    tcb_grace=2 * 86400.0,
    relay={"key": replace(RULE, max_requests=100, max_bytes=1024)},
)


@pytest.fixture
async def broker(site, capsys):
    await site.broker.set_policy("format = 1\n")
    return Commands(site, capsys)


async def newest(site):
    return parse_policy(await site.broker.policy()).grants[-1]


@pytest.mark.parametrize("only", [[], ["--only"]])
@pytest.mark.parametrize("measurement", [MEASUREMENT, OTHER_MEASUREMENT])
async def test_every_restriction_is_carried_and_nothing_that_loosens(
    site, broker, measurement, only
):
    await broker.allow(*RESTRICTING, *LOOSENING, relay=RULE)
    greedy = replace(RULE, max_requests=10**6)  # a manifest's word lifts nothing
    shown = await broker.allow(*only, measurement=measurement, relay=greedy, tpm=False)
    assert await newest(site) == replace(STRICT, measurements=(measurement,))
    [row] = [line for line in shown.splitlines() if line.startswith("  carried over")]
    assert set(row.removeprefix("  carried over ").split(", ")) == {
        *("tpm", "paired", "secure_boot", "job", "ppids", "hosts", "renew", "lifetime"),
        *("tcb_grace", "max_leases", "expires", "pcrs", "max_requests", "max_bytes"),
    }
    assert "the bundle has tpm = false" in shown


async def test_a_restriction_goes_only_when_it_is_named(site, broker):
    await broker.allow(*RESTRICTING, relay=RULE)
    assert "is no restriction" in await broker.allow("--drop=hots", relay=RULE, code=2)
    options = ["--drop=Secure-Boot, expires", "--max-leases=9", f"--pcr=7={'e5' * 32}"]
    preview = await broker.allow(*options, "--dry-run", "--json", relay=RULE)
    assert await newest(site) == STRICT
    assert (await broker.allow(*options, "--json", relay=RULE))["grant"] == preview["grant"]
    pcrs = {7: ("e5" * 32,), 0: (PCR,)}
    assert await newest(site) == replace(
        STRICT, secure_boot=False, expires=None, max_leases=9, pcrs=pcrs
    )
    await broker.allow("--drop=all", relay=RULE)
    assert await newest(site) == grant(relay={"key": RULE}, tcb_grace=30 * 86400.0)


async def test_a_rebuilt_bundle_still_needs_its_job(site, broker):
    await broker.allow("--require-job")
    await site.broker.allow(grant(measurements=(OTHER_MEASUREMENT,)), only=True)
    with refused("job-required"):
        await site.running(measurement=OTHER_MEASUREMENT)


async def test_a_grant_that_nothing_could_meet_is_refused(site, broker):
    await broker.allow("--host=a")
    await broker.allow("--host=b", measurement=OTHER_MEASUREMENT)
    before = await site.broker.policy()
    assert "no hosts in common" in await broker.allow(measurement="f" * 64, code=1)
    assert "would have expired" in await broker.allow("--expires=2020-01-01", code=2)
    assert await site.broker.policy() == before


async def test_allow_names_new_calls_and_a_looser_grant_that_stays(site, broker):
    both = grant(measurements=(MEASUREMENT, OTHER_MEASUREMENT), relay={"key": RULE})
    await site.broker.allow(both)
    wider = replace(RULE, allow=("POST /v1/chat", "DELETE /v1/**"))
    shown = await broker.allow("--require-job", relay=wider)
    assert "new          DELETE /v1/** at api.example.com with key\n" in shown
    assert "Another grant may admit this code" in shown
    assert "Another grant" not in await broker.allow("--only", relay=wider)


@pytest.mark.parametrize(
    "change", [{"host": "api.example.org"}, {"port": 8443}, {"private": True}], ids=str
)
async def test_a_relayed_key_goes_to_another_server_only_when_asked(site, broker, change):
    await broker.allow(relay=RULE)
    before = await site.broker.policy()
    rebuilt = {"measurement": OTHER_MEASUREMENT, "relay": replace(RULE, **change)}
    refusal = await broker.allow("--only", "--drop=all", "--json", **rebuilt, code=1)
    assert refusal["code"] == "widening-unasked"
    assert "and not to api.example.com" in await broker.allow("--dry-run", **rebuilt)
    assert await site.broker.policy() == before
    await broker.allow("--widen", **rebuilt)
    assert (await newest(site)).relay["key"] == rebuilt["relay"]


@pytest.mark.parametrize(
    ("narrowed", "said"),
    [
        ({"secrets": ()}, "give back the secret key"),
        ({"relay": {"key": replace(RULE, allow=())}}, "give back POST /v1/chat"),
        ({"relay": {"key": replace(RULE, header="x-api-key")}}, "key in any usual header"),
    ],
)
async def test_the_same_bundle_does_not_undo_the_owners_edit(site, broker, narrowed, said):
    await site.broker.allow(grant(**narrowed))
    assert said in await broker.allow(relay=RULE, code=1)
    await broker.allow("--widen", relay=RULE)
    await broker.allow(relay=RULE)
    assert (await newest(site)).relay == {"key": RULE}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_an_edit_does_not_undo_a_later_allow(site, broker, tmp_path, encoding):
    file = tmp_path / "policy.toml"
    await broker.allow()
    shown = await broker("policy", "show")
    for cap in (5, 6):  # the same file can be set again
        file.write_text(f"{shown}max_leases = {cap}\n", encoding, newline="\r\n")
        await broker("policy", "set", file)
    assert "Based on" not in await site.broker.policy()
    await broker.allow("--require-job", measurement=OTHER_MEASUREMENT)
    for options in ([], ["--dry-run"]):
        refusal = await broker("policy", "set", file, "--json", *options, code=1)
        assert refusal["code"] == "policy-changed"
    assert (await newest(site)).job

    file.write_text(shown.partition("\n")[2])
    said = await broker("policy", "set", file)
    assert f"no longer allows triage with measurement {OTHER_MEASUREMENT}" in said
    assert MEASUREMENT not in said
    file.write_text(await broker("policy", "show", "--version", 1))
    await broker("policy", "set", file)
    assert await site.broker.policy() == await site.broker.policy(1)


async def test_of_two_admins_who_edit_one_version_the_second_is_refused(site):
    version = (await site.broker.policy_history())[-1].version
    other = remote_admin(site.server.admin_url, await site.broker.add_credential("other"))
    await other.set_policy("format = 1 # theirs", based_on=version)
    with refused("policy-changed", f"version {version + 1} is in force"):
        await site.broker.set_policy("format = 1 # ours", based_on=version)
    assert "theirs" in await site.broker.policy()


async def test_a_hardware_broker_demands_a_budget_or_its_waiver(sqlite_folder, machine, capsys):
    async with hardware_site(sqlite_folder, machine) as site:
        broker = Commands(site, capsys)
        assert "--waive budget:key" in await broker.allow("--dry-run", relay=RULE)
        for options in ([], ["--require-job"], ["--waive=budget:other"]):
            refusal = await broker.allow(*options, "--json", relay=RULE, code=1)
            assert refusal["code"] == "budget-needed"
        with refused("budget-needed"):
            await site.broker.allow(grant(relay={"key": RULE}))
        assert await site.broker.policy() == "format = 1\n"

        await broker.allow("--waive=budget:key", relay=RULE)
        waived = await site.broker.policy()
        await broker.allow(relay=RULE, code=1)
        await broker.allow("--max-bytes=1MiB", relay=RULE)
        await broker.allow(measurement=OTHER_MEASUREMENT, relay=RULE)
        assert (await newest(site)).relay["key"].max_bytes == 2**20
        await broker.allow("--drop=max_bytes", relay=RULE, code=1)

        file = sqlite_folder / "policy.toml"
        file.write_text(waived.replace('"budget:key"', '"platforms"'))
        for options in ([], ["--dry-run"]):
            assert "grant 1: triage/key" in await broker("policy", "set", file, *options, code=1)
        with refused("budget-needed"):
            await site.broker.set_policy(file.read_text())
        file.write_text(waived)
        await broker("policy", "set", file)
        assert await site.broker.policy() == waived


async def test_a_rehearsal_says_that_hardware_would_want_a_budget(broker):
    assert "A hardware broker would refuse" in await broker.allow(relay=RULE)
    assert "hardware" not in await broker.allow("--max-requests=5", relay=RULE)


async def test_allows_that_race_all_take_effect(site):
    agents = [f"agent-{number}" for number in range(5)]
    allowed = await asyncio.gather(*(site.broker.allow(grant(agent=name)) for name in agents))
    assert len({each.version for each in allowed}) == len(agents)
    assert {each.agent for each in parse_policy(await site.broker.policy()).grants} > {*agents}
