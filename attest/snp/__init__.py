"""Appraisal of AMD SEV-SNP reports. No I/O, and the time is an argument."""

from attest.snp.chains import AMD_ROOT
from attest.snp.collateral import AmdCollateral, AmdFamily
from attest.snp.report import PRODUCTS, UnverifiedReport, parse_report
from attest.snp.verifier import VerifiedReport, verify_report

__all__ = [
    "AMD_ROOT",
    "PRODUCTS",
    "AmdCollateral",
    "AmdFamily",
    "UnverifiedReport",
    "VerifiedReport",
    "parse_report",
    "verify_report",
]
