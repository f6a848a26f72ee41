"""SEV-SNP as a kind of TEE: its claims and its policy keys.

On top of attest.snp.verifier's argument:

8. The report was made at VMPL 0. Stops: less privileged code in the VM speaking for the code that
   was measured.

The launch digest covers the firmware, the kernel, the initrd and the command line. HOST_DATA is the
host's word, and names the bundle only because the pinned image runs no other.
"""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple

from attest.base.documents import Key, Place, Table, choice, number
from attest.errors import Refused
from attest.evidence.shapes import PLATFORM, Several
from attest.evidence.verifier import NOT_RATED, Claims, Finding, OwnClaims, Terms, Verifier
from attest.evidence.vm import SnpEvidence, digests_key, judge_digest
from attest.snp import AMD_ROOT, PRODUCTS, AmdCollateral, AmdFamily, VerifiedReport, verify_report
from attest.snp.chains import TCB_OIDS, read_vek
from attest.snp.report import CHIP_ID_BYTES, Tcb, describe_tcb


class _MinimumTcb(Table):
    """Reads without the parts that are left out, since TOML cannot write None."""

    def read(self, value: object, place: Place) -> dict[str, Any]:
        return {part: n for part, n in super().read(value, place).items() if n is not None}


_PART = "The lowest security version of this part of the firmware."
_MINIMUM_TCB = _MinimumTcb(
    {part: Key(number(0, 255), _PART, required=part != "fmc") for part in TCB_OIDS}
)


class ClaimedChip(NamedTuple):
    """What a VEK's certificate says before it is checked."""

    family: AmdFamily
    platform_digest: bytes
    certified: datetime

    @classmethod
    def of(cls, der: bytes) -> "ClaimedChip":
        vek = read_vek(der)
        family, digest = AmdFamily(vek.product, vek.kind), hashlib.sha256(der).digest()
        return cls(family, digest, vek.certificate.not_before)


class AmdVerifier(Verifier):
    """What is the same for every TEE on an AMD chip."""

    vendor = "AMD"
    vendor_root = AMD_ROOT
    collateral_type = AmdCollateral
    platform_shape = PLATFORM
    rates_tcb = False
    policy_keys: ClassVar = {
        "products": Key(Several(choice(*PRODUCTS)), "The processors allowed."),
        "min_tcb": Key(_MINIMUM_TCB, "The oldest firmware allowed, by part. AMD rates none."),
    }
    required_keys: ClassVar[tuple[tuple[str, ...], ...]] = (("products",), ("min_tcb",))

    @classmethod
    def is_one_machine(cls, ppid: str) -> bool:
        """Under a VLEK it is no chip's id, and names all of a provider's machines."""
        return len(ppid) // 2 in CHIP_ID_BYTES.values()

    @classmethod
    def overlap(cls, terms: Terms, others: Terms) -> bool:
        """Products number their firmware differently."""
        return bool({*terms.get("products", PRODUCTS)} & {*others.get("products", PRODUCTS)})

    @classmethod
    def strictest(cls, key: str, values: Sequence[Any]) -> Any:
        if key == "products":
            return tuple(name for name in values[0] if all(name in v for v in values)) or None
        if key == "min_tcb":
            parts = [part for part in TCB_OIDS if any(part in value for value in values)]
            return {part: max(value.get(part, 0) for value in values) for part in parts}
        return super().strictest(key, values)

    @classmethod
    def judge(cls, key: str, wanted: Any, claims: OwnClaims) -> Finding:
        if key == "products":
            product = claims.get("product")
            detail = f"The processor is {product}; the grant allows {', '.join(wanted) or 'none'}."
            remedy = "Run on a listed product, or add a grant for this one."
            return Finding(key, product in wanted, detail, "product-not-allowed", remedy)
        if key == "min_tcb":
            return _judge_tcb(wanted, claims)
        return super().judge(key, wanted, claims)


def chip_claims(report: VerifiedReport) -> dict[str, Any]:
    """What `AmdVerifier`'s keys judge."""
    return {name: getattr(report, name) for name in ("product", "reported_tcb", "launch_tcb")}


def require_vmpl_zero(report: VerifiedReport) -> None:
    """Code can ask for a report at its own VMPL or a less privileged one, never a higher one."""
    if report.vmpl != 0:
        raise Refused(
            "wrong-vmpl",
            f"The report was made at VMPL {report.vmpl}, so the VM's first code did not vouch for "
            "it.",
            "Ask for the report at VMPL 0.",
        )


def _judge_tcb(least: Tcb, claims: OwnClaims) -> Finding:
    """The launch TCB counts too: an update does not undo what old firmware let a host do."""
    reported, launched = claims.get("reported_tcb") or {}, claims.get("launch_tcb") or {}
    # A part with no minimum, such as Turin's FMC in a grant that was written for Genoa, denies.
    passed = all(
        tcb and all(part in least and version >= least[part] for part, version in tcb.items())
        for tcb in (reported, launched)
    )
    return Finding(
        "min_tcb",
        passed,
        f"The reported TCB is {describe_tcb(reported) or 'not shown'}, and at launch it was "
        f"{describe_tcb(launched) or 'not shown'}; the grant's minimum is {describe_tcb(least)}.",
        "tcb-too-old",
        "Update the host's firmware and launch the VM again. min_tcb must name every part.",
    )


class SnpVerifier(AmdVerifier):
    """A VM that boots our image directly, with no paravisor."""

    policy_keys: ClassVar = {
        "launch_digest": digests_key("The firmware and the image, as the chip measures them."),
        **AmdVerifier.policy_keys,
    }
    required_keys = (("launch_digest",), *AmdVerifier.required_keys)
    boot_keys = ("launch_digest",)

    def parse(self, evidence: bytes) -> ClaimedChip:
        return ClaimedChip.of(SnpEvidence.from_bytes(evidence).vek)

    def _appraise(self, evidence: bytes, collateral: AmdCollateral, at: datetime) -> Claims:
        sent = SnpEvidence.from_bytes(evidence)
        report = verify_report(sent.report, sent.vek, collateral, at=at, root=self.root)
        require_vmpl_zero(report)  # 8
        boot = {"launch_digest": report.measurement}
        return Claims(
            measurement=report.host_data,
            report_data=report.report_data,
            ppid=report.platform,
            tcb_status=NOT_RATED,
            boot=boot,
            runner=sent.runner,
            own=boot | chip_claims(report) | sent.runner.own,
            report=report,
        )

    @classmethod
    def judge(cls, key: str, wanted: Any, claims: OwnClaims) -> Finding:
        if key == "launch_digest":
            return judge_digest(key, wanted, claims, "image-mismatch")
        return super().judge(key, wanted, claims)
