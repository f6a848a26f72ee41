"""The layout of the report that Azure's paravisor keeps in its vTPM's NV index 0x01400001.

header | hardware report | five words | claims, as JSON | padding

Only the hardware report is signed, and its REPORT_DATA is the hash of the claims' exact bytes. The
header's version and size differ from Microsoft's documentation on real machines, and are not read.
"""

import hashlib
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric import rsa

from attest.errors import Refused
from attest.evidence.validity import reading
from attest.snp.report import REPORT_BYTES
from attest.tpm.structures import Reader
from attest.wire.encoding import unb64url

MAX_HCL_REPORT_BYTES = 16 * 1024  # the NV index has 2,600
MAGIC, HEADER_BYTES, AK_NAME = b"HCLA", 32, "HCLAkPub"

Processor = Literal["snp", "tdx"]
PROCESSORS: dict[int, Processor] = {2: "snp", 4: "tdx"}

_HASHES = {1: "sha256", 2: "sha384", 3: "sha512"}
_BYTES_BEFORE_CLAIMS = {1: 0, 2: 4}  # by the version of the five words
_AK_BITS = range(2048, 4097)
_MALFORMED = "malformed-hcl-report"


class UnverifiedHclReport(NamedTuple):
    """What some bytes claim. Anyone can write these."""

    processor: Processor
    hardware_report: bytes  # on TDX, a TDREPORT, which only its own machine can check
    claims: bytes
    report_data: bytes  # what a hardware report must hold, to vouch for these claims


class _Key(msgspec.Struct):
    kid: str
    kty: str = ""
    n: str = ""
    e: str = ""


class _Claims(msgspec.Struct, rename="kebab"):
    keys: list[_Key]
    vm_configuration: dict[str, Any] = {}
    user_data: str = ""


class ParavisorClaims(NamedTuple):
    """What a paravisor says of its VM."""

    ak: rsa.RSAPublicKey
    vm_configuration: dict[str, Any]
    user_data: str  # the guest's choice, and often zeros; nothing rests on it


def parse_hcl_report(raw: bytes) -> UnverifiedHclReport:
    """Take a report apart without judging it, or raise Refused."""
    reader = Reader(raw, _MALFORMED, "the HCL report", limit=MAX_HCL_REPORT_BYTES, order="little")
    if not reader.take(HEADER_BYTES).startswith(MAGIC):
        raise reader.malformed("it does not begin with HCLA")
    hardware_report = reader.take(REPORT_BYTES)
    _, version, processor, hash_type, length = (reader.number(4) for _ in range(5))
    if processor not in PROCESSORS:
        raise reader.malformed(f"its report has type {processor}, which is neither SEV-SNP nor TDX")
    if version not in _BYTES_BEFORE_CLAIMS or hash_type not in _HASHES:
        raise reader.malformed(f"its claims have version {version} and hash type {hash_type}")
    reader.take(_BYTES_BEFORE_CLAIMS[version])
    claims = reader.take(length)
    report_data = hashlib.new(_HASHES[hash_type], claims).digest().ljust(64, b"\0")
    return UnverifiedHclReport(PROCESSORS[processor], hardware_report, claims, report_data)


@lru_cache(maxsize=1024)  # a VM sends the same ones at each renewal
def read_claims(claims: bytes) -> ParavisorClaims:
    """Read the claims' JSON, or raise Refused."""
    with reading("the paravisor's claims", _MALFORMED):
        document = msgspec.json.decode(claims, type=_Claims)
        keys = [key for key in document.keys if key.kid == AK_NAME]
        if [key.kty for key in keys] != ["RSA"]:
            raise ValueError(f"they must hold one RSA key named {AK_NAME}")
        e, n = (int.from_bytes(unb64url(text.rstrip("="))) for text in (keys[0].e, keys[0].n))
        if n.bit_length() not in _AK_BITS:
            raise Refused("weak-key", f"The vTPM's key has {n.bit_length()} bits.")
        ak = rsa.RSAPublicNumbers(e, n).public_key()
    return ParavisorClaims(ak, document.vm_configuration, document.user_data)
