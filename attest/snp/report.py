"""The layout of ATTESTATION_REPORT, versions 2 to 5 (AMD's SEV-SNP Firmware ABI, 56860).

The first 0x2A0 bytes are signed. ECDSA gives one report two valid signatures, so a report's hash
is no defence against replay.
"""

from typing import Literal

import msgspec

from attest.errors import Refused

REPORT_BYTES, SIGNED_BYTES = 1184, 0x2A0
VERSIONS = range(2, 6)

KeyKind = Literal["vcek", "vlek"]
Tcb = dict[str, int]  # the security version of each part of the firmware

# The byte of a TCB_VERSION that holds each part.
_MILAN_TCB = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
TCB_LAYOUTS = {
    "Milan": _MILAN_TCB,
    "Genoa": _MILAN_TCB,
    "Turin": {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7},
}
PRODUCTS = tuple(TCB_LAYOUTS)
CHIP_ID_BYTES = {"Milan": 64, "Genoa": 64, "Turin": 8}  # the report pads it to 64 with zeros

# A CPUID family and its models. Bergamo and Siena, from 0xA0, are certified as Genoa.
_MODELS = (
    (0x19, range(0x10), "Milan"),
    (0x19, range(0x10, 0x20), "Genoa"),
    (0x19, range(0xA0, 0x100), "Genoa"),
    (0x1A, range(0x100), "Turin"),
)
_SIGNING_KEYS: dict[int, KeyKind] = {0: "vcek", 1: "vlek"}
_ECDSA_P384_SHA384 = 1
_SMT, _MIGRATE_MA, _DEBUG = 1 << 16, 1 << 18, 1 << 19


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that the chip signs. Digests are hex.

    The guest chooses `report_data`, and any `vmpl` from its own upward. The host chooses
    `policy`, `host_data` and whether to show `chip_id`. Whoever holds the ID key, if there is
    one, chooses `guest_svn`, `family_id` and `image_id`.
    """

    version: int
    product: str | None  # None for version 2, until a certificate says
    signing_key: KeyKind | None  # None if the report is unsigned
    measurement: str
    report_data: bytes
    host_data: str
    vmpl: int
    policy: int
    debug: bool
    migrate_ma: bool
    smt_allowed: bool
    platform_info: int
    guest_svn: int
    family_id: str
    image_id: str
    id_key_digest: str
    author_key_digest: str
    report_id: str
    chip_id: str
    cpuid: dict[str, int] | None
    reported_tcb: Tcb  # the one that the signing key is derived from
    current_tcb: Tcb
    committed_tcb: Tcb
    launch_tcb: Tcb
    launch_mit_vector: int | None
    current_mit_vector: int | None


class UnverifiedReport(Report, frozen=True, kw_only=True):
    """What some bytes claim. Anyone can write these."""

    signed: bytes
    signature: bytes  # R, S and the reserved bytes after them


def parse_report(raw: bytes, certified_product: str | None = None) -> UnverifiedReport:
    """Read a report without judging it, or raise Refused("malformed-report").

    Version 2 names no product, and the product decides how a TCB is laid out.
    """
    if len(raw) != REPORT_BYTES:
        raise _malformed(f"it has {len(raw):,} bytes, not {REPORT_BYTES:,}")

    def number(offset: int, size: int = 4) -> int:
        return int.from_bytes(raw[offset : offset + size], "little")

    if (version := number(0x00)) not in VERSIONS:
        raise _malformed(f"its version is {version}, not {VERSIONS[0]} to {VERSIONS[-1]}")
    if (algorithm := number(0x34)) != _ECDSA_P384_SHA384:
        raise _malformed(f"its signature has type {algorithm}, not ECDSA on P-384")
    cpuid, product = None, certified_product
    if version >= 3:
        family, model, stepping = raw[0x188:0x18B]
        cpuid = {"family": family, "model": model, "stepping": stepping}
        named = (name for known, models, name in _MODELS if family == known and model in models)
        product = next(named, certified_product)
    layout, policy = TCB_LAYOUTS[product or "Milan"], number(0x08, 8)

    def tcb(offset: int) -> Tcb:
        return {part: raw[offset + index] for part, index in layout.items()}

    return UnverifiedReport(
        version=version,
        product=product,
        signing_key=_SIGNING_KEYS.get(raw[0x48] >> 2 & 0b111),
        measurement=raw[0x90:0xC0].hex(),
        report_data=raw[0x50:0x90],
        host_data=raw[0xC0:0xE0].hex(),
        vmpl=number(0x30),
        policy=policy,
        debug=bool(policy & _DEBUG),
        migrate_ma=bool(policy & _MIGRATE_MA),
        smt_allowed=bool(policy & _SMT),
        platform_info=number(0x40, 8),
        guest_svn=number(0x04),
        family_id=raw[0x10:0x20].hex(),
        image_id=raw[0x20:0x30].hex(),
        id_key_digest=raw[0xE0:0x110].hex(),
        author_key_digest=raw[0x110:0x140].hex(),
        report_id=raw[0x140:0x160].hex(),
        chip_id=raw[0x1A0:0x1E0].hex(),
        cpuid=cpuid,
        reported_tcb=tcb(0x180),
        current_tcb=tcb(0x38),
        committed_tcb=tcb(0x1E0),
        launch_tcb=tcb(0x1F0),
        launch_mit_vector=number(0x1F8, 8) if version >= 5 else None,
        current_mit_vector=number(0x200, 8) if version >= 5 else None,
        signed=raw[:SIGNED_BYTES],
        signature=raw[SIGNED_BYTES:],
    )


def describe_tcb(tcb: Tcb) -> str:
    """The parts in words, for messages."""
    return ", ".join(f"{part} {version}" for part, version in tcb.items())


def _malformed(why: str) -> Refused:
    return Refused(
        "malformed-report",
        f"This is not an SEV-SNP report: {why}.",
        "Give the whole report, as the platform produced it.",
    )
