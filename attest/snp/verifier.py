"""Decides whether an SEV-SNP report is authentic.

The argument follows AMD's "SEV Secure Nested Paging Firmware ABI" and "VCEK Certificate and KDS
Interface" specifications. VEK stands for a VCEK or a VLEK.

1. The ARK is a pinned one, and it signed itself, the ASK or ASVK, and the CRL. Stops: a hierarchy
   of one's own making, the simulator included.
2. The CRL does not list that ASK or ASVK. Stops: keys that AMD has withdrawn.
3. That ASK signed the VCEK, or that ASVK the VLEK, for the ARK's product. Stops: a forged VEK, and
   a key from one product passing for another's.
4. Every certificate, and the CRL, is in date. Stops: an old CRL hiding a revocation.
5. The VEK signed the report, which names that kind of key and that product. Stops: forged or
   altered reports.
6. Each part of the reported TCB, and the chip's id, is the one in the VEK's certificate. Stops: a
   key taken from old firmware claiming new firmware, or from one chip claiming another.
7. The guest allows neither debugging nor a migration agent. Stops: a host that simply reads its
   memory, or has another guest export it.

Left to the caller: the measurement, HOST_DATA, the VMPL, that `report_data` binds a fresh nonce
and the peer's key, and a minimum TCB, since AMD rates none. The chain and the CRL must come from
the verifier's side, never from the attester.
"""

from datetime import datetime
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from attest.errors import Refused
from attest.evidence.validity import Dated, require_time_zone
from attest.snp import chains
from attest.snp.chains import AMD_ROOT, ISSUERS, Vek, read_vek
from attest.snp.collateral import AmdCollateral, AmdFamily, authenticate
from attest.snp.report import Report, UnverifiedReport, describe_tcb, parse_report
from attest.tpm.public import is_signed
from attest.tpm.structures import Algorithm

MAX_REMEMBERED_CHIPS = 1024

_SCALAR_BYTES = 72
_FETCH_AGAIN = "Get the certificate for this chip at its reported TCB."


class VerifiedReport(Report, frozen=True, kw_only=True):
    """A report that a chip under the trusted root really made. It may be a replay."""

    platform: str  # the VCEK's chip id, or else a digest of `provider`
    provider: str | None  # the cloud to which AMD issued the VLEK


class _CertifiedKey(Dated):
    """Exists only for a VEK that passed steps 1 to 3."""

    def __init__(self, der: bytes, collateral: AmdCollateral, root: bytes) -> None:
        self.vek = vek = read_vek(der)
        held = authenticate(collateral, root)  # 1
        role, issuer, family = vek.kind.upper(), ISSUERS[vek.kind], AmdFamily(vek.product, vek.kind)
        if held.is_revoked:  # 2
            raise Refused(
                "revoked-platform",
                f"AMD has revoked the {ISSUERS[held.family.key]} of {held.family.product} "
                f"with serial {held.issuer.serial:#08x}.",
                f"Get AMD's current chain, and a {role} that was issued under it.",
            )
        if family != held.family:  # 3
            raise Refused(
                "bad-collateral",
                f"The chain is for {held.family}, but the {role} is for {family}.",
                "Get the chain and the CRL for the report's platform.",
            )
        if vek.certificate.issuer != held.issuer.subject:
            issued = f"The {role} was issued by {vek.certificate.issuer.text!r}"
            raise chains.untrusted(f"{issued}, which is not under the trusted root.")
        if not chains.issued_by(vek.certificate, held.issuer):
            raise Refused(
                "bad-signature",
                f"The {issuer} did not sign the {role}, which is forged or from a former {issuer}.",
                _FETCH_AGAIN,
            )
        self.periods = [*held.periods, chains.period_of(vek.certificate, role)]


# A pure function of its arguments, so a further report from a chip costs one signature check.
_certified_key = lru_cache(maxsize=MAX_REMEMBERED_CHIPS)(_CertifiedKey)


def verify_report(
    raw: bytes, vek: bytes, collateral: AmdCollateral, *, at: datetime, root: bytes = AMD_ROOT
) -> VerifiedReport:
    """Return what the report proves as of `at`, or raise Refused. `vek` is a DER certificate."""
    require_time_zone(at)
    report = parse_report(raw, read_vek(vek).product)
    certified = _certified_key(vek, collateral, root)  # 1, 2, 3
    certified.require_current(at)  # 4
    _require_signed(report, certified.vek)  # 5
    _require_as_certified(report, certified.vek)  # 6
    _require_closed_to_host(report)  # 7
    return VerifiedReport(
        **{name: getattr(report, name) for name in Report.__struct_fields__},
        platform=certified.vek.platform,
        provider=certified.vek.provider,
    )


def _require_signed(report: UnverifiedReport, vek: Vek) -> None:
    role = vek.kind.upper()
    if report.signing_key != vek.kind:
        signer = f"a {report.signing_key.upper()}" if report.signing_key else "no key"
        raise Refused("bad-signature", f"The report says that {signer} signed it, not a {role}.")
    # R and S are little-endian. S takes in the reserved bytes after it, which must thus be zero.
    r = int.from_bytes(report.signature[:_SCALAR_BYTES], "little")
    s = int.from_bytes(report.signature[_SCALAR_BYTES:], "little")
    if not is_signed(vek.key, Algorithm.ECDSA, "sha384", encode_dss_signature(r, s), report.signed):
        raise Refused(
            "bad-signature",
            f"The report's signature does not match the {role}.",
            f"The report was changed, or the {role} is for another chip or TCB.",
        )
    if report.product != vek.product:
        raise Refused(
            "certificate-mismatch",
            f"The report names a {report.product} chip, but the {role} is for {vek.product}.",
        )


def _require_as_certified(report: UnverifiedReport, vek: Vek) -> None:
    if report.reported_tcb != vek.tcb:
        raise Refused(
            "certificate-mismatch",
            f"The report's TCB is {describe_tcb(report.reported_tcb)}, "
            f"but the {vek.kind.upper()} is for {describe_tcb(vek.tcb)}.",
            _FETCH_AGAIN,
        )
    # A host may blank the id in reports. The certificate still names the chip that signed.
    is_blank = not report.chip_id.strip("0")
    if vek.chip_id and not is_blank and report.chip_id != vek.chip_id.ljust(128, "0"):
        raise Refused(
            "certificate-mismatch",
            f"The report names the chip {report.chip_id}, but the VCEK is for {vek.chip_id}.",
            _FETCH_AGAIN,
        )


def _require_closed_to_host(report: UnverifiedReport) -> None:
    if report.debug:
        raise Refused(
            "debug-enclave",
            "The report is from a debug guest, whose memory the host can read.",
            "Launch it with bit 19 of the guest policy clear.",
        )
    if report.migrate_ma:
        raise Refused(
            "migration-agent",
            "The guest allows a migration agent, which nobody has appraised, to export its memory.",
            "Launch it with bit 18 of the guest policy clear.",
        )
