"""Receipts: the signed record of one run. No I/O, and no clock is read.

A broker calls `read_closing` on what the enclave sends, and `sign`. Whoever trusts the broker
calls `open_receipt`, and an auditor calls `verify_receipt`.
"""

from attest.receipts.model import (
    MAX_CALLS,
    MAX_NAMES,
    MAX_RECEIPT_BYTES,
    Asserted,
    EnrolledHost,
    Evidence,
    HeldCall,
    InterimReceipt,
    LastCheckpoint,
    ModelUse,
    Observed,
    ObservedSoFar,
    Receipt,
    RelayedCall,
    Reported,
    Seen,
    ToolUse,
)
from attest.receipts.statement import open_interim_receipt, open_receipt, sign
from attest.receipts.verifier import (
    Expected,
    HeldFile,
    VerifiedInterimReceipt,
    VerifiedReceipt,
    read_closing,
    require_expected,
    verify_interim_receipt,
    verify_receipt,
)

__all__ = [
    "MAX_CALLS",
    "MAX_NAMES",
    "MAX_RECEIPT_BYTES",
    "Asserted",
    "EnrolledHost",
    "Evidence",
    "Expected",
    "HeldCall",
    "HeldFile",
    "InterimReceipt",
    "LastCheckpoint",
    "ModelUse",
    "Observed",
    "ObservedSoFar",
    "Receipt",
    "RelayedCall",
    "Reported",
    "Seen",
    "ToolUse",
    "VerifiedInterimReceipt",
    "VerifiedReceipt",
    "open_interim_receipt",
    "open_receipt",
    "read_closing",
    "require_expected",
    "sign",
    "verify_interim_receipt",
    "verify_receipt",
]
