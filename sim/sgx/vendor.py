"""Plays Intel's part: certifies platforms and publishes collateral, sound or faulty."""

import hashlib
import os
import struct
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
from asn1crypto import core
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID

from attest.base.certificates import Credential, Extension
from attest.errors import BadInput
from attest.sgx import Collateral
from attest.sgx.chains import PCK_LEAF, TCB_SIGNER
from attest.wire.keys import CURVE
from sim.sgx.platform import FORMAT, TEE_TCB_SVN, Enclave, Platform, load_stored, sign

FMSPC = "53494d000000"  # "SIM"
CPU_SVN = bytes([5] * 16)
PCE_SVN = 13

_SGX_OID = "1.2.840.113741.1.13.1"
_PCE_ID = "0000"
_ORGANISATION = "SIMULATED by enclave-runner (not Intel)"
_QE_VENDOR_ID = bytes.fromhex("939a7233f79c4ca9940a0db3957f0607")  # verifiers know only Intel's
_PROVISION_KEY = 0x10
_PCK_CHAIN = 5
_TDX_MODULE = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}
_STANDARD_TYPE = core.Enumerated(contents=b"\0")
_EPOCH, _END = datetime(2020, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
_TEN_YEARS = timedelta(days=3653)
_CLOCK_SKEW = timedelta(hours=1)


class QuotingEnclave(Enclave, frozen=True):
    """The defaults are the enclave that the vendor's QE identity describes."""

    mrsigner: bytes = hashlib.sha256(b"simulated quoting enclave").digest()
    isv_prod_id: int = 1
    isv_svn: int = 8
    flags: int = _PROVISION_KEY


_GENUINE_QE = QuotingEnclave()


class _Stored(msgspec.Struct):
    format: int
    root_ca: str
    pck_ca: str
    tcb_signer: str


class Vendor(NamedTuple):
    """The three keys with which Intel would certify platforms and sign collateral."""

    root_ca: Credential
    pck_ca: Credential
    tcb_signer: Credential

    @classmethod
    def create(cls) -> "Vendor":
        # Verifiers tell these certificates' roles by Intel's common names.
        root = _certify("Intel SGX Root CA", None, ca=True)
        pck_ca = _certify("Intel SGX PCK Processor CA", root, ca=True)
        return cls(root, pck_ca, _certify(TCB_SIGNER, root))

    @classmethod
    def from_json(cls, data: bytes | str) -> "Vendor":
        stored = load_stored(data, _Stored, "the simulated SGX vendor")
        try:
            return cls(*(Credential.from_pem(getattr(stored, name)) for name in cls._fields))
        except (ValueError, TypeError, x509.InvalidVersion):
            raise BadInput(
                "The simulated SGX vendor's keys are damaged.", "Set up the simulation again."
            ) from None

    def to_json(self) -> bytes:
        """Holds the vendor's private keys."""
        return msgspec.json.encode(_Stored(FORMAT, *(credential.to_pem() for credential in self)))

    @property
    def root(self) -> bytes:
        return self.root_ca.certificate_der

    def make_platform(
        self,
        *,
        fmspc: str = FMSPC,
        pce_id: str = _PCE_ID,
        cpu_svn: bytes = CPU_SVN,
        pce_svn: int = PCE_SVN,
        qe: QuotingEnclave = _GENUINE_QE,
    ) -> Platform:
        """With the defaults, a platform that meets the collateral's first TCB level."""
        ppid = os.urandom(16)
        extension = _sgx_extension(ppid, cpu_svn, pce_svn, pce_id, fmspc)
        pck = _certify(PCK_LEAF, self.pck_ca, extensions=[(extension, False)])
        key = ec.generate_private_key(CURVE)
        point = key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)[1:]
        authentication = bytes(range(32))
        qe_report = qe.report(cpu_svn, bytes(32), hashlib.sha256(point + authentication).digest())
        chain = (pck.certificate_pem + self._chain(self.pck_ca)).encode() + b"\0"
        certification = [
            point,
            qe_report,
            sign(pck.key, qe_report),
            struct.pack("<H", len(authentication)) + authentication,
            struct.pack("<HI", _PCK_CHAIN, len(chain)) + chain,
        ]
        return Platform(
            ppid=ppid.hex(),
            pck_serial=f"{pck.certificate.serial_number:x}",
            cpu_svn=cpu_svn,
            # Version 3, an ECDSA P-256 key, SGX.
            header=struct.pack("<HHIHH16s20x", 3, 2, 0, qe.isv_svn, pce_svn, _QE_VENDOR_ID),
            attestation_key=key.private_numbers().private_value.to_bytes(32),
            certification=b"".join(certification),
        )

    def collateral(
        self,
        *,
        at: datetime | None = None,
        lifetime: timedelta = _TEN_YEARS,
        tcb_status: str = "UpToDate",
        advisories: Iterable[str] = (),
        revoked: Iterable[Platform] = (),
        revoked_signers: Iterable[Credential] = (),
        evaluation: int = 1,
        fmspc: str = FMSPC,
        tdx: bool = False,
    ) -> Collateral:
        """Valid from an hour before `at` (now, by default) until `lifetime` after it.

        Default platforms get `tcb_status`; those with any lower SVN are OutOfDate.
        """
        at = (at or datetime.now(UTC)).astimezone(UTC).replace(microsecond=0)
        edition = _Edition(evaluation, at - _CLOCK_SKEW, at + lifetime)
        current, old = _platform_tcb(CPU_SVN, PCE_SVN), _platform_tcb(bytes([1] * 16), 1)
        if tdx:
            current["tdxtcbcomponents"] = _components(TEE_TCB_SVN)
            old["tdxtcbcomponents"] = _components(bytes(16))
        tcb_info = edition.document(
            **({"id": "TDX", "tdxModule": _TDX_MODULE} if tdx else {"id": "SGX"}),
            version=3,
            fmspc=fmspc.upper(),
            pceId=_PCE_ID,
            tcbType=0,
            tcbLevels=[
                _level(current, tcb_status, advisories),
                _level(old, "OutOfDate", ["SIM-SA-00001"]),
            ],
        )
        qe_identity = edition.document(
            id="TD_QE" if tdx else "QE",
            version=2,
            miscselect="00000000",
            miscselectMask="FFFFFFFF",
            attributes="11" + "00" * 15,
            attributesMask="FB" + "FF" * 7 + "00" * 8,
            mrsigner=_GENUINE_QE.mrsigner.hex().upper(),
            isvprodid=_GENUINE_QE.isv_prod_id,
            tcbLevels=[
                _level({"isvsvn": _GENUINE_QE.isv_svn}, "UpToDate", []),
                _level({"isvsvn": 1}, "OutOfDate", ["SIM-SA-00002"]),
            ],
        )
        signer_serials = [signer.certificate.serial_number for signer in revoked_signers]
        return Collateral(
            pck_crl_issuer_chain=self._chain(self.pck_ca),
            root_ca_crl=edition.crl(self.root_ca, signer_serials),
            pck_crl=edition.crl(self.pck_ca, [int(p.pck_serial, 16) for p in revoked]),
            tcb_info_issuer_chain=self._chain(self.tcb_signer),
            tcb_info=tcb_info.decode(),
            tcb_info_signature=sign(self.tcb_signer.key, tcb_info),
            qe_identity_issuer_chain=self._chain(self.tcb_signer),
            qe_identity=qe_identity.decode(),
            qe_identity_signature=sign(self.tcb_signer.key, qe_identity),
        )

    def _chain(self, credential: Credential) -> str:
        return credential.certificate_pem + self.root_ca.certificate_pem


class _Edition(NamedTuple):
    number: int
    start: datetime
    end: datetime

    def document(self, **members: object) -> bytes:
        dates = {"issueDate": self.start, "nextUpdate": self.end}
        return msgspec.json.encode(members | dates | {"tcbEvaluationDataNumber": self.number})

    def crl(self, issuer: Credential, serials: Iterable[int]) -> bytes:
        builder = x509.CertificateRevocationListBuilder(issuer.certificate.subject)
        builder = builder.last_update(self.start).next_update(self.end)
        builder = builder.add_extension(x509.CRLNumber(self.number), critical=False)
        for serial in serials:
            entry = x509.RevokedCertificateBuilder(serial).revocation_date(self.start)
            builder = builder.add_revoked_certificate(entry.build())
        return builder.sign(issuer.key, hashes.SHA256()).public_bytes(Encoding.DER)


def _certify(
    name: str, issuer: Credential | None, *, ca: bool = False, extensions: Iterable[Extension] = ()
) -> Credential:
    parts = {NameOID.COMMON_NAME: name, NameOID.ORGANIZATION_NAME: _ORGANISATION}
    subject = x509.Name(x509.NameAttribute(oid, value) for oid, value in parts.items())
    return Credential.create(
        subject, issuer, ca=ca, not_before=_EPOCH, not_after=_END, extensions=extensions
    )


def _platform_tcb(cpu_svn: bytes, pce_svn: int) -> dict[str, object]:
    return {"sgxtcbcomponents": _components(cpu_svn), "pcesvn": pce_svn}


def _components(svns: bytes) -> list[dict[str, int]]:
    return [{"svn": svn} for svn in svns]


def _level(tcb: Mapping[str, object], status: str, advisories: Iterable[str]) -> dict[str, object]:
    return {"tcb": tcb, "tcbDate": _EPOCH, "tcbStatus": status, "advisoryIDs": list(advisories)}


def _sgx_extension(
    ppid: bytes, cpu_svn: bytes, pce_svn: int, pce_id: str, fmspc: str
) -> x509.UnrecognizedExtension:
    """A platform's identity and versions, as in Intel's "SGX PCK Certificate and CRL Profile"."""
    tcb = [*map(core.Integer, [*cpu_svn, pce_svn]), core.OctetString(cpu_svn)]
    ids = [core.OctetString(bytes.fromhex(text)) for text in (pce_id, fmspc)]
    entries = [core.OctetString(ppid), _numbered(f"{_SGX_OID}.2", tcb), *ids, _STANDARD_TYPE]
    encoded = _numbered(_SGX_OID, entries).dump()
    return x509.UnrecognizedExtension(x509.ObjectIdentifier(_SGX_OID), encoded)


def _numbered(parent: str, values: list[object]) -> core.SequenceOf:
    pairs = ([core.ObjectIdentifier(f"{parent}.{n}"), v] for n, v in enumerate(values, start=1))
    return core.SequenceOf([core.SequenceOf(pair, spec=core.Any) for pair in pairs], spec=core.Any)
