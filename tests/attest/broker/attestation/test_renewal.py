"""What a hijacked agent might try at a renewal, and what a lease is worth between renewals."""

import os

import pytest

from attest.broker import appraisal, audit, open_broker, serve
from attest.sgx import QuoteVerifier
from enclave.host.simulation import load_vendor
from enclave.testing import extend_pcr
from tests.attest.broker.harness import (
    AGENT,
    MEASUREMENT,
    OTHER_MEASUREMENT,
    VALUE,
    Guest,
    grant,
    refused,
)
from tests.postgres import sql

BOTH = (MEASUREMENT, OTHER_MEASUREMENT)  # so that `allow` adds a grant, and replaces none


async def test_a_twin_that_quotes_the_leases_key_can_neither_take_it_nor_end_it(site):
    holder = await site.running()
    await holder.attest()
    overheard = holder.proof()
    for proof in ({}, {"proof": None}, {"proof": overheard}, {"proof": "a.b.c"}):
        twin = site.guest(lease=holder.lease["id"], **proof)
        twin.pubkey = holder.pubkey
        with refused("not-lease-holder", "not signed"):
            await twin.attest()
    assert await holder.secret() == VALUE


async def test_asking_for_less_sheds_no_condition(site):
    await site.broker.set_secret(AGENT, "root", b"x")
    await site.broker.allow(grant(measurements=BOTH, secrets=("root",)))
    guest = site.guest(secrets=["root"])
    await guest.attest()
    guest.claims["secrets"] = []
    await guest.attest()
    await site.broker.allow(grant(), only=True)
    with refused("secret-not-granted", "root"):
        await guest.attest()


async def test_a_second_renewal_does_not_launder_a_changed_pcr(site):
    await site.broker.allow(grant(steady_pcrs=()))
    await site.broker.allow(grant(measurements=BOTH, audiences=("vault",)))
    guest = await site.running()
    await guest.token_for("vault")
    extend_pcr(site.machine.tcti, 4, os.urandom(32))
    for _ in range(2):
        await guest.attest()
        with refused("audience-not-granted"):
            await guest.token_for("vault")


async def test_a_revoked_host_cannot_borrow_an_unpaired_tpm(site, unenrolled):
    await unenrolled.enrol(site.server.url, await site.broker.join_token(), ppid=None)
    await site.broker.revoke("host", "node-1")
    await site.guest(unenrolled).attest()
    with refused("host-revoked", "node-1"):
        await site.guest(unenrolled).attest(platform=site.machine.platform)


@pytest.mark.parametrize("code", ["tcb-status", "revoked-platform"])
async def test_new_collateral_shuts_every_door_with_no_renewal(site, code, monkeypatch):
    await site.broker.allow(grant(audiences=("vault",)))
    guest = await site.running()
    revoked = {"revoked": [site.machine.platform]}
    fault = {"tcb_status": "OutOfDate"} if code == "tcb-status" else revoked
    async with open_broker(site.folder) as owner:
        worse = load_vendor(site.folder).collateral(evaluation=2, **fault)
        await owner.import_collateral(worse.to_json())
        await owner.tidy()
        assert [lease.state for lease in await owner.leases()] == [code]

    honest, calls = QuoteVerifier.verify, []
    monkeypatch.setattr(QuoteVerifier, "verify", lambda *a, **k: calls.append(1) or honest(*a, **k))
    for attempt in (guest.secret, lambda: guest.token_for("vault")):
        assert (await guest.standing())["code"] == code
        with refused(code):
            await attempt()
    assert len(calls) == (2 if code == "tcb-status" else 1)  # once under each edition


async def test_a_forged_quote_does_not_condemn_the_platform_that_it_names(site):
    guest, forger = await site.running(), site.guest()
    forged = site.machine.platform.from_json(site.machine.platform.to_json())
    vars(forged)["_key"] = forger.key
    with refused("bad-signature"):
        await forger.attest(platform=forged)
    assert (await guest.standing())["live"] is True


async def test_a_sample_is_kept_only_while_a_lease_needs_it(site, monkeypatch):
    monkeypatch.setattr(appraisal, "MAX_VERDICTS", 0)  # so that each answer comes from the store
    guest, _ = await site.running(), await site.running()
    assert (await guest.standing())["live"] is True
    for site.clock.ahead, kept in [(0, 1), (5000, 0)]:
        await site.broker.tidy()
        assert sql(site.folder, "SELECT COUNT(*) FROM samples") == [(kept,)]


async def test_unknown_code_on_a_genuine_platform_cannot_fill_the_log(folder, machine, monkeypatch):
    monkeypatch.setattr(audit, "RECORDS_BURST", 2)
    monkeypatch.setattr(audit, "RECORDS_PER_SECOND", 0)
    async with open_broker(folder) as broker, serve(broker, ("127.0.0.1", 0)) as server:
        guest = Guest(server.address, broker.identity, machine)
        for _ in range(5):
            with refused("measurement-mismatch"):
                await guest.attest(measurement=OTHER_MEASUREMENT)
        with refused("missing-tpm"):
            await guest.attest(tpm=False)
        await broker.tidy()
        records = [entry.fields for entry in await broker.audit_page()]
    codes = [record["refusal"]["code"] for record in records if "refusal" in record]
    assert codes == ["measurement-mismatch", "measurement-mismatch", "missing-tpm", "flood"]
    assert records[-1]["details"]["codes"] == {"measurement-mismatch": 3}
