"""Appraisal of a VM under Azure's paravisor, on SEV-SNP or TDX. No I/O."""

from attest.azure.hcl import MAX_HCL_REPORT_BYTES, UnverifiedHclReport, parse_hcl_report
from attest.azure.verifier import VerifiedVm, verify_paravisor, verify_vm

__all__ = [
    "MAX_HCL_REPORT_BYTES",
    "UnverifiedHclReport",
    "VerifiedVm",
    "parse_hcl_report",
    "verify_paravisor",
    "verify_vm",
]
