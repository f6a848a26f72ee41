"""Decides whether PCR values come from the vTPM of a genuine confidential VM.

The processor measures only the paravisor, which holds the vTPM. The guest's kernel shows only in
PCRs. The argument follows Microsoft's "Confidential VM guest attestation design".

1. The hardware's report is authentic: the caller has it from attest.snp or attest.sgx. On SEV-SNP
   it was made at VMPL 0. Stops: the guest, which runs at a lower privilege and can ask the chip
   for reports of its own, vouching for a key of its own.
2. Its REPORT_DATA is the hash of the claims. Stops: another vTPM's key, or a software TPM's,
   beside a genuine report.
3. The key that the claims name signed a quote, for the verifier's nonce and over these PCR values:
   attest.tpm.quote has that argument. Stops: another VM's vTPM, and a replay. The hardware's
   report may be as old as the boot, so the quote alone is fresh, and it carries the nonce and the
   PCRs under one signature.

Left to the caller: that the paravisor is one to trust. Anyone with such a processor can launch a
program that passes all three steps with any PCR values.
"""

from typing import Any

import msgspec

from attest.azure.hcl import ParavisorClaims, Processor, UnverifiedHclReport, read_claims
from attest.errors import Refused
from attest.sgx import VerifiedQuote
from attest.snp import VerifiedReport
from attest.snp.tee import require_vmpl_zero
from attest.tpm import Pcrs, verify_tpm_quote
from attest.tpm.pcr_files import pcrs_to_json

Hardware = VerifiedReport | VerifiedQuote


class VerifiedVm(msgspec.Struct, frozen=True, kw_only=True):
    """What a paravisor with this measurement says of its guest, for the verifier's nonce."""

    processor: Processor
    paravisor: str  # SEV-SNP's launch digest, or TDX's MRTD
    paravisor_id_key: str | None  # the digest of the key that signed an SEV-SNP launch, if any
    vm_configuration: dict[str, Any]
    user_data: str
    nonce: bytes
    pcrs: dict[str, dict[str, str]]  # only those that the vTPM signed
    hardware: Hardware


def verify_paravisor(hcl: UnverifiedHclReport, hardware: Hardware) -> ParavisorClaims:
    """Steps 1 and 2: the claims that the hardware vouches for. They say nothing of the guest."""
    if isinstance(hardware, VerifiedReport):
        require_vmpl_zero(hardware)  # 1
    processor = "snp" if isinstance(hardware, VerifiedReport) else hardware.tee
    if (processor, hardware.report_data) != (hcl.processor, hcl.report_data):  # 2
        raise Refused(
            "vtpm-not-bound",
            "The hardware's report does not vouch for the claims that name the vTPM's key.",
            "The claims were changed, or the report is from another VM.",
        )
    return read_claims(hcl.claims)


def verify_vm(
    hcl: UnverifiedHclReport,
    hardware: Hardware,
    message: bytes,
    signature: bytes,
    *,
    nonce: bytes,
    pcrs: Pcrs,
) -> VerifiedVm:
    """All three steps, for a TPMS_ATTEST and its TPMT_SIGNATURE. Raises Refused."""
    claims = verify_paravisor(hcl, hardware)  # 1, 2
    quoted = verify_tpm_quote(message, signature, ak=claims.ak, nonce=nonce, pcrs=pcrs)  # 3
    if isinstance(hardware, VerifiedReport):
        paravisor, id_key = hardware.measurement, hardware.id_key_digest
    else:
        paravisor, id_key = str(hardware.mrtd), ""
    return VerifiedVm(
        processor=hcl.processor,
        paravisor=paravisor,
        paravisor_id_key=id_key if id_key.strip("0") else None,
        vm_configuration=dict(claims.vm_configuration),
        user_data=claims.user_data,
        nonce=nonce,
        pcrs=pcrs_to_json(quoted.pcrs),
        hardware=hardware,
    )
