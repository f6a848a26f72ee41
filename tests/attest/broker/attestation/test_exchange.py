"""What releases a secret, and each thing that must not."""

import asyncio
import json
import os
import random

import pytest

from attest.broker import SecretValue, init_broker, open_broker, serve
from attest.broker.attestation.challenges import LIFETIME
from attest.errors import Refused, Unavailable
from attest.wire import kbs
from enclave.host.simulation import load_vendor
from enclave.testing import extend_pcr
from sim.sgx.vendor import Vendor
from tests.attest.broker.harness import (
    AGENT,
    HELLO,
    MEASUREMENT,
    OTHER_MEASUREMENT,
    VALUE,
    Guest,
    HttpError,
    grant,
    refused,
)
from tests.postgres import stored_bytes


async def turned_away(guest, evidence, code, *words):
    """Refused for this reason, and left with no way to the secret."""
    with refused(code, *words):
        await guest.submit(evidence)
    with refused("not-attested"):
        await guest.secret()


@pytest.fixture
async def guest(site):
    guest = site.guest()
    await guest.challenge()
    return guest


async def test_both_quotes_release_the_secret_to_the_attested_key(site, guest):
    assert await guest.submit(guest.evidence()) == {"key": 1}
    assert await guest.secret() == VALUE
    assert await guest.secret(headers={"Authorization": f"Bearer {guest.token}"}) == VALUE
    lease = guest.lease
    assert (lease["agent"], lease["measurement"], lease["nonce"]) == (
        AGENT,
        MEASUREMENT,
        guest.nonce,
    )
    assert (round(lease["exp"] - lease["iat"]), lease["renew"]) == (300, 60)
    assert [record["action"] for record in await site.records()][-2:] == ["attest", "release"]


async def test_the_value_is_in_no_file_and_no_reply(site, guest):
    await guest.submit(guest.evidence())
    reply = await guest.ask(kbs.secret_path(AGENT, "key"))
    assert VALUE.decode() not in json.dumps(reply)
    stored = stored_bytes(site.folder)
    assert AGENT.encode() in stored
    assert VALUE not in stored
    assert b"PRIVATE KEY" not in stored
    assert guest.cookie.partition("=")[2].encode() not in stored


async def test_a_changed_bundle_is_shown_both_measurements(guest):
    evidence = guest.evidence(measurement=OTHER_MEASUREMENT)
    await turned_away(guest, evidence, "measurement-mismatch", MEASUREMENT, OTHER_MEASUREMENT)


async def test_a_replayed_quote(site, guest):
    recorded = guest.evidence()
    await guest.submit(recorded)
    thief = site.guest()
    await thief.challenge()
    await turned_away(thief, recorded, "nonce-mismatch")
    await thief.challenge()
    recorded["runtime-data"]["nonce"] = thief.nonce
    await turned_away(thief, recorded, "binding-mismatch")


async def test_a_replayed_tpm_quote_inside_a_fresh_sgx_quote(guest):
    recorded = guest.tpm_evidence()
    await guest.challenge()
    await turned_away(guest, guest.evidence(tpm=recorded), "tpm-nonce")


async def test_a_reused_nonce(guest):
    evidence = guest.evidence()
    await guest.submit(evidence)
    with refused("nonce-reused"):
        await guest.submit(evidence)


@pytest.mark.parametrize("first", [b"", b"{}", "debug", "policy"])
async def test_any_attempt_burns_the_nonce(guest, first):
    lies = {"debug": {"debug": True}, "policy": {"tpm": False}}
    with pytest.raises(Refused):
        await guest.submit(guest.evidence(**lies[first]) if first in lies else first)
    await turned_away(guest, guest.evidence(), "nonce-reused")


async def test_a_race_for_one_nonce_has_one_winner_across_processes(site, guest):
    evidence = guest.evidence()
    async with open_broker(site.folder) as second, serve(second, ("127.0.0.1", 0)) as other:
        twin = Guest(other.address, guest.identity, site.machine)
        twin.cookie = guest.cookie
        attempts = [each.ask(kbs.ATTEST_PATH, evidence) for each in [guest, twin] * 4]
        outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    codes = sorted(getattr(outcome, "code", "admitted") for outcome in outcomes)
    assert codes == ["admitted", *["nonce-reused"] * 7]
    assert len(await site.broker.leases()) == 1


async def test_an_expired_nonce(site, guest):
    site.clock.ahead = LIFETIME + 1
    await turned_away(guest, guest.evidence(), "nonce-expired")


async def test_a_clock_set_back_revives_no_nonce_and_stops_no_one(site, guest):
    evidence = guest.evidence()
    await guest.submit(evidence)
    site.clock.ahead = 1000
    await site.broker.tidy()
    site.clock.ahead = 0
    with refused("nonce-expired"):
        await guest.submit(evidence)
    await site.broker.tidy()
    with refused("unknown-session"):
        await guest.submit(evidence)
    assert await (await site.running()).secret() == VALUE


async def test_a_cookie_cannot_be_made_up_extended_or_respelt(guest):
    name, _, session = guest.cookie.partition("=")
    for forged in ("", "zz", "ff" + session[2:], session[:-2], session.upper(), session + "00"):
        with refused("unknown-session"):
            await guest.ask(kbs.ATTEST_PATH, guest.evidence(), {"Cookie": f"{name}={forged}"})


async def test_a_swapped_key(site, guest):
    evidence = guest.evidence()
    evidence["runtime-data"]["tee-pubkey"] = site.guest().pubkey
    await turned_away(guest, evidence, "binding-mismatch")


@pytest.mark.parametrize("change", [{"x": "A" * 43}, {"alg": "RSA1_5"}, {"kid": "extra"}])
async def test_an_unusable_key(guest, change):
    guest.pubkey |= change
    await turned_away(guest, guest.evidence(), "unusable-key")


async def test_a_request_changed_on_the_way(guest):
    evidence = guest.evidence()
    text = evidence["tee-evidence"]["additional_evidence"]
    evidence["tee-evidence"]["additional_evidence"] = text.replace('"job": null', '"job": "j"')
    await turned_away(guest, evidence, "binding-mismatch")


async def test_a_debug_enclave(guest):
    await turned_away(guest, guest.evidence(debug=True), "debug-enclave")


async def test_a_revoked_platform(site, guest):
    await site.running()  # so that its appraisal is cached
    newer = load_vendor(site.folder).collateral(revoked=[site.machine.platform], evaluation=2)
    await site.broker.import_collateral(newer.to_json())
    await turned_away(guest, guest.evidence(), "revoked-platform")


async def test_an_outdated_platform_passes_only_once_its_risk_is_accepted(site, guest):
    newer = load_vendor(site.folder).collateral(
        tcb_status="OutOfDate", advisories=["INTEL-SA-00615"], evaluation=2
    )
    await site.broker.import_collateral(newer.to_json())
    setting = 'tcb = ["UpToDate", "OutOfDate"] and advisories = ["INTEL-SA-00615"]'
    await turned_away(guest, guest.evidence(), "tcb-status", setting)
    await site.broker.allow(grant(tcb=("OutOfDate",)))
    with refused("tcb-advisory", "INTEL-SA-00615"):
        await site.running()
    await site.broker.allow(grant(tcb=("OutOfDate",), advisories=("INTEL-SA-00615",)))
    assert await (await site.running()).secret() == VALUE


async def test_an_untrusted_root(guest):
    evidence = guest.evidence(platform=Vendor.create().make_platform())
    await turned_away(guest, evidence, "untrusted-root")


async def test_simulated_evidence_at_a_hardware_broker(site, tmp_path):
    identity = init_broker(tmp_path / "hardware", simulation=None)
    async with (
        open_broker(tmp_path / "hardware") as broker,
        serve(broker, ("127.0.0.1", 0)) as server,
    ):
        await broker.set_secret(AGENT, "key", VALUE)
        await broker.allow(grant(tpm=False))
        with refused("untrusted-root"):
            await broker.import_collateral(await site.broker.export_collateral())
        guest = Guest(server.address, identity, site.machine)
        await guest.challenge()
        await turned_away(guest, guest.evidence(tpm=False), "untrusted-root")


async def test_the_policy_and_not_the_attester_decides_on_the_tpm(site, guest):
    await turned_away(guest, guest.evidence(tpm=False), "missing-tpm")
    await site.broker.allow(grant(tpm=False))
    assert await (await site.running(tpm=False)).secret() == VALUE


async def test_a_genuine_but_unenrolled_tpm(guest, unenrolled):
    await turned_away(guest, guest.evidence(tpm=guest.tpm_evidence(unenrolled)), "unenrolled-tpm")


async def test_an_enrolled_tpm_lent_to_another_machine(guest, unenrolled):
    await turned_away(guest, guest.evidence(platform=unenrolled.platform), "unpaired-platform")


async def test_changed_pcrs(site, guest):
    good = guest.tpm_evidence()["tpm_quote"]["pcrs"][7]
    await site.broker.allow(grant(pcrs={7: (good,)}))
    await site.running()
    extend_pcr(site.machine.tcti, 7, os.urandom(32))
    await turned_away(guest, guest.evidence(), "pcr-mismatch", "PCR 7", good)

    await guest.challenge()
    disguised = guest.tpm_evidence()
    disguised["tpm_quote"]["pcrs"][7] = good
    await turned_away(guest, guest.evidence(tpm=disguised), "pcr-mismatch")


async def test_secure_boot_is_not_taken_on_trust(site, guest):
    await site.broker.allow(grant(secure_boot=True))
    await turned_away(guest, guest.evidence(), "secure-boot", "not shown")
    await guest.challenge()
    with_junk = guest.tpm_evidence() | {"event_log": "AAAA"}
    await turned_away(guest, guest.evidence(tpm=with_junk), "malformed-event-log")


async def test_evidence_meant_for_another_broker(guest):
    guest.claims["broker"] = "0" * 64
    await turned_away(guest, guest.evidence(), "wrong-broker", "0" * 64)


@pytest.mark.parametrize(
    ("claims", "code"),
    [
        ({"agent": "payroll"}, "no-grant"),
        ({"secrets": ["key", "other"]}, "secret-not-granted"),
        ({"secrets": ["../key"]}, "malformed-request"),
        ({"agent": "triage\n"}, "malformed-request"),
        ({"version": 2}, "malformed-request"),
    ],
)
async def test_asking_for_more_than_was_granted(guest, claims, code):
    guest.claims |= claims
    await turned_away(guest, guest.evidence(), code)


async def test_a_lease_covers_only_the_secrets_that_it_attested_for(site):
    await site.broker.set_secret(AGENT, "other", b"x")
    await site.broker.set_secret("payroll", "key", b"y")
    guest = await site.running()
    for name, agent in [("other", AGENT), ("key", "payroll"), ("%00", AGENT), ("%ff", AGENT)]:
        with refused("secret-not-granted"):
            await guest.secret(name, agent)


async def test_a_granted_secret_with_no_value(site, guest):
    await site.broker.delete_secret(AGENT, "key")
    await turned_away(guest, guest.evidence(), "secret-not-set", "secret set triage/key")


@pytest.mark.parametrize(
    ("change", "code"),
    [({"version": "0.1.1"}, "protocol-version"), ({"tee": "sample"}, "unsupported-tee")],
)
async def test_another_protocol(site, change, code):
    with refused(code):
        await site.guest().ask(kbs.AUTH_PATH, HELLO | change)


async def test_damaged_evidence_is_refused_and_never_crashes(site, guest, caplog):
    chance = random.Random(2)
    for _ in range(40):
        await guest.challenge()
        tpm = guest.tpm_evidence()
        field = chance.choice(["message", "signature"])
        tpm["tpm_quote"][field] = tpm["tpm_quote"][field][: 4 * chance.randrange(20)]
        body = bytearray(json.dumps(guest.evidence(tpm=tpm)).encode())
        for _ in range(chance.randrange(3)):
            body[chance.randrange(len(body))] = chance.choice(b'AQ0"\\{[\xff\0')
        with pytest.raises(Refused):
            await guest.submit(bytes(body))
    assert not caplog.records


async def test_a_scratch_broker_takes_values_by_job_and_leaves_its_folder_alone(
    sqlite_folder, machine
):
    class ByJob:
        def __init__(self):
            self.asked = []

        async def version(self, agent, name, job):
            self.asked.append(job)
            if job == down:
                raise Unavailable("The source is down.")
            return 7

        async def read(self, agent, name, job):
            return SecretValue(7, f"{agent}/{name} for {job}".encode())

    before, source = {path.name: path.read_bytes() for path in sqlite_folder.iterdir()}, ByJob()
    async with (
        open_broker(sqlite_folder, scratch=True, secrets=source) as broker,
        serve(broker, ("127.0.0.1", 0)) as server,
    ):
        a, b, no, down = [(await broker.create_job("triage")).id for _ in range(4)]
        guests = [Guest(server.address, broker.identity, machine, job=job) for job in (a, b)]
        assert await asyncio.gather(*(guest.attest() for guest in guests)) == [{"key": 7}] * 2
        assert [await guest.secret() for guest in guests] == [
            f"triage/key for {a}".encode(),
            f"triage/key for {b}".encode(),
        ]
        with refused("missing-tpm"):
            await Guest(server.address, broker.identity, machine, job=no).attest(tpm=False)
        with pytest.raises(HttpError, match="503"):
            await Guest(server.address, broker.identity, machine, job=down).attest()
    assert sorted(source.asked) == sorted([a, b, down])
    assert {path.name: path.read_bytes() for path in sqlite_folder.iterdir()} == before
