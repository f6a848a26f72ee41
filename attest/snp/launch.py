"""Computes the launch digest that a chip will report, without booting. No I/O.

The chip chains one PAGE_INFO record for each page that the host loads (Firmware ABI,
SNP_LAUNCH_UPDATE): the firmware, the sections that it declares, and each vCPU's first registers.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple
from uuid import UUID

from attest.errors import BadInput

PAGE = 4096
MAX_FIRMWARE_BYTES = 64 * 1024 * 1024
MAX_VCPUS = 4096

Vmm = Literal["qemu", "ec2", "gce"]

_NORMAL, _VMSA, _ZERO, _UNMEASURED, _SECRETS, _CPUID = range(1, 7)  # the types of page
_PAGE_INFO = struct.Struct("<48s48sHB5xQ")
_VMSA_ADDRESS = 0xFFFFFFFFF000
_FIRST_VCPU_RESET = 0xFFFFFFF0
_FOUR_GIB = 1 << 32

# OVMF ends in a table, read backwards, whose entries each end in their length and a GUID.
_ENTRY_END = struct.Struct("<H16s")
_RESET_VECTOR_BYTES = 32
_TABLE = UUID("96b582de-1fb2-45f7-baea-a366c55a082d").bytes_le
_METADATA = UUID("dc886566-984a-4798-a75e-5585a7bf67cc").bytes_le
_RESET_BLOCK = UUID("00f771de-1a7e-4fcb-890e-68c77e2fb44e").bytes_le
_HASHES_AREA = UUID("7255371f-3a3b-4b04-927b-1da6efa8d454").bytes_le
# The table that qemu fills in under kernel-hashes=on, and that the firmware checks.
_HASHES = UUID("9438d606-4f22-4cc9-b479-a793d411fd21").bytes_le
_COMMAND_LINE = UUID("97d02dd8-bd20-4c94-aa78-e7714d36ab2a").bytes_le
_INITRD = UUID("44baf731-3a2f-4bd7-9af1-41e29169781d").bytes_le
_KERNEL = UUID("4de79437-abd2-427f-b835-d5b172d2045b").bytes_le


class SectionType(IntEnum):
    """What OVMF's SEV metadata asks the host to put in a range of memory."""

    MEMORY = 1
    SECRETS = 2
    CPUID = 3
    SVSM_CALLING_AREA = 4
    KERNEL_HASHES = 16


class Section(NamedTuple):
    """One entry of that metadata."""

    address: int
    size: int
    type: int


class Firmware(NamedTuple):
    """All of an OVMF file that bears on the digest."""

    digest: bytes  # the launch digest after its own pages
    sections: Sequence[Section]
    hashes_address: int  # 0 if it does not check the kernel
    reset_address: int  # where every vCPU but the first starts


class DirectBoot(NamedTuple):
    """What qemu's -kernel, -initrd and -append give. With no initrd, hash no bytes."""

    kernel_sha256: bytes
    initrd_sha256: bytes
    command_line: str


def read_firmware(image: bytes) -> Firmware:
    """Measure an OVMF file and read its tables, or raise BadInput."""
    try:
        if len(image) % PAGE or not 0 < len(image) <= MAX_FIRMWARE_BYTES:
            raise ValueError(f"it must be whole pages, of at most {MAX_FIRMWARE_BYTES:,} bytes")
        entries = _entries(image[:-_RESET_VECTOR_BYTES], 1)
        if _TABLE not in entries:
            raise ValueError("it does not end in OVMF's table")
        words = {g: int.from_bytes(v[:4], "little") for g, v in _entries(entries[_TABLE]).items()}
        if not (words.get(_METADATA) and words.get(_RESET_BLOCK)):
            raise ValueError("it has no SEV metadata")
        metadata = image[-words[_METADATA] :]
        magic, _, version, count = struct.unpack_from("<4sIII", metadata)
        if (magic, version) != (b"ASEV", 1):
            raise ValueError("its SEV metadata has an unknown format")
        sections = [
            Section(*struct.unpack_from("<3I", metadata, 16 + 12 * n)) for n in range(count)
        ]
    except (ValueError, struct.error) as error:
        raise BadInput(
            f"This is not firmware for SEV-SNP: {error}.", "Give OVMF's AmdSev build."
        ) from None
    digest, start = bytes(48), _FOUR_GIB - len(image)
    for offset in range(0, len(image), PAGE):
        digest = _measure(digest, _NORMAL, start + offset, image[offset : offset + PAGE])
    return Firmware(digest, sections, words.get(_HASHES_AREA, 0), words[_RESET_BLOCK])


def cpu_signature(family: int, model: int, stepping: int) -> int:
    """CPUID 1's EAX for a vCPU type, such as 25, 1, 1 for qemu's EPYC-Milan."""
    base = min(family, 0xF)
    return (family - base) << 20 | (model >> 4) << 16 | base << 8 | (model & 0xF) << 4 | stepping


def launch_digest(
    firmware: Firmware,
    boot: DirectBoot | None,
    *,
    vcpus: int,
    vcpu_signature: int,
    guest_features: int = 1,
    vmm: Vmm = "qemu",
) -> bytes:
    """The report's MEASUREMENT. With no `boot` it covers no kernel, and so pins no image."""
    if not 0 < vcpus <= MAX_VCPUS:
        raise BadInput(f"A VM has 1 to {MAX_VCPUS:,} vCPUs, not {vcpus}.")
    _require_sound(firmware, measures_kernel=boot is not None)
    digest = firmware.digest
    for kind, address, contents in _section_pages(firmware, boot, vmm):
        digest = _measure(digest, kind, address, contents)
    for start in [_FIRST_VCPU_RESET, *[firmware.reset_address] * (vcpus - 1)]:
        registers = _registers(start, vcpu_signature, guest_features, vmm)
        digest = _measure(digest, _VMSA, _VMSA_ADDRESS, registers)
    return digest


def _entries(table: bytes, most: int = 64) -> dict[bytes, bytes]:
    entries: dict[bytes, bytes] = {}
    for _ in range(most):
        if len(table) < _ENTRY_END.size:
            break
        length, guid = _ENTRY_END.unpack(table[-_ENTRY_END.size :])
        if not _ENTRY_END.size <= length <= len(table):
            break
        entries[guid], table = table[-length : -_ENTRY_END.size], table[:-length]
    return entries


def _require_sound(firmware: Firmware, *, measures_kernel: bool) -> None:
    sections = firmware.sections
    if sum(each.size for each in sections) > MAX_FIRMWARE_BYTES or any(
        each.type not in list(SectionType) or each.size % PAGE for each in sections
    ):
        raise BadInput("The firmware's SEV metadata has a section of an unknown type or size.")
    page = Section(firmware.hashes_address // PAGE * PAGE, PAGE, SectionType.KERNEL_HASHES)
    if measures_kernel and not (firmware.hashes_address and page in sections):
        raise BadInput(
            "The firmware does not measure the kernel, so the host could boot any.",
            "Use OVMF's AmdSev build, which checks qemu's kernel-hashes=on.",
        )


def _measure(digest: bytes, kind: int, address: int, contents: bytes | None) -> bytes:
    hashed = b"" if contents is None else hashlib.sha384(contents).digest()
    return hashlib.sha384(_PAGE_INFO.pack(digest, hashed, _PAGE_INFO.size, kind, address)).digest()


def _section_pages(
    firmware: Firmware, boot: DirectBoot | None, vmm: Vmm
) -> Iterator[tuple[int, int, bytes | None]]:
    kinds: dict[int, int] = {
        SectionType.MEMORY: _UNMEASURED if vmm == "gce" else _ZERO,
        SectionType.SECRETS: _SECRETS,
        SectionType.CPUID: _CPUID,
    }
    # EC2 loads the CPUID page last.
    for each in sorted(
        firmware.sections, key=lambda s: (vmm, s.type) == ("ec2", SectionType.CPUID)
    ):
        if boot and each.type == SectionType.KERNEL_HASHES:
            yield _NORMAL, each.address, _hashes_page(boot, firmware.hashes_address % PAGE)
        else:
            for address in range(each.address, each.address + each.size, PAGE):
                yield kinds.get(each.type, _ZERO), address, None


def _hashes_page(boot: DirectBoot, offset: int) -> bytes:
    def entry(guid: bytes, body: bytes) -> bytes:
        return guid + struct.pack("<H", _ENTRY_END.size + len(body)) + body

    command_line = hashlib.sha256(boot.command_line.encode() + b"\0").digest()
    hashes = {_COMMAND_LINE: command_line, _INITRD: boot.initrd_sha256, _KERNEL: boot.kernel_sha256}
    table = entry(_HASHES, b"".join(entry(guid, digest) for guid, digest in hashes.items()))
    return (bytes(offset) + table).ljust(PAGE, b"\0")


def _registers(start: int, signature: int, features: int, vmm: Vmm) -> bytes:
    """A VMSA as each VMM resets it (AMD64 Architecture Programmer's Manual, volume 2, B-4)."""
    qemu, ec2 = vmm == "qemu", vmm == "ec2"
    data = (0, 0x93, 0)  # a segment's selector, attributes and base
    code = (0xF000, 0x9A if ec2 and start == _FIRST_VCPU_RESET else 0x9B, start & 0xFFFF0000)
    stack, task = (0, 0x92 if ec2 else 0x93, 0), (0, 0x83 if ec2 else 0x8B, 0)
    # ES, CS, SS, DS, FS, GS, GDTR, LDTR, IDTR and TR.
    segments = [data, code, stack, data, data, data, (0, 0, 0), (0, 0x82, 0), (0, 0, 0), task]
    packed = (struct.pack("<HHIQ", name, flags, 0xFFFF, base) for name, flags, base in segments)
    page = bytearray(b"".join(packed).ljust(PAGE, b"\0"))
    for offset, value in {
        0x0D0: 0x1000,  # EFER, with SVME
        0x148: 0x40,  # CR4, with MCE
        0x158: 0x10,  # CR0
        0x160: 0x400,  # DR7
        0x168: 0xFFFF0FF0,  # DR6
        0x170: 0x2,  # RFLAGS
        0x178: start & 0xFFFF,  # RIP
        0x268: 0x00070106 if vmm == "gce" else 0x0007040600070406,  # PAT
        0x310: signature if qemu else 0x600,  # RDX
        0x3B0: features,
        0x3E8: 0x1,  # XCR0
        0x408: 0x1F80 if qemu else 0,  # MXCSR
        0x410: 0x37F if qemu else 0,  # the x87 control word
    }.items():
        struct.pack_into("<Q", page, offset, value)
    return bytes(page)
