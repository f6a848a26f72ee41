"""The layout of DCAP quotes, versions 3 to 5 (Intel's sgx_quote_3.h, _4.h and _5.h).

header | report | length | signature | attestation key | QE report, signed | PCK chain
'-- signed ----'         '----------- none of this is covered by that signature ------'

So one report has many valid encodings, and a quote's hash is no defence against replay.
"""

import functools
import hashlib
import struct
from datetime import datetime
from typing import Literal

import msgspec

from attest.errors import Refused
from attest.sgx.chains import PckChain, read_pck_chain
from attest.sgx.collateral import Family

MAX_QUOTE_BYTES = 32 * 1024  # real ones have about 5,000, and some drivers pad them to 8,000

Tee = Literal["sgx", "tdx"]

_HEADER = struct.Struct("<HHI40x")
_FLAGS = struct.Struct("<Q")
_TEES: dict[int, Tee] = {0x00: "sgx", 0x81: "tdx"}
_ECDSA_P256 = 2
_SGX_REPORT_BYTES = 384
_PLAIN_REPORT_BYTES = {"sgx": _SGX_REPORT_BYTES, "tdx": 584}
_V5_REPORTS = {1: ("sgx", _SGX_REPORT_BYTES), 2: ("tdx", 584), 3: ("tdx", 648), 4: ("tdx", 885)}
_PCK_CHAIN, _QE_REPORT = 5, 6  # types of certification data

_SGX_FLAGS, _SGX_DEBUG = 48, 0x02
_MRENCLAVE, _MRSIGNER = slice(64, 96), slice(128, 160)
_ISV_PROD_ID, _ISV_SVN, _SGX_DATA = slice(256, 258), slice(258, 260), slice(320, 384)
_TDX_FLAGS, _TDX_DEBUG = 120, 0x01
_MRTD, _RTMRS, _TDX_DATA = slice(136, 184), slice(328, 520), slice(520, 584)

# What names the workload and its message. These bear on policy, never on authenticity or TCB.
_WORKLOAD_FIELDS = {
    "sgx": (_MRENCLAVE, _MRSIGNER, _ISV_PROD_ID, _ISV_SVN, _SGX_DATA),
    "tdx": (_MRTD, _RTMRS, _TDX_DATA),
}


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that the attestation key signs. Digests are hex; the other TEE's are None.

    The CPU measures all but two: the workload chooses `report_data`, and whoever signed an
    enclave chooses its `isv_prod_id` and `isv_svn`, which mean nothing without `mrsigner`.
    """

    tee: Tee
    debug: bool
    report_data: bytes
    mrenclave: str | None = None
    mrsigner: str | None = None
    isv_prod_id: int | None = None
    isv_svn: int | None = None
    mrtd: str | None = None
    rtmrs: tuple[str, ...] | None = None


class UnverifiedQuote(Report, frozen=True, kw_only=True):
    """What some bytes claim. Anyone can write these."""

    version: int
    sgx_flags: int | None  # the first half of an enclave's attributes
    signed: bytes
    signature: bytes
    attestation_key: bytes
    certification_type: int
    certification_data: bytes
    platform_digest: bytes  # of every byte but the workload's fields and the signature

    @property
    def pck(self) -> PckChain:
        """Raises Refused, as do the properties below, if the quote has no readable chain."""
        if self.certification_type != _PCK_CHAIN:
            raise Refused(
                "unsupported-quote",
                "The quote carries no PCK certificate chain: its certification data has type "
                f"{self.certification_type}, not {_PCK_CHAIN}.",
                "Set up the host's quote provider library (sgx_default_qcnl.conf) and quote again.",
            )
        return read_pck_chain(self.certification_data)

    @property
    def ppid(self) -> str:
        return self.pck.ppid

    @property
    def fmspc(self) -> str:
        return self.pck.fmspc

    @property
    def family(self) -> Family:
        pck = self.pck
        return Family(self.tee, pck.fmspc, pck.ca)

    @property
    def certified(self) -> datetime:
        return self.pck.certificates[0].not_valid_before_utc


def parse_quote(raw: bytes) -> UnverifiedQuote:
    """Read a quote without judging it, or raise Refused("malformed-quote")."""
    if len(raw) > MAX_QUOTE_BYTES:
        raise _malformed(f"it has {len(raw):,} bytes, and the limit is {MAX_QUOTE_BYTES:,}")
    return _parse(bytes(raw))


@functools.lru_cache(maxsize=1)  # a quote is read to find its collateral, and again to verify it
def _parse(raw: bytes) -> UnverifiedQuote:
    reader = _Reader(raw)
    version, tee, size = _read_header(reader)
    report_start = reader.offset
    body = reader.take(size, "report")
    signed = raw[: reader.offset]

    signature_start = reader.offset + 4
    proof = _Reader(reader.sized(4, "signature data"))
    signature = proof.take(64, "signature")
    attestation_key = proof.take(64, "attestation key")
    if version > 3:
        if proof.number(2, "certification data") != _QE_REPORT:
            raise _malformed("it has no report from a quoting enclave")
        proof = _Reader(proof.sized(4, "certification data"))
    proof.take(_SGX_REPORT_BYTES + 64, "quoting enclave's report")
    proof.sized(2, "authentication data")

    blanked = bytearray(body)
    for field in _WORKLOAD_FIELDS[tee]:
        blanked[field] = bytes(field.stop - field.start)
    digest = hashlib.sha256(raw[:report_start] + blanked)
    digest.update(raw[len(signed) : signature_start] + raw[signature_start + len(signature) :])
    return UnverifiedQuote(
        **msgspec.structs.asdict(_report(tee, body)),
        version=version,
        sgx_flags=_FLAGS.unpack_from(body, _SGX_FLAGS)[0] if tee == "sgx" else None,
        signed=signed,
        signature=signature,
        attestation_key=attestation_key,
        certification_type=proof.number(2, "certification data"),
        certification_data=proof.sized(4, "certification data"),
        platform_digest=digest.digest(),
    )


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def take(self, count: int, what: str) -> bytes:
        piece = self._data[self.offset : self.offset + count]
        if len(piece) != count:
            raise _malformed(f"it ends within its {what}")
        self.offset += count
        return piece

    def number(self, width: int, what: str) -> int:
        return int.from_bytes(self.take(width, what), "little")

    def sized(self, width: int, what: str) -> bytes:
        return self.take(self.number(width, what), what)


def _read_header(reader: _Reader) -> tuple[int, Tee, int]:
    version, key_type, tee_type = _HEADER.unpack(reader.take(_HEADER.size, "header"))
    if version not in (3, 4, 5):
        raise _malformed(f"its version is {version}, not 3, 4 or 5 (EPID quotes have 1 or 2)")
    if key_type != _ECDSA_P256:
        raise _malformed(f"its key has type {key_type}, not {_ECDSA_P256} (ECDSA on P-256)")
    if tee_type not in _TEES:
        raise _malformed(f"its TEE type {tee_type:#x} is neither SGX nor TDX")
    tee = _TEES[tee_type]
    if version < 5:
        return version, tee, _PLAIN_REPORT_BYTES[tee]
    kind, size = reader.number(2, "header"), reader.number(4, "header")
    if _V5_REPORTS.get(kind) != (tee, size):
        raise _malformed(f"{tee.upper()} has no report of type {kind} and {size} bytes")
    return version, tee, size


def _report(tee: Tee, body: bytes) -> Report:
    if tee == "sgx":
        return Report(
            tee="sgx",
            debug=bool(body[_SGX_FLAGS] & _SGX_DEBUG),
            report_data=body[_SGX_DATA],
            mrenclave=body[_MRENCLAVE].hex(),
            mrsigner=body[_MRSIGNER].hex(),
            isv_prod_id=int.from_bytes(body[_ISV_PROD_ID], "little"),
            isv_svn=int.from_bytes(body[_ISV_SVN], "little"),
        )
    return Report(
        tee="tdx",
        debug=bool(body[_TDX_FLAGS] & _TDX_DEBUG),
        report_data=body[_TDX_DATA],
        mrtd=body[_MRTD].hex(),
        rtmrs=tuple(body[_RTMRS].hex(" ", 48).split()),
    )


def _malformed(why: str) -> Refused:
    return Refused(
        "malformed-quote",
        f"This is not a DCAP quote: {why}.",
        "Give the whole quote, as the platform produced it.",
    )
