"""A VM with a paravisor's vTPM as a kind of TEE, once for each processor.

On top of attest.azure.verifier's argument:

4. The quoted BUNDLE_PCR holds the named bundle's event and no other. Stops: root in the VM naming
   another bundle.

Left to the grant, which must pin them: the paravisor, and the PCRs that show the image.
"""

from datetime import datetime
from typing import Any, ClassVar

from attest.azure.hcl import parse_hcl_report
from attest.azure.verifier import Hardware, VerifiedVm, verify_vm
from attest.base.documents import BOOLEAN, Key
from attest.evidence.runner import BUNDLE_PCR
from attest.evidence.verifier import NOT_RATED, Claims, Finding, OwnClaims
from attest.evidence.vm import (
    AzureEvidence,
    AzureSnpEvidence,
    AzureTdxEvidence,
    digests_key,
    judge_digest,
    require_bundle,
)
from attest.sgx import Collateral, UnverifiedQuote
from attest.snp import AmdCollateral, verify_report
from attest.snp.tee import AmdVerifier, ClaimedChip, chip_claims
from attest.tdx.tee import TrustDomainVerifier, parse_td_quote
from attest.tpm.quote import parse_tpm_quote
from attest.tpm.structures import without_size_prefix

# The drivers and option ROMs that the firmware ran, which could forge the rest; every program that
# it booted; and the initrd and the command line, as Linux measures them.
IMAGE_PCRS = (2, 4, 9)

DRIVERS_KEY, STORED_KEY = "vtpm_pcr2", "vtpm_persisted"

_PCR_KEYS = {index: f"vtpm_pcr{index}" for index in range(BUNDLE_PCR)}
_IMAGE_KEYS = tuple(_PCR_KEYS[index] for index in IMAGE_PCRS)
# By policy key: the member of the paravisor's `vm-configuration`, and its meaning.
_SETTINGS = {
    "vm_console": ("console-enabled", "Whether the VM has a serial console."),
    "vm_secure_boot": ("secure-boot", "Whether the VM's firmware enforces Secure Boot."),
    STORED_KEY: ("tpm-persisted", "Whether the vTPM's state is stored outside the VM."),
}
_OTHER_DRIVERS = (
    "Some of Azure's firmware records its own drivers there, but a host's driver could forge the "
    f"whole boot. Add --boot {DRIVERS_KEY}=HEX only from the VM that you took the paravisor from."
)
_KEYS = {
    "paravisor": digests_key("The paravisor, by its launch digest or MRTD."),
    **{key: digests_key(f"The vTPM's SHA-256 PCR {n}.", 64) for n, key in _PCR_KEYS.items()},
    **{key: Key(BOOLEAN, meaning) for key, (_, meaning) in _SETTINGS.items()},
}


def _verify(sent: AzureEvidence, hardware: Hardware) -> VerifiedVm:
    """The quote's own nonce becomes the report data, which `Verifier.verify` then compares."""
    quote, hcl = sent.tpm_quote, parse_hcl_report(sent.hcl_report)
    nonce = parse_tpm_quote(without_size_prefix(quote.message)).nonce
    return verify_vm(hcl, hardware, quote.message, quote.signature, nonce=nonce, pcrs=quote.bank)


def _claims(sent: AzureEvidence, vm: VerifiedVm, own: OwnClaims, **platform: Any) -> Claims:
    pcrs = {int(index): value for index, value in vm.pcrs.get("sha256", {}).items()}
    fixed = bytes.fromhex(pcrs.get(BUNDLE_PCR, ""))
    quoted = {key: pcrs[index] for index, key in _PCR_KEYS.items() if index in pcrs}
    shown = vm.vm_configuration
    settings = {key: shown[name] for key, (name, _) in _SETTINGS.items() if name in shown}
    return Claims(
        measurement=require_bundle(sent.bundle, f"PCR {BUNDLE_PCR}", fixed, "sha256"),  # 4
        report_data=vm.nonce.ljust(64, b"\0"),  # a vTPM takes a nonce of at most 50 bytes
        boot={"paravisor": vm.paravisor} | {key: quoted.get(key, "") for key in _IMAGE_KEYS},
        runner=sent.runner,
        own={"paravisor": vm.paravisor, **quoted, **settings, **own, **sent.runner.own},
        report=vm,
        **platform,
    )


def _judge(key: str, wanted: Any, claims: OwnClaims) -> Finding:
    if key in _SETTINGS:
        seen = claims.get(key, "not shown")
        detail = f"The VM's {key} is {str(seen).lower()}; the grant wants {str(wanted).lower()}."
        remedy = f"Create the VM with that setting, or change the grant's {key}."
        return Finding(key, seen is wanted, detail, "vm-configuration", remedy)
    if key == DRIVERS_KEY:
        return judge_digest(key, wanted, claims, "firmware-mismatch", _OTHER_DRIVERS)
    code = "image-mismatch" if key in _PCR_KEYS.values() else "paravisor-mismatch"
    return judge_digest(key, wanted, claims, code)


class AzureSnpVerifier(AmdVerifier):
    """A paravisor on SEV-SNP."""

    policy_keys: ClassVar = {
        "paravisor_id_key": digests_key("The paravisor, by the key that signs its launches."),
        **_KEYS,
        **AmdVerifier.policy_keys,
    }
    required_keys = (
        ("paravisor", "paravisor_id_key"),
        *((key,) for key in _IMAGE_KEYS),
        *AmdVerifier.required_keys,
    )
    boot_keys = ("paravisor", "paravisor_id_key", *_PCR_KEYS.values())

    def parse(self, evidence: bytes) -> ClaimedChip:
        return ClaimedChip.of(AzureSnpEvidence.from_bytes(evidence).vek)

    def _appraise(self, evidence: bytes, collateral: AmdCollateral, at: datetime) -> Claims:
        sent = AzureSnpEvidence.from_bytes(evidence)
        raw = parse_hcl_report(sent.hcl_report).hardware_report
        report = verify_report(raw, sent.vek, collateral, at=at, root=self.root)
        vm = _verify(sent, report)
        own = {"paravisor_id_key": vm.paravisor_id_key, **chip_claims(report)}
        return _claims(sent, vm, own, ppid=report.platform, tcb_status=NOT_RATED)

    @classmethod
    def judge(cls, key: str, wanted: Any, claims: OwnClaims) -> Finding:
        return (super().judge if key in AmdVerifier.policy_keys else _judge)(key, wanted, claims)


class AzureTdxVerifier(TrustDomainVerifier):
    """A paravisor on TDX."""

    policy_keys: ClassVar = _KEYS
    required_keys = tuple((key,) for key in ("paravisor", *_IMAGE_KEYS))
    boot_keys = ("paravisor", *_PCR_KEYS.values())

    def parse(self, evidence: bytes) -> UnverifiedQuote:
        return parse_td_quote(AzureTdxEvidence.from_bytes(evidence).td_quote)

    def _appraise(self, evidence: bytes, collateral: Collateral, at: datetime) -> Claims:
        sent = AzureTdxEvidence.from_bytes(evidence)
        quote = self._verify_quote(sent.td_quote, collateral, at)
        rating = {"tcb_status": quote.tcb_status, "advisories": quote.advisory_ids}
        return _claims(sent, _verify(sent, quote), {}, ppid=quote.ppid, **rating)

    @classmethod
    def judge(cls, key: str, wanted: Any, claims: OwnClaims) -> Finding:
        return _judge(key, wanted, claims)
