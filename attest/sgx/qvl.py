"""The one call to dcap-qvl's verifier, with its errors given codes and plain words."""

from datetime import datetime
from typing import NamedTuple

import dcap_qvl
import msgspec

from attest.errors import Refused
from attest.sgx.collateral import Collateral

_UPDATE = "Update the host's BIOS, microcode and Intel platform software, then quote again."

# The first row whose text is in the error explains it. Any other error refuses all the same.
_EXPLANATIONS = (
    ("QE report validation", "bad-quoting-enclave", "The quoting enclave is in debug mode", ""),
    (
        "Debug mode",
        "debug-enclave",
        "The quote is from a debug enclave or trust domain, whose memory the host can read",
        "Build and launch it without debugging.",
    ),
    ("Revoked", "revoked-platform", "The platform, or its TCB level, is revoked", ""),
    ("ISV enclave report sig", "bad-signature", "The quote's signature does not match", ""),
    ("qe_report in quote", "bad-signature", "The PCK key did not sign the QE's report", ""),
    ("QE report hash", "bad-signature", "The QE does not vouch for the attestation key", ""),
    ("below minimum", "tcb-unknown", "The platform is older than any that Intel rates", _UPDATE),
    ("No matching TCB", "tcb-unknown", "The platform meets no TCB level that Intel rates", _UPDATE),
    ("QE ", "bad-quoting-enclave", "The quoting enclave is not the one in the QE identity", ""),
    ("TDX module", "bad-tdx-module", "The TDX module is not the one in the TCB info", ""),
    (
        "SEPT_VE_DISABLE",
        "unsafe-td",
        "The host may inject exceptions into this trust domain's private memory accesses",
        "Launch it with SEPT_VE_DISABLE set.",
    ),
    (
        "service TD",
        "unsafe-td",
        "A service TD, which nobody has appraised, is bound to this trust domain",
        "Launch it without a migration TD.",
    ),
    ("TD attributes", "unsafe-td", "The trust domain has attributes that are not allowed", ""),
    ("TcbInfo", "bad-collateral", "The TCB info cannot be used", ""),
    ("QeIdentity", "bad-collateral", "The QE identity cannot be used", ""),
    ("component count", "bad-collateral", "A TCB level has too few or too many components", ""),
)


class Rating(NamedTuple):
    """A platform's TCB status, and the advisories that apply to it."""

    tcb_status: str
    advisory_ids: tuple[str, ...]


def rate(raw: bytes, collateral: Collateral, root: bytes, at: datetime) -> Rating:
    """Return the TCB status of an authentic quote, however poor, or raise Refused."""
    try:
        theirs = dcap_qvl.QuoteCollateralV3(**msgspec.structs.asdict(collateral))
        report = dcap_qvl.verify_with_root_ca(raw, theirs, root, int(at.timestamp()))
    except ValueError as error:
        raise _refusal(" ".join(str(error).split())) from None
    return Rating(report.status, tuple(report.advisory_ids))


def _refusal(error: str) -> Refused:
    detail = error.removeprefix("Verification failed: ").replace(" Caused by:", ":")
    for text, code, cause, remedy in _EXPLANATIONS:
        if text in detail:
            return Refused(code, f"{cause} (dcap-qvl: {detail}).", remedy)
    return Refused("invalid-quote", f"The quote does not verify (dcap-qvl: {detail}).")
