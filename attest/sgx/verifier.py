"""Decides whether a quote is authentic, and its platform good enough.

The argument follows Intel's "ECDSA Quote Library API" and its Quote Verification Library. Steps 4
to 6 are dcap-qvl's. The guards are checks that dcap-qvl does not make: those of steps 2 and 3 are
Intel's, and that of step 5 is Gramine's (tools/sgx/common/quote.c).

1. The quote's PCK certificate chains to the trusted root. Stops: a platform of one's own making,
   the simulator included.
2. The root stands behind the collateral, and (guard) the TCB Signing certificate itself signed the
   TCB info and the QE identity. Stops: a key taken from one broken platform rating all platforms.
3. The collateral is for this platform's TEE, FMSPC, CA and (guard) PCE-ID, and every part of it is
   in date, (guard) the CRLs' start dates too. Stops: borrowing a kinder verdict from another
   family or another time.
4. No certificate is revoked; the PCK key signed the report of the quoting enclave (QE) that the QE
   identity describes; that report vouches for the attestation key; and that key signed the quote.
   Stops: forged or altered reports, and any other enclave posing as the QE.
5. The workload is not open to debugging, and (guard) an enclave is initialised, runs in 64-bit mode
   and has neither the provisioning key nor the launch key. Stops: a host that simply reads its
   memory, or that launches the measured pages in a mode or with powers that nobody meant.
6. The platform, the QE and any TDX module each meet a TCB level in every component, and none of
   those levels is revoked. Stops: known-broken microcode.
7. The caller accepts the resulting status.

Left to the caller: that the measurement is the right one, and that `report_data` binds a fresh
nonce and the peer's key. Collateral must come from the verifier's side, never from the attester.
"""

import threading
from collections import OrderedDict
from collections.abc import Collection
from datetime import datetime

import dcap_qvl
import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from attest.errors import Refused
from attest.evidence.validity import require_time_zone
from attest.evidence.verifier import DEFAULT_TCB, require_tcb
from attest.sgx.chains import INTEL_ROOT, signed_by
from attest.sgx.collateral import Collateral
from attest.sgx.endorsements import Endorsements, authenticate
from attest.sgx.quote import Report, UnverifiedQuote, parse_quote
from attest.wire.keys import CURVE

MAX_REMEMBERED_PLATFORMS = 1024

# An attribute's name in Intel's manual, its bit, and whether it must be set.
_ATTRIBUTES = (
    ("INIT", 0x01, True),
    ("MODE64BIT", 0x04, True),
    ("PROVISIONKEY", 0x10, False),
    ("EINITTOKEN_KEY", 0x20, False),
)

_UPDATE = "Update the host's BIOS, microcode and Intel platform software, then quote again."

# The first row whose text is in dcap-qvl's error explains it. Any other error refuses all the same.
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


class VerifiedQuote(Report, frozen=True, kw_only=True):
    """A report that a platform under the trusted root really made. It may be a replay."""

    tcb_status: str
    advisory_ids: tuple[str, ...]
    ppid: str
    fmspc: str


class _Appraisal:
    """Exists only for a quote that passed steps 1 to 6, and stands from `start` until `end`."""

    def __init__(
        self, raw: bytes, quote: UnverifiedQuote, collateral: Collateral, root: bytes, at: datetime
    ) -> None:
        pck_periods = quote.pck.authenticate(root)  # 1
        endorsements = authenticate(collateral, root)  # 2
        _require_same_platform(quote, endorsements)  # 3
        periods = [*endorsements.periods, *pck_periods]
        for period in periods:
            period.require(at)
        self.tcb_status, advisories = _rate(raw, collateral, root, at)  # 4, 5 and 6
        self.advisory_ids = tuple(advisories)
        if quote.sgx_flags is not None:
            _require_safe_attributes(quote.sgx_flags)  # 5
        self.ppid, self.fmspc = quote.ppid, quote.fmspc
        point = b"\x04" + quote.attestation_key
        self.attestation_key = ec.EllipticCurvePublicKey.from_encoded_point(CURVE, point)
        self.start = max(period.start for period in periods)
        self.end = min(period.end for period in periods)


def verify_quote(
    raw: bytes,
    collateral: Collateral,
    *,
    at: datetime,
    root: bytes = INTEL_ROOT,
    accept_tcb: Collection[str] = DEFAULT_TCB,
) -> VerifiedQuote:
    """Return what the quote proves as of `at`, or raise Refused."""
    return QuoteVerifier(root).verify(raw, collateral, at=at, accept_tcb=accept_tcb)


class QuoteVerifier:
    """Verifies quotes, for one signature check each once it knows their platform.

    An appraisal is used again only for the same collateral, within the dates of all that it
    rested on, and for a quote that differs in nothing but the workload's identity, its data and a
    good signature over them. Anything else takes the full path, so only that path words a refusal
    of steps 1 to 6. Safe to share between threads.
    """

    def __init__(self, root: bytes = INTEL_ROOT, capacity: int = MAX_REMEMBERED_PLATFORMS) -> None:
        self._root = root
        self._capacity = capacity
        self._known: OrderedDict[tuple[bytes, Collateral], _Appraisal] = OrderedDict()
        self._lock = threading.Lock()

    def verify(
        self,
        raw: bytes,
        collateral: Collateral,
        *,
        at: datetime,
        accept_tcb: Collection[str] = DEFAULT_TCB,
    ) -> VerifiedQuote:
        require_time_zone(at)
        quote = parse_quote(raw)
        key = (quote.platform_digest, collateral)
        appraisal = self._known.get(key)
        if not (
            appraisal
            and appraisal.start <= at < appraisal.end
            and signed_by(appraisal.attestation_key, quote.signature, quote.signed)
        ):
            appraisal = _Appraisal(raw, quote, collateral, self._root, at)
        with self._lock:
            self._known[key] = appraisal
            self._known.move_to_end(key)
            if len(self._known) > self._capacity:
                self._known.popitem(last=False)
        require_tcb(appraisal.tcb_status, appraisal.advisory_ids, accept_tcb)  # 7
        return VerifiedQuote(
            **{name: getattr(quote, name) for name in Report.__struct_fields__},
            tcb_status=appraisal.tcb_status,
            advisory_ids=appraisal.advisory_ids,
            ppid=appraisal.ppid,
            fmspc=appraisal.fmspc,
        )


def _rate(raw: bytes, collateral: Collateral, root: bytes, at: datetime) -> tuple[str, list[str]]:
    """The one call to dcap-qvl's verifier: the TCB status, however poor, and the advisories."""
    try:
        theirs = dcap_qvl.QuoteCollateralV3(**msgspec.structs.asdict(collateral))
        report = dcap_qvl.verify_with_root_ca(raw, theirs, root, int(at.timestamp()))
    except ValueError as error:
        detail = " ".join(str(error).split()).removeprefix("Verification failed: ")
        detail = detail.replace(" Caused by:", ":")
        for text, code, cause, remedy in _EXPLANATIONS:
            if text in detail:
                raise Refused(code, f"{cause} (dcap-qvl: {detail}).", remedy) from None
        raise Refused("invalid-quote", f"The quote does not verify (dcap-qvl: {detail}).") from None
    return report.status, report.advisory_ids


def _require_same_platform(quote: UnverifiedQuote, endorsements: Endorsements) -> None:
    theirs = f"{endorsements.family} with PCE-ID {endorsements.pce_id}"
    ours = f"{quote.family} with PCE-ID {quote.pck.pce_id}"
    if theirs != ours:
        raise Refused(
            "bad-collateral",
            f"The collateral is for {theirs}, but the quote is from {ours}.",
            "Get the collateral for the quote's platform.",
        )


def _require_safe_attributes(flags: int) -> None:
    wrong = [
        f"{name} is {'clear' if wanted else 'set'}"
        for name, bit, wanted in _ATTRIBUTES
        if bool(flags & bit) != wanted
    ]
    if wrong:
        raise Refused(
            "unsafe-enclave",
            f"The enclave was launched with unsafe attributes: {', '.join(wrong)}.",
            "Launch it as a 64-bit enclave, without the provisioning key or the launch key.",
        )
