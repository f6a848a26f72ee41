"""`enclave broker allow` for VMs: what it demands, and what it carries to the next grant."""

from unittest.mock import patch

import pytest

from attest.policy import parse_policy
from tests.attest.broker.attestation.cloud import AZURE, OTHER_BUNDLE, on
from tests.attest.broker.hardware import Commands
from tests.vms import ID_KEY, KINDS, MIN_TCB, TCB_WORDS, amd, exported

pytestmark = pytest.mark.slow

OWNERS_KEYS = ("paravisor", "mrtd", "rtmr0")  # no image determines these
AMD_WORDS = ["--product", "genoa", "--min-tcb", TCB_WORDS]


@pytest.fixture
def allow(hardware, capsys):
    async def run(*words, **more):
        return await Commands(hardware.site, capsys).allow(*words, tpm=False, **more)

    return run


def image_of(vm, folder):
    digests = {key: value for key, value in vm.boot.items() if key not in OWNERS_KEYS}
    return ["--vm", exported(folder, {vm.tee: digests})]


def everything(vm, folder):
    boot = [f"--boot={key}={vm.boot[key].upper()}" for key in OWNERS_KEYS if key in vm.boot]
    chip = AMD_WORDS if "snp" in vm.tee else []
    vtpm = ["--vm-setting", "vtpm_persisted=false"] if "azure" in vm.tee else []
    return ["--tee", vm.tee, *image_of(vm, folder), *boot, *chip, *vtpm, "--ppid", vm.ppid]


async def grants(cloud):
    return parse_policy(await cloud.broker.policy()).grants


@on(KINDS)
async def test_a_new_bundle_or_image_keeps_all_the_other_terms(hardware, allow, tee, tmp_path):
    vm = hardware.boot(tee)
    assert f"No {tee.upper()} platform" not in await allow(*everything(vm, tmp_path))
    await hardware.releases_to(vm)
    [first] = await grants(hardware)

    await allow(measurement=OTHER_BUNDLE.hex())
    await hardware.releases_to(hardware.boot(tee, bundle=OTHER_BUNDLE))
    second = (await grants(hardware))[1]
    assert (second.tee, second.terms, second.ppids) == (tee, first.terms, first.ppids)

    newer = hardware.boot(tee, kernel=b"newer")
    await hardware.refuses(newer, "image-mismatch")
    await allow(*image_of(newer, tmp_path), "--only")
    await hardware.releases_to(newer)
    await hardware.refuses(vm, "image-mismatch")
    [third] = await grants(hardware)
    kept = {key: value for key, value in first.terms.items() if key not in vm.boot}
    assert (third.terms.items() >= kept.items(), third.ppids) == (True, first.ppids)


@on(AZURE)
async def test_a_vtpm_that_the_host_stores_needs_a_waiver(hardware, allow, tee, tmp_path):
    await allow(*everything(hardware.boot(tee), tmp_path))
    with patch("sim.azure.paravisor.SETTINGS", {"tpm-persisted": True}):
        stored = hardware.boot(tee)
    for words in (["--drop", "vtpm_persisted"], ["--vm-setting", "vtpm_persisted=true"]):
        assert "--waive stored-vtpm" in await allow(*words, code=1)
    await hardware.refuses(stored, "vm-configuration", "vtpm_persisted is true")
    await allow("--drop", "vtpm_persisted", "--waive", "stored-vtpm")
    await hardware.releases_to(stored)


async def test_firmware_that_records_its_own_drivers_is_allowed_only_by_value(
    hardware, allow, tmp_path
):
    plain, vm = hardware.boot("azure-tdx"), hardware.boot("azure-tdx", drivers=b"its own")
    await allow(*everything(plain, tmp_path))
    await hardware.refuses(vm, "firmware-mismatch", "vtpm_pcr2")
    await allow("--boot", f"vtpm_pcr2={vm.boot['vtpm_pcr2']}")
    await hardware.releases_to(vm)

    newer = hardware.boot("azure-tdx", kernel=b"newer")
    await allow(*image_of(newer, tmp_path))
    await hardware.releases_to(hardware.boot("azure-tdx", kernel=b"newer", drivers=b"its own"))
    added = hardware.boot("azure-tdx", kernel=b"newer", drivers=b"its own, and the host's")
    await hardware.refuses(added, "firmware-mismatch", "vtpm_pcr2")
    await allow(*image_of(newer, tmp_path), "--drop", "vtpm_pcr2")
    await hardware.releases_to(newer)


async def test_the_strictest_minimum_and_settings_are_carried(hardware, allow, tmp_path):
    vm = hardware.boot("azure-snp")
    await allow(*everything(vm, tmp_path), "--vm-setting", "vm-console=False")
    higher = "bootloader 9, tee 2, snp 30, microcode 200"  # as a refusal prints one
    await allow("--min-tcb", higher, measurement="c1" * 32)
    shown = await allow("--only", "--json")
    assert shown["grant"]["terms"]["min_tcb"] == MIN_TCB | {"snp": 30}
    assert {"min_tcb", "products", "vm_console", "paravisor"} <= set(shown["carried"])
    await hardware.refuses(vm, "tcb-too-old")

    bare = hardware.boot("snp")  # the same processors, with no paravisor
    said = await allow("--tee", "snp", *image_of(bare, tmp_path))
    assert "snp 30" in said
    assert "platforms confirm PPID@snp" in said
    assert "Add --tee" in await allow(code=2)
    assert "--min-tcb" in await allow("--tee", "snp", "--drop", "min-tcb", code=2)


async def test_each_product_has_its_own_grant_and_minimum(hardware, allow, tmp_path):
    await allow(*everything(hardware.boot("snp"), tmp_path))
    assert "must also pin: min_tcb" in await allow("--product", "Milan", code=2)
    await allow("--product", "Milan", "--min-tcb", "bootloader=4,tee=0,snp=24,microcode=219")
    genoa, milan = await grants(hardware)
    assert (genoa.terms["min_tcb"], milan.terms["min_tcb"]["bootloader"]) == (MIN_TCB, 4)
    assert "differ in `products`" in await allow(measurement=OTHER_BUNDLE.hex(), code=1)


async def test_a_paravisor_can_be_named_by_its_key_instead(hardware, allow, tmp_path):
    await allow(*everything(hardware.boot("azure-snp"), tmp_path))
    await allow("--boot", f"paravisor_id_key={ID_KEY.hex()}")
    updated = hardware.boot("azure-snp", firmware=b"the next release")
    await hardware.refuses(updated, "paravisor-mismatch")
    await allow("--drop", "paravisor")
    await hardware.releases_to(updated)


async def test_a_first_refusal_shows_the_owner_what_to_pin(hardware, capsys):
    await hardware.refuses(vm := hardware.boot("azure-snp"), "no-grant")
    said = " ".join((await Commands(hardware.site, capsys)("policy", "explain", code=1)).split())
    assert f"platform {vm.ppid}@azure-snp paravisor {vm.boot['paravisor']}" in said
    assert "reported_tcb bootloader 10, tee 2, snp 23, microcode 200" in said, said
    assert "allow BUNDLE --tee azure-snp --vm DIR" in said


async def test_nothing_is_allowed_until_all_is_pinned(hardware, allow, tmp_path):
    image = image_of(hardware.boot("azure-snp"), tmp_path)
    azure = ["--tee", "azure-snp", *image]
    for words, cause in [
        (image, "Add --tee"),
        (azure, "--boot paravisor=HEX or --boot paravisor_id_key=HEX; --product NAME; --min-tcb"),
        (["--tee", "tdx"], "--boot mrtd=HEX; --boot rtmr0=HEX; --vm DIR"),
        (["--tee", "snp", *image], "--snp-firmware"),
        (["--tee", "sgx", *image], "boots no image"),
        (["--tee", "tdx", "--product", "Genoa"], "has no key products"),
        ([*azure, "--min-tcb", "snp=new"], "--min-tcb cannot read"),
        ([*azure, "--boot", "paravisor"], "is not KEY=HEX"),
        (["--tee", "tdx", "--vm", tmp_path / "absent"], "absent"),
        ([*azure, "--boot", f"paravisor={'0' * 64}", *AMD_WORDS], "paravisor"),
    ]:
        assert cause in await allow(*words, code=2)
    assert await grants(hardware) == ()


async def test_a_simulated_broker_fills_in_its_own_chip_and_paravisor(cloud, capsys, tmp_path):
    (tmp_path / "firmware").write_bytes(b"OVMF")
    vm = cloud.boot("azure-snp")
    with patch("enclave.backends.vm.qemu.FIRMWARE", tmp_path / "firmware"):
        words = [*image_of(vm, tmp_path), "--drop", "tpm,steady_pcrs"]
        said = await Commands(cloud.site, capsys).allow(*words, tpm=False)
    assert "A hardware broker needs --tee" in said
    await cloud.releases_to(vm)
    old = amd().make_chip(tcb=MIN_TCB | {"snp": 22})
    await cloud.refuses(cloud.boot("azure-snp", old), "tcb-too-old")
