"""The paravisor's report. It binds whatever key it is given, such as that of a software TPM."""

import hashlib
import struct
from collections.abc import Callable

import msgspec
from cryptography.hazmat.primitives.asymmetric import rsa

from attest.wire.encoding import b64url

_NV_INDEX_BYTES, _REPORT_BYTES = 2600, 1184
_SNP, _TDX, _SHA256 = 2, 4, 1
SETTINGS = {"console-enabled": False, "secure-boot": False, "tpm-persisted": False}

Attest = Callable[[bytes], bytes]  # report data in, the processor's signed report out


def snp_hcl_report(ak: rsa.RSAPublicKey, attest: Attest) -> bytes:
    """What the vTPM's NV index holds on SEV-SNP."""
    claims = _claims(ak)
    return _hcl_report(_SNP, attest(hashlib.sha256(claims).digest()), claims)


def tdx_hcl_report(ak: rsa.RSAPublicKey, attest: Attest) -> tuple[bytes, bytes]:
    """The same on TDX, and the quote that goes with it. The TDREPORT has only its report data."""
    claims = _claims(ak)
    bound = hashlib.sha256(claims).digest()
    return _hcl_report(_TDX, bytes(128) + bound, claims), attest(bound)


def _claims(ak: rsa.RSAPublicKey) -> bytes:
    numbers = {"e": ak.public_numbers().e, "n": ak.public_numbers().n}
    jwk = {name: b64url(n.to_bytes((n.bit_length() + 7) // 8)) for name, n in numbers.items()}
    document = {
        "keys": [{"kid": "HCLAkPub", "key_ops": ["sign"], "kty": "RSA", **jwk}],
        "vm-configuration": SETTINGS,
        "user-data": "00" * 64,
    }
    return msgspec.json.encode(document)


def _hcl_report(kind: int, hardware_report: bytes, claims: bytes) -> bytes:
    data = struct.pack("<5I", 20 + len(claims), 1, kind, _SHA256, len(claims)) + claims
    header = struct.pack("<4sIII16x", b"HCLA", 2, 32 + _REPORT_BYTES + len(data), 2)
    whole = header + hardware_report.ljust(_REPORT_BYTES, b"\0") + data
    return whole.ljust(_NV_INDEX_BYTES, b"\0")
