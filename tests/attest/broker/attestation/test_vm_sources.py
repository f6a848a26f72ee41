"""The runner's own sources of evidence, judged by a real broker. The vTPM is a real swtpm."""

import asyncio
import base64
import hashlib
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from attest.azure.hcl import parse_hcl_report
from attest.base.net.urls import parse_url
from attest.errors import Unavailable
from attest.evidence.runner import BUNDLE_PCR
from attest.evidence.vm import TdxEvidence
from attest.wire.encoding import b64url, canonical_json
from enclave.host.identity import Enrolment, HostRecord
from enclave.host.quotes import Subject
from enclave.host.vm import open_hardware
from enclave.host.vm.azure import AzureVm
from enclave.host.vm.certificates import fetch_vcek
from enclave.host.vm.paravisor import paravisor_of, provision
from enclave.host.vm.tsm import REPORTS, RTMR3
from enclave.host.vm.vtpm import Vtpm
from sim.azure.paravisor import tdx_hcl_report
from sim.azure.vtpm import create_ak, store_report
from sim.tdx.domain import TrustDomain
from sim.tpm.software import SoftwareTpm
from tests.attest.broker.attestation import kernel
from tests.attest.broker.attestation.cloud import OTHER_BUNDLE, ROOM
from tests.attest.broker.harness import refused
from tests.vms import AMD_TERMS, BUNDLE, amd

pytestmark = pytest.mark.slow

UNBOOTED = {f"vtpm_pcr{index}": "00" * 32 for index in (2, 4, 9)}
PCR_RESET = 0x13D


def as_vm(hardware, terms=None, subject=BUNDLE.hex()):  # noqa: B008
    """In the form that `Cloud` takes. Its guests ask for evidence without awaiting it."""

    def evidence(report_data):
        with ThreadPoolExecutor(1) as pool:
            quoting = hardware.quote(report_data, Subject(subject))
            return pool.submit(asyncio.run, quoting).result()["quote"]

    return SimpleNamespace(tee=hardware.tee, terms=terms, evidence=evidence)


@asynccontextmanager
async def serving(*routes):
    application = web.Application()
    application.add_routes(routes)
    await (runner := web.AppRunner(application)).setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@pytest.fixture
def azure(cloud, tmp_path):
    """Starts the vTPM of a new simulated VM, as a host that has enrolled does."""
    enrolment = Enrolment(tmp_path, cloud.broker.identity)
    enrolment.save(HostRecord(name="", chip=cloud.chip.to_json().decode()))

    def boot(firmware=b"OVMF", metadata=None):
        (path := tmp_path / "firmware").write_bytes(firmware)
        vek = provision(tmp_path / "state", enrolment, path)
        tpm = tpms.enter_context(SoftwareTpm(tmp_path / "state"))
        hardware = AzureVm(Vtpm(tpm.exchange), metadata)
        hardware.vek = b"" if metadata else vek
        return hardware, tpm, UNBOOTED | AMD_TERMS | {"paravisor": paravisor_of(path)}

    with ExitStack() as tpms:
        yield boot


async def test_a_vtpm_attests_one_bundle_its_rooms_and_the_runners_key(cloud, azure):
    hardware, _, terms = azure()
    with refused("bundle-not-measured", "fixed no bundle"):
        await hardware.quote(bytes(64), Subject(BUNDLE.hex()))
    hardware.fix_bundle(BUNDLE)
    with refused("bundle-not-measured", "already"):
        hardware.fix_bundle(OTHER_BUNDLE)
    hardware.service_key = key = {"kty": "EC", "x": "1"}
    await cloud.allow(vm := as_vm(hardware, terms), rooms=ROOM)
    guest = await cloud.releases_to(vm)
    assert await cloud.service_key_of(guest) == hashlib.sha256(canonical_json(key)).hexdigest()
    assert (await guest.voucher(as_vm(hardware, subject=ROOM)))["measurement"] == ROOM


async def test_root_can_neither_reset_the_bundles_pcr_nor_extend_it_again(cloud, azure):
    hardware, tpm, terms = azure()
    await cloud.allow(as_vm(hardware, terms))
    hardware.fix_bundle(OTHER_BUNDLE)
    await cloud.refuses(as_vm(hardware, subject=OTHER_BUNDLE.hex()), "measurement-mismatch")
    with pytest.raises(Unavailable, match="0x907"):  # TPM_RC_LOCALITY
        tpm.command(PCR_RESET, b"", BUNDLE_PCR)
    with refused("bundle-not-measured", "extended before"):  # a second runner, in the same boot
        AzureVm(Vtpm(tpm.exchange)).fix_bundle(BUNDLE)
    hardware._bundle = BUNDLE
    await cloud.refuses(as_vm(hardware), "bundle-not-measured", "PCR 15")


async def test_no_secret_for_a_home_made_paravisor_or_another_vms_vtpm(cloud, azure):
    (genuine, _, terms), (home_made, *_) = azure(), azure(b"home-made")
    await cloud.allow(as_vm(genuine, terms))
    home_made.fix_bundle(BUNDLE)
    await cloud.refuses(as_vm(home_made), "paravisor-mismatch", terms["paravisor"])
    home_made._hcl_report = genuine._hcl_report
    await cloud.refuses(as_vm(home_made), "tpm-signature")


async def test_a_host_with_no_chip_or_a_tpm_with_no_report_is_told_so(cloud, tmp_path):
    with refused("host-not-enrolled", "no simulated SEV-SNP chip"):
        provision(tmp_path / "state", Enrolment(tmp_path, cloud.broker.identity), tmp_path)
    with SoftwareTpm(tmp_path / "plain", persist=True) as tpm:
        with pytest.raises(Unavailable, match="could not read its index 0x1400001"):
            AzureVm(Vtpm(tpm.exchange))
        store_report(tpm, b"HCLA" + b"\1" * 1300)
        with pytest.raises(Unavailable, match="neither SEV-SNP nor TDX"):
            AzureVm(Vtpm(tpm.exchange))


async def test_the_metadata_service_supplies_a_vcek_once(cloud, azure):
    replies = [{"vcekCert": ssl.DER_cert_to_PEM_cert(cloud.chip.vek), "tcbm": "DB18000000000004"}]
    replies += [[], {"vcekCert": 1}, {"vcekCert": "?"}]

    async def certification(request):
        assert request.headers["Metadata"] == "true"
        return web.json_response(replies.pop())

    async with serving(web.get("/metadata/THIM/amd/certification", certification)) as url:
        hardware, _, terms = azure(metadata=parse_url(url, "", schemes=("http",)))
        hardware.fix_bundle(BUNDLE)
        for _ in range(3):
            with pytest.raises(Unavailable, match="no certificate for this chip: its reply cannot"):
                await hardware.quote(bytes(64), Subject(BUNDLE.hex()))
        await hardware.quote(bytes(64), Subject(BUNDLE.hex()))
    await cloud.allow(vm := as_vm(hardware, terms))
    await cloud.releases_to(vm)


async def test_the_metadata_service_turns_a_td_report_into_a_quote(cloud, tmp_path):
    domain, statuses = TrustDomain(cloud.platform, b"\7" * 48), [200, 503]

    async def tdquote(request):
        sent = base64.urlsafe_b64decode((await request.json())["report"] + "==")
        assert sent == parse_hcl_report(report).hardware_report[:1024]
        return web.json_response({"quote": b64url(quote)}, status=statuses.pop())

    with SoftwareTpm(tmp_path / "vtpm", persist=True) as tpm:
        report, quote = tdx_hcl_report(create_ak(tpm), domain.quote)
        store_report(tpm, report)
        async with serving(web.post("/acc/tdquote", tdquote)) as url:
            hardware = AzureVm(Vtpm(tpm.exchange), parse_url(url, "", schemes=("http",)))
            hardware.fix_bundle(BUNDLE)
            with pytest.raises(Unavailable, match="no TD quote: it answered HTTP 503"):
                await hardware.quote(bytes(64), Subject(BUNDLE.hex()))
            await hardware.quote(bytes(64), Subject(BUNDLE.hex()))
        await cloud.allow(vm := as_vm(hardware, UNBOOTED | {"paravisor": "07" * 48}))
        await cloud.releases_to(vm)


async def test_snp_takes_its_certificate_from_the_kernel_or_else_from_amd(cloud, tmp_path):
    await cloud.allow(vm := cloud.boot("snp"))
    table = {kernel.ASK: amd().issuer.der, kernel.VLEK: b"unused", kernel.VCEK: cloud.chip.vek}
    root = kernel.snp_kernel(tmp_path / "with", vm, kernel.certificate_table(table))
    (hardware := open_hardware(root)).fix_bundle(BUNDLE)
    await cloud.releases_to(as_vm(hardware))
    assert (hardware.uncertified_report(), root.requests) == (b"", {})

    replies = [cloud.chip.vek, b"<html>a proxy's page</html>"]

    async def vcek(request):
        assert (request.match_info["chip"], request.query["snpSPL"]) == (vm.ppid, "23")
        return web.Response(body=replies.pop())

    (hardware := open_hardware(kernel.snp_kernel(tmp_path / "without", vm))).fix_bundle(BUNDLE)
    async with serving(web.get("/vcek/v1/Genoa/{chip}", vcek)) as url:
        with pytest.raises(Unavailable, match=r"save it as .*\.der"):
            await fetch_vcek(hardware.uncertified_report(), tmp_path, None, url)
        for _ in range(2):
            hardware.vek = await fetch_vcek(hardware.uncertified_report(), tmp_path, None, url)
    await cloud.releases_to(as_vm(hardware))


async def test_snp_gives_no_evidence_for_a_bundle_that_host_data_does_not_name(cloud, tmp_path):
    hardware = open_hardware(kernel.snp_kernel(tmp_path, cloud.boot("snp")))
    with refused("bundle-not-measured", f"launched for the bundle {BUNDLE.hex()}"):
        hardware.fix_bundle(OTHER_BUNDLE)
    with refused("bundle-not-measured"):
        await hardware.quote(bytes(64), Subject(BUNDLE.hex()))


@pytest.mark.parametrize("padding", [b"\xff", b"\0"])
async def test_tdx_extends_rtmr3_once_and_sends_the_log_without_padding(cloud, tmp_path, padding):
    await cloud.allow(booted := cloud.boot("tdx", bundle=None))
    root = kernel.tdx_kernel(tmp_path, booted.domain, padding)
    (hardware := open_hardware(root)).fix_bundle(BUNDLE)
    await cloud.releases_to(vm := as_vm(hardware))
    assert TdxEvidence.from_bytes(vm.evidence(bytes(64))).ccel == booted.domain.ccel
    with refused("bundle-not-measured", "extended before"):
        open_hardware(root).fix_bundle(BUNDLE)
    await cloud.refuses(vm, "bundle-not-measured", "RTMR3")


async def test_a_host_that_breaks_the_processors_driver_gets_no_tpm_in_its_place(cloud, tmp_path):
    snp = kernel.snp_kernel(tmp_path / "snp", cloud.boot("snp"))
    shutil.rmtree(tmp_path / "snp" / REPORTS)
    with pytest.raises(Unavailable, match="hardware gave no evidence"):
        open_hardware(snp)
    tdx = kernel.tdx_kernel(tmp_path / "tdx", cloud.boot("tdx").domain)
    (tmp_path / "tdx" / RTMR3).unlink()
    with pytest.raises(Unavailable, match=r"Linux 6\.16"):
        open_hardware(tdx)
    (tmp_path / "tdx/proc/cpuinfo").write_text("flags : fpu")
    with pytest.raises(Unavailable, match="no source of evidence"):
        open_hardware(tdx)
