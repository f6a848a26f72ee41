"""Fetching, refreshing, outages, air gaps and roll-back."""

import asyncio
import os
import ssl
from datetime import timedelta

import pytest
from aiohttp import web
from msgspec.structs import replace

from attest.base.certificates import Credential, server_extensions
from attest.collateral import INTEL_PCS, CollateralCache, read_archive, service
from attest.collateral.cache import REFRESH_EVERY, RETRY_AFTER
from attest.errors import BadInput, Refused, Unavailable
from attest.sgx import ANY_TCB, Family, parse_quote, verify_quote
from sim.sgx.vendor import Vendor
from tests.attest.sgx.pccs import Pccs
from tests.attest.sgx.support import NOW, REAL_SGX, REAL_TDX, quote_of, refusal

DAY = timedelta(days=1)
MONTH = 30 * DAY
OTHER_FMSPC = "53494d000001"


class MemoryStorage:
    def __init__(self):
        self.entries = {}

    async def get(self, key):
        await asyncio.sleep(0)  # a real store lets other tasks run
        return self.entries.get(key)

    async def put(self, key, value, seen):
        await asyncio.sleep(0)
        if unchanged := seen == self.entries:
            self.entries[key] = value
        return unchanged

    async def list(self):
        return list(self.entries)


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def pccs(vendor):
    pccs = Pccs()
    pccs.serve(vendor.collateral(at=NOW, lifetime=MONTH), vendor.root)
    await pccs.start()
    yield pccs
    await pccs.stop()


@pytest.fixture
def storage():
    return MemoryStorage()


@pytest.fixture
def online(storage, vendor, pccs):
    return CollateralCache(storage, root=vendor.root, service_url=pccs.url)


@pytest.fixture
def offline(storage, vendor):
    return CollateralCache(storage, root=vendor.root)


@pytest.fixture
def claim(platform):
    return parse_quote(quote_of(platform))


def answering(**response):
    async def handler(request):
        return web.Response(**response)

    return handler


async def refused(awaitable):
    with pytest.raises(Refused) as caught:
        await awaitable
    return caught.value


async def test_real_collateral_comes_through_the_api_intact(cases, pccs):
    real = [case for case in cases.values() if case.expected["verdict"] == "accept"]
    assert {case.expected["tee"] for case in real} == {"sgx", "tdx"}
    cache = CollateralCache(MemoryStorage(), service_url=pccs.url)
    for case in sorted(real, key=lambda case: case.at):
        pccs.serve(case.collateral)
        fetched = await service.CollateralService(pccs.url).fetch(pccs.family)
        assert fetched == case.collateral
        held = await cache.get(parse_quote(case.quote), case.at)
        verified = verify_quote(case.quote, held, at=case.at, accept_tcb=ANY_TCB)
        assert verified.tcb_status == case.expected["tcb_status"]


async def test_a_crowd_costs_one_fetch_and_a_restart_none(online, pccs, claim, storage, vendor):
    answers = await asyncio.gather(*(online.get(claim, NOW) for _ in range(20)))
    restarted = CollateralCache(storage, root=vendor.root, service_url=pccs.url)
    assert {*answers, await restarted.get(claim, NOW + DAY)} == {pccs.collateral}
    assert len(pccs.requests) == 4


async def test_a_quote_under_another_root_causes_no_request(online, pccs):
    foreign = parse_quote(quote_of(Vendor.create().make_platform(fmspc=OTHER_FMSPC)))
    assert (await refused(online.get(foreign, NOW))).code == "untrusted-root"
    assert not pccs.requests


async def test_refresh_brings_a_revocation_long_before_expiry(
    online, pccs, claim, vendor, platform
):
    first = await online.get(claim, NOW)
    pccs.serve(vendor.collateral(at=NOW + REFRESH_EVERY, revoked=[platform]), vendor.root)
    assert await online.refresh(NOW + REFRESH_EVERY / 2) == []
    assert await online.get(claim, NOW) == first

    later = NOW + REFRESH_EVERY
    assert await online.refresh(later) == []
    fresh = await online.get(claim, later)
    verdict = refusal(verify_quote, quote_of(platform), fresh, at=later, root=vendor.root)
    assert verdict.code == "revoked-platform"


async def test_refresh_comes_before_an_expiry_that_is_near(online, pccs, claim, vendor):
    hour = timedelta(hours=1)
    await online.get(claim, NOW + MONTH - 2 * hour)
    pccs.serve(vendor.collateral(at=NOW + MONTH - hour, lifetime=MONTH), vendor.root)
    await online.refresh(NOW + MONTH - hour)
    assert [held.expires for held in await online.held()] == [NOW + 2 * MONTH - hour]


async def test_an_outage_is_ridden_out_until_expiry_then_refused(online, pccs, claim, vendor):
    first = await online.get(claim, NOW)
    pccs.fault = answering(status=503)
    [problem] = await online.refresh(NOW + DAY)
    assert "HTTP 503" in problem.cause
    assert await online.get(claim, NOW + MONTH - timedelta(seconds=1)) == first

    asked = len(pccs.requests)
    for _ in range(5):
        expired = await refused(online.get(claim, NOW + MONTH))
        assert expired.code == "collateral-expired"
        assert "HTTP 503" in expired.cause
    assert len(pccs.requests) == asked + 1

    pccs.fault = None
    pccs.serve(vendor.collateral(at=NOW + MONTH), vendor.root)
    assert await online.get(claim, NOW + MONTH + RETRY_AFTER) == pccs.collateral


@pytest.mark.parametrize(
    ("response", "words"),
    [
        ({"status": 404}, "HTTP 404"),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, "HTTP 302"),
        ({"text": "<html>Sign in</html>"}, "unusable answer"),
        ({"text": "{}"}, "tcbInfo or its signature is missing"),
        ({"text": '{"tcbInfo":{},"enclaveIdentity":{},"signature":""}'}, "header is missing"),
        ({"body": bytes(service.MAX_REPLY_BYTES + 1)}, "more than"),
    ],
)
async def test_a_broken_service_is_an_outage_with_a_cause(online, pccs, claim, response, words):
    pccs.fault = answering(**response)
    with pytest.raises(Unavailable, match=words):
        await online.get(claim, NOW)


async def test_a_silent_service_is_given_up_on(online, pccs, claim, monkeypatch):
    monkeypatch.setattr(service, "TIMEOUT_SECONDS", 0.05)
    pccs.fault = lambda request: asyncio.Event().wait()
    with pytest.raises(Unavailable, match="did not answer"):
        await online.get(claim, NOW)


async def test_a_lying_service_changes_nothing(online, pccs, claim, vendor):
    pccs.serve(vendor.collateral(at=NOW, evaluation=5), vendor.root)
    first = await online.get(claim, NOW)
    for day, (code, lie) in enumerate(
        [
            ("untrusted-root", Vendor.create().collateral(at=NOW, evaluation=9)),
            ("bad-collateral", replace(first, tcb_info=first.tcb_info.replace(":5}", ":9}"))),
            ("bad-collateral", vendor.collateral(at=NOW, evaluation=9, fmspc=OTHER_FMSPC)),
            ("collateral-rollback", vendor.collateral(at=NOW + DAY, evaluation=4)),
        ],
        start=1,
    ):
        pccs.collateral = lie
        assert [problem.code for problem in await online.refresh(NOW + day * DAY)] == [code]
        assert await online.get(claim, NOW + day * DAY) == first


async def test_tls_is_verified_and_the_api_key_is_sent_but_never_shown(vendor, claim, tmp_path):
    ca = Credential.create("PCCS CA", ca=True)
    leaf = Credential.create("PCCS", ca, extensions=server_extensions("127.0.0.1"))
    (tmp_path / "leaf.pem").write_text(leaf.to_pem())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "leaf.pem")
    pccs = Pccs()
    pccs.serve(vendor.collateral(at=NOW), vendor.root)
    await pccs.start(tls)
    options = {"root": vendor.root, "service_url": pccs.url, "api_key": "s3cret\n"}
    try:
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED") as caught:
            await CollateralCache(MemoryStorage(), **options).get(claim, NOW)
        assert "s3cret" not in str(caught.value)
        trusting = CollateralCache(MemoryStorage(), service_ca=ca.certificate_pem, **options)
        assert await trusting.get(claim, NOW) == pccs.collateral
        assert {r.headers["Ocp-Apim-Subscription-Key"] for r in pccs.requests} == {"s3cret"}
    finally:
        await pccs.stop()


def test_addresses_follow_the_api():
    family = Family("tdx", "b0c06f000000", "platform")
    assert service.CollateralService(f"{INTEL_PCS}/sgx/certification/v4/").urls(family) == (
        f"{INTEL_PCS}/tdx/certification/v4/tcb?fmspc=B0C06F000000",
        f"{INTEL_PCS}/tdx/certification/v4/qe/identity",
        f"{INTEL_PCS}/sgx/certification/v4/pckcrl?ca=platform&encoding=der",
        "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der",
    )
    urls = service.CollateralService(" HTTPS://PCCS.example:8081/ ").urls(family)
    assert all(url.startswith("https://pccs.example:8081/") for url in urls)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"service_url": "ftp://pccs.example"}, "must begin with https"),
        ({"service_url": "https://me:pw@pccs.example"}, "more than a host"),
        ({"service_url": "https://pccs.example:port"}, "no usable host"),
        ({"service_url": "https://pccs.example/sgx/certification/v3/"}, "version 4"),
        ({"service_url": "http://pccs.example", "api_key": "k"}, "in the clear"),
        ({"service_url": "https://pccs.example", "api_key": "a\nb"}, "characters"),
        ({"service_url": "https://pccs.example", "service_ca": "junk"}, "not a PEM"),
    ],
)
def test_bad_settings_are_refused_at_once(storage, options, words):
    with pytest.raises(BadInput, match=words):
        CollateralCache(storage, **options)


async def test_an_export_carries_real_collateral_across_an_air_gap(cases, pccs):
    connected = CollateralCache(MemoryStorage(), service_url=pccs.url)
    isolated = CollateralCache(MemoryStorage())
    pair = [cases[REAL_TDX], cases["sgx-00a067110000-configurationandswhardeningneeded-dcap-qvl"]]
    at = pair[0].at
    for case in pair:
        assert (await refused(isolated.get(parse_quote(case.quote), at))).code == "no-collateral"
        pccs.serve(case.collateral)
        await connected.fetch(pccs.family, at)
    for collateral in read_archive(await connected.export(at)):
        await isolated.add(collateral, at)
    for case in pair:
        assert await isolated.get(parse_quote(case.quote), at) == case.collateral
    assert read_archive(await connected.export(at + MONTH)) == []


async def test_an_import_must_be_authentic_and_current(offline, vendor, cases, storage):
    real = cases[REAL_SGX]
    for code, collateral, at in [
        ("untrusted-root", real.collateral, real.at),
        ("collateral-expired", vendor.collateral(at=NOW - MONTH, lifetime=DAY), NOW),
        ("collateral-not-yet-valid", vendor.collateral(at=NOW + DAY), NOW),
    ]:
        assert (await refused(offline.add(collateral, at))).code == code
    assert not storage.entries


async def test_no_roll_back_after_a_restart_or_even_after_expiry(offline, storage, vendor):
    await offline.add(vendor.collateral(at=NOW, lifetime=DAY, evaluation=5), NOW)
    restarted = CollateralCache(storage, root=vendor.root)
    for fmspc in [{}, {"fmspc": OTHER_FMSPC}]:
        older = vendor.collateral(at=NOW + MONTH, evaluation=4, **fmspc)
        rollback = await refused(restarted.add(older, NOW + MONTH))
        assert rollback.code == "collateral-rollback"
        assert "evaluation 4, but evaluation 5" in rollback.cause


async def test_a_new_qe_identity_does_not_carry_an_old_tcb_info_in(offline, vendor):
    current = vendor.collateral(at=NOW, evaluation=5)
    old = vendor.collateral(at=NOW, evaluation=4, fmspc=OTHER_FMSPC)
    mixed = replace(current, tcb_info=old.tcb_info, tcb_info_signature=old.tcb_info_signature)
    await offline.add(current, NOW)
    rollback = await refused(offline.add(mixed, NOW))
    assert rollback.code == "collateral-rollback"
    assert "TCB info offered" in rollback.cause


async def test_an_export_of_two_evaluations_imports_and_imports_again(offline, vendor):
    await offline.add(vendor.collateral(at=NOW, evaluation=4, fmspc=OTHER_FMSPC), NOW)
    await offline.add(vendor.collateral(at=NOW, evaluation=5), NOW)
    isolated = CollateralCache(MemoryStorage(), root=vendor.root)
    for collateral in read_archive(await offline.export(NOW)) * 2:
        await isolated.add(collateral, NOW)
    assert await isolated.held() == await offline.held()


async def test_on_the_standard_track_an_early_evaluation_is_kept_fresh_but_never_advanced(
    storage, pccs, claim, vendor
):
    online = CollateralCache(storage, root=vendor.root, service_url=pccs.url, track="standard")
    await online.add(vendor.collateral(at=NOW, lifetime=DAY, evaluation=2), NOW)
    pccs.early = vendor.collateral(at=NOW + DAY, evaluation=2)
    assert await online.get(claim, NOW + DAY) == pccs.early

    pccs.early = vendor.collateral(at=NOW + 2 * DAY, evaluation=3)
    assert [problem.code for problem in await online.refresh(NOW + 2 * DAY)] == [
        "collateral-rollback"
    ]
    assert [held.evaluation for held in await online.held()] == [2]


async def test_an_old_crl_cannot_undo_a_revocation(offline, vendor, platform, claim):
    before = vendor.collateral(at=NOW - DAY)
    after = vendor.collateral(at=NOW, revoked=[platform])
    await offline.add(after, NOW)
    await offline.add(after, NOW)
    assert (await refused(offline.add(before, NOW))).code == "collateral-rollback"

    latest = vendor.collateral(at=NOW + DAY)
    await offline.add(replace(latest, pck_crl=before.pck_crl), NOW + DAY)
    assert await offline.get(claim, NOW + DAY) == replace(latest, pck_crl=after.pck_crl)


async def test_a_revocation_learnt_for_one_family_holds_for_all(offline, vendor, platform, claim):
    await offline.add(vendor.collateral(at=NOW - DAY), NOW)
    await offline.add(vendor.collateral(at=NOW, fmspc=OTHER_FMSPC, revoked=[platform]), NOW)
    held = await offline.get(claim, NOW)
    verdict = refusal(verify_quote, quote_of(platform), held, at=NOW, root=vendor.root)
    assert verdict.code == "revoked-platform"


async def test_racing_imports_end_at_the_newest(offline, vendor):
    editions = [vendor.collateral(at=NOW, evaluation=number) for number in (2, 9, 3, 8)]
    await asyncio.gather(*(offline.add(e, NOW) for e in editions), return_exceptions=True)
    assert [held.evaluation for held in await offline.held()] == [9]


async def test_a_revoked_signers_high_evaluation_does_not_block_its_successor(
    offline, vendor, claim
):
    honest = vendor.collateral(at=NOW - DAY)
    inflated = vendor.collateral(at=NOW, evaluation=999)
    stolen = replace(inflated, root_ca_crl=honest.root_ca_crl, pck_crl=honest.pck_crl)
    await offline.add(stolen, NOW)
    subject = vendor.tcb_signer.certificate.subject
    successor = Credential.create(
        subject, vendor.root_ca, not_before=NOW - DAY, not_after=NOW + MONTH
    )
    mended = vendor._replace(tcb_signer=successor).collateral(
        at=NOW, evaluation=2, revoked_signers=[vendor.tcb_signer]
    )
    await offline.add(mended, NOW)
    assert (await refused(offline.add(stolen, NOW))).code == "bad-collateral"
    assert await offline.get(claim, NOW) == mended


async def test_a_damaged_shelf_stops_everything(offline, storage, vendor, claim, collateral):
    await offline.add(collateral, NOW)
    [(key, value)] = storage.entries.items()
    storage.entries[key] = value.replace(b"OutOfDate", b"UpToDate")
    with pytest.raises(Unavailable, match="stored collateral"):
        await CollateralCache(storage, root=vendor.root).get(claim, NOW)
