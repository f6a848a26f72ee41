"""Launch digests, against real machines and another tool's results."""

import json
import struct
from contextlib import suppress
from random import Random
from uuid import UUID

import pytest

from attest.errors import BadInput
from attest.snp import parse_report
from attest.snp.launch import (
    DirectBoot,
    Firmware,
    Section,
    cpu_signature,
    launch_digest,
    read_firmware,
)
from tests.attest.sgx.support import mutated
from tests.attest.snp.support import cases_in

BOOT = DirectBoot(bytes(32), bytes(32), "quiet")
SECTIONS = [Section(0x800000, 0x2000, 1), Section(0x80D000, 0x1000, 2), Section(0x810000, 4096, 16)]


def ovmf(sections=SECTIONS, hashes_address=0x810C00):
    """One page that ends as OVMF does."""

    def entry(guid, body):
        return body + struct.pack("<H", len(body) + 18) + UUID(guid).bytes_le

    metadata = struct.pack("<4sIII", b"ASEV", 16 + 12 * len(sections), 1, len(sections))
    metadata += b"".join(struct.pack("<3I", *each) for each in sections)
    entries = [
        entry("dc886566-984a-4798-a75e-5585a7bf67cc", struct.pack("<I", 256)),
        entry("7255371f-3a3b-4b04-927b-1da6efa8d454", struct.pack("<II", hashes_address, 1024)),
        entry("00f771de-1a7e-4fcb-890e-68c77e2fb44e", struct.pack("<I", 0x80B004)),
    ]
    table = entry("96b582de-1fb2-45f7-baea-a366c55a082d", b"".join(entries)) + bytes(32)
    return (metadata + table.rjust(256 - len(metadata), b"\0")).rjust(4096, b"\0")


def test_every_launch_digest_is_the_expected_one(vectors):
    for case in cases_in(vectors / "launch"):
        if "measurement" not in case.expected:
            continue
        given = json.loads(case.read("inputs.json"))
        sections = [Section(s["gpa"], s["size"], s["section_type"]) for s in given["ovmf_sections"]]
        addresses = given["sev_hashes_table_gpa"], given["sev_es_reset_eip"]
        firmware, boot = Firmware(bytes.fromhex(given["ovmf_hash"]), sections, *addresses), None
        if given["kernel_sha256"]:
            hashes = (bytes.fromhex(given[name]) for name in ("kernel_sha256", "initrd_sha256"))
            boot = DirectBoot(*hashes, given["cmdline"])
        machine = {name: given[name] for name in ("vcpus", "vcpu_signature", "guest_features")}
        digest = launch_digest(firmware, boot, vmm=given["vmm"], **machine).hex()
        assert digest == case.expected["measurement"], case.name
        if case.has("report.bin"):
            assert digest == parse_report(case.read("report.bin")).measurement


def test_a_vcpu_types_signature():
    assert [cpu_signature(23, 1, 2), cpu_signature(25, 17, 0)] == [8392466, 0xA10F10]


def test_the_firmwares_tables_are_read_and_each_page_counts():
    firmware = read_firmware(ovmf())
    assert firmware[1:] == (SECTIONS, 0x810C00, 0x80B004)
    assert read_firmware(b"\1" + ovmf()[1:]).digest != firmware.digest


@pytest.mark.parametrize(
    "image", [ovmf(SECTIONS[:2]), ovmf(hashes_address=0)], ids=["no", "unused"]
)
def test_firmware_that_does_not_measure_the_kernel_is_refused(image):
    with pytest.raises(BadInput, match="does not measure the kernel"):
        launch_digest(read_firmware(image), BOOT, vcpus=1, vcpu_signature=0)


def test_no_mutation_of_the_firmware_crashes_or_takes_long():
    random, computed = Random(7), 0
    for _ in range(300):
        image = mutated(ovmf()[-256:], random).rjust(4096, b"\0")[-4096:]
        with suppress(BadInput):
            computed += bool(launch_digest(read_firmware(image), BOOT, vcpus=2, vcpu_signature=0))
    assert 0 < computed < 300
