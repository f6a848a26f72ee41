"""AMD's collateral in a cache, with a stand-in for its key service."""

import asyncio
from datetime import timedelta

import pytest

from attest.collateral.amd import AmdCache
from attest.collateral.archive import read_amd_archive, read_archive
from attest.collateral.cache import REFRESH_EVERY, RETRY_AFTER, Source
from attest.collateral.service import KeyService
from attest.errors import BadInput, Unavailable
from attest.snp import AMD_ROOT, AmdFamily, parse_report, verify_report
from attest.snp.tee import ClaimedChip
from tests.attest.broker.harness import refused
from tests.attest.sgx.support import NOW
from tests.attest.sgx.test_collateral_cache import MemoryStorage
from tests.attest.snp.support import Case, Kds
from tests.vms import amd

GENOA = AmdFamily("Genoa", "vcek")


@pytest.fixture
async def kds():
    async with Kds() as service:
        yield service


@pytest.fixture(scope="module")
def claim():
    return ClaimedChip.of(amd().make_chip().vek)


def cache_of(kds=None, storage=None, root=None):
    return AmdCache(storage or MemoryStorage(), root or amd().root, Source(kds and kds.url), None)


@pytest.mark.parametrize(
    ("name", "routes"),
    [("turin-v5-vcek-oak", "/vcek/v1/Turin"), ("milan-v3-vlek-vmpl1-trustee", "/vlek/v1/Milan")],
)
async def test_real_collateral_is_fetched_once_for_a_crowd(vectors, kds, name, routes):
    case, cache = Case(vectors / "snp" / name), cache_of(kds, root=AMD_ROOT)
    kds.files = {f"{routes}/cert_chain": case.read("chain.pem"), f"{routes}/crl": case.amd.crl}
    claim = ClaimedChip.of(case.read("vek.der"))
    [collateral] = set(await asyncio.gather(*(cache.get(claim, case.at) for _ in range(5))))
    assert verify_report(case.read("report.bin"), case.read("vek.der"), collateral, at=case.at)
    assert kds.requests == list(kds.files)


async def test_a_host_can_fetch_the_vcek_that_its_report_needs(vectors, kds):
    case = Case(vectors / "snp" / "turin-v5-vcek-oak")
    route = "/vcek/v1/Turin/3b42092f69c656d3?fmcSPL=0&blSPL=1&teeSPL=0&snpSPL=2&ucodeSPL=71"
    kds.files[route], service = case.read("vek.der"), KeyService(f"{kds.url}/vcek/v1/")
    assert await service.fetch_vcek(parse_report(case.read("report.bin"))) == case.read("vek.der")
    hidden = Case(vectors / "snp" / "milan-v3-vlek-vmpl1-trustee").read("report.bin")
    with pytest.raises(BadInput, match="does not name a VCEK"):
        await service.fetch_vcek(parse_report(hidden))


async def test_it_is_refreshed_and_outlasts_an_outage_until_it_expires(kds, claim):
    storage, week = MemoryStorage(), timedelta(days=7)
    cache = cache_of(kds, storage)
    kds.serve(amd().collateral(at=NOW, lifetime=week), amd().root)
    kds.status = 429
    with pytest.raises(Unavailable, match="HTTP 429"):
        await cache.get(claim, NOW)
    kds.status = 200
    with pytest.raises(Unavailable, match="HTTP 429"):  # it does not ask again so soon
        await cache.get(claim, NOW)
    await cache.get(claim, NOW + RETRY_AFTER)

    kds.serve(later := amd().collateral(at=NOW, lifetime=week, number=2), amd().root)
    assert await cache.refresh(NOW + RETRY_AFTER + REFRESH_EVERY) == []
    kds.status, restarted = 503, cache_of(kds, storage)
    assert await restarted.get(claim, NOW + week / 2) == later
    with refused("collateral-expired", "HTTP 503"):
        await restarted.get(claim, NOW + week)


async def test_nothing_older_replaces_a_revocation(kds):
    cache, before = cache_of(kds), amd().collateral(at=NOW)
    await cache.add(amd().collateral(at=NOW, number=2, revoked=[amd().issuer]), NOW)
    with refused("collateral-rollback"):
        await cache.add(before, NOW)
    kds.serve(before, amd().root)
    with refused("collateral-rollback"):
        await cache.fetch(GENOA, NOW)
    assert [held.evaluation for held in await cache.held()] == [2]


async def test_the_service_is_not_believed(kds):
    kds.serve(amd().collateral(at=NOW), amd().root)
    with refused("untrusted-root"):
        await cache_of(kds, root=AMD_ROOT).fetch(GENOA, NOW)
    kds.files |= {route.replace("vcek", "vlek"): body for route, body in kds.files.items()}
    with refused("bad-collateral", "the service sent"):
        await cache_of(kds).fetch(AmdFamily("Genoa", "vlek"), NOW)
    for answer, words in [(b"<html>Sign in</html>", "unusable answer"), (bytes(200_000), "limit")]:
        kds.files["/vcek/v1/Genoa/cert_chain"] = answer
        with pytest.raises(Unavailable, match=words):
            await cache_of(kds).fetch(GENOA, NOW)


async def test_it_crosses_an_air_gap(claim):
    connected, isolated, collateral = cache_of(), cache_of(), amd().collateral(at=NOW)
    with refused("no-collateral", "Genoa (VCEK)"):
        await isolated.get(claim, NOW)
    await connected.add(collateral, NOW)
    [carried] = read_amd_archive(archive := await connected.export(NOW))
    await isolated.add(carried, NOW)
    assert (await isolated.get(claim, NOW), read_archive(archive)) == (collateral, [])
