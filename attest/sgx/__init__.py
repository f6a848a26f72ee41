"""Appraisal of Intel SGX and TDX (DCAP) quotes. No I/O, and the time is an argument."""

from attest.evidence.verifier import ANY_TCB, TcbRefused, parse_tcb_statuses
from attest.sgx.chains import INTEL_ROOT
from attest.sgx.collateral import MAX_COLLATERAL_BYTES, Collateral, Family
from attest.sgx.quote import MAX_QUOTE_BYTES, Report, UnverifiedQuote, parse_quote
from attest.sgx.verifier import QuoteVerifier, VerifiedQuote, verify_quote

__all__ = [
    "ANY_TCB",
    "INTEL_ROOT",
    "MAX_COLLATERAL_BYTES",
    "MAX_QUOTE_BYTES",
    "Collateral",
    "Family",
    "QuoteVerifier",
    "Report",
    "TcbRefused",
    "UnverifiedQuote",
    "VerifiedQuote",
    "parse_quote",
    "parse_tcb_statuses",
    "verify_quote",
]
