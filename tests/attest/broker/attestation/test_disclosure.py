"""A caller that is not enrolled hears nothing of the policy. The audit log has it all."""

from datetime import UTC, datetime

import pytest
from aiohttp import web

from attest.broker import audit, open_broker, serve
from attest.collateral.cache import Source
from attest.errors import Refused
from enclave.host.simulation import load_vendor
from tests.attest.broker.harness import (
    AGENT,
    MEASUREMENT,
    OTHER_MEASUREMENT,
    Guest,
    HttpError,
    grant,
    refused,
)
from tests.attest.sgx.pccs import Pccs

CANARY = "c4" * 32
NO_TPM = {"tpm": False}


async def heard(attempt):
    with pytest.raises(Refused) as caught:
        await attempt
    return caught.value


async def last_cause(site):
    return (await site.records())[-1]["refusal"]["cause"]


@pytest.mark.parametrize(
    ("terms", "code", "secret"),
    [
        ({"measurements": (CANARY,)}, "measurement-mismatch", CANARY),
        ({"mrsigner": CANARY, "product": 1, "min_svn": 1}, "measurement-mismatch", CANARY),
        ({"ppids": (CANARY[:32],)}, "platform-not-allowed", CANARY[:32]),
        ({"tcb": ("OutOfDate",), "advisories": ("INTEL-SA-C4",)}, "tcb-status", "INTEL-SA-C4"),
        ({"expires": datetime(2001, 2, 3, tzinfo=UTC)}, "grant-expired", "2001-02-03"),
        ({"max_leases": 0, **NO_TPM}, "too-many-leases", "cap is 0"),
    ],
)
@pytest.mark.parametrize("shows", ["no TPM", "a strange TPM", "a TPM that awaits approval"])
async def test_an_unenrolled_host_learns_no_value_of_the_policy(
    site, unenrolled, terms, code, secret, shows
):
    await site.broker.allow(grant(**terms), only=True, override=["all"])
    if shows == "a TPM that awaits approval":
        await unenrolled.enrol(site.server.url, await site.broker.join_token(), ek_certificate=None)
    refusal = await heard(site.guest(unenrolled).attest(tpm=shows != "no TPM"))
    assert refusal.code == code
    assert secret not in str(refusal)
    assert secret in await last_cause(site)
    assert secret in str(await heard(site.running()))  # an enrolled host


async def test_an_unenrolled_host_hears_what_it_presented(site):
    with refused("measurement-mismatch", OTHER_MEASUREMENT, "enclave broker allow"):
        await site.running(tpm=False, measurement=OTHER_MEASUREMENT)


@pytest.mark.parametrize("terms", [{"hosts": (CANARY,)}, {"pcrs": {7: (CANARY,)}}])
async def test_a_lease_shows_no_value_to_whoever_knows_its_id(site, terms):
    guest = await site.running()
    await site.broker.allow(grant(**terms))
    assert CANARY not in str(await guest.standing())
    assert CANARY not in str(await heard(guest.secret()))
    assert CANARY in await last_cause(site)
    assert CANARY in str(await heard(guest.attest()))
    standing = await guest.standing()
    assert (standing["live"], CANARY in standing["detail"]) == (False, False)


async def test_an_unenrolled_host_learns_no_jobs_code_no_hosts_name_and_no_reason(site):
    job = await site.broker.create_job(AGENT)
    refusal = await heard(site.guest(job=job.id).attest(tpm=False, measurement=OTHER_MEASUREMENT))
    assert (refusal.code, MEASUREMENT in str(refusal)) == ("job-mismatch", False)
    assert MEASUREMENT in await last_cause(site)
    for kind, subject in [("host", "node-1"), ("measurement", MEASUREMENT)]:
        await site.broker.revoke(kind, subject, CANARY)
        refusal = await heard(site.running(tpm=False))
        assert refusal.code == f"{kind}-revoked"
        assert [word for word in ("node-1", CANARY) if word in str(refusal)] == []
        assert CANARY in await last_cause(site)


async def test_an_unenrolled_host_does_not_learn_where_collateral_comes_from(site, caplog):
    async def down(_request):
        return web.Response(status=503)

    pccs, vendor = Pccs(), load_vendor(site.folder)
    pccs.fault = down
    await pccs.start()
    try:
        await site.broker.set_collateral_source(Source(pccs.url))
        with pytest.raises(HttpError, match="no current collateral") as outage:
            await site.running(tpm=False, platform=vendor.make_platform(fmspc="00aa00000000"))
        site.clock.ahead = 11 * 366 * 86400
        expired = await heard(site.running(tpm=False))
    finally:
        await pccs.stop()
    assert expired.code == "collateral-expired"
    assert pccs.url not in f"{outage.value}{expired}"
    assert pccs.url in caplog.text
    assert pccs.url in await last_cause(site)


async def test_an_unenrolled_host_with_the_bundle_cannot_fill_the_log(folder, machine, monkeypatch):
    monkeypatch.setattr(audit, "RECORDS_BURST", 2)
    monkeypatch.setattr(audit, "RECORDS_PER_SECOND", 0)
    async with open_broker(folder) as broker, serve(broker, ("127.0.0.1", 0)) as server:
        holder, guest = (Guest(server.address, broker.identity, machine) for _ in range(2))
        await holder.attest()
        for _ in range(5):
            await heard(guest.attest(tpm=False))
        for _ in range(2):
            await heard(holder.attest(tpm=False))
        await broker.tidy()
        records = [entry.fields for entry in await broker.audit_page()]
    codes = [record["refusal"]["code"] for record in records if "refusal" in record]
    assert codes == ["missing-tpm", "missing-tpm", "host-changed", "flood"]
