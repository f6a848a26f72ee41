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
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec

from attest.errors import BadInput, Refused
from attest.evidence.tcb import DEFAULT_TCB, require_tcb
from attest.sgx import qvl
from attest.sgx.chains import signed_by
from attest.sgx.collateral import Collateral
from attest.sgx.endorsements import Endorsements, authenticate
from attest.sgx.quote import Report, UnverifiedQuote, parse_quote
from attest.sgx.root import INTEL_ROOT
from attest.wire.keys import CURVE

MAX_REMEMBERED_PLATFORMS = 1024

# An attribute's name in Intel's manual, its bit, and whether it must be set.
_ATTRIBUTES = (
    ("INIT", 0x01, True),
    ("MODE64BIT", 0x04, True),
    ("PROVISIONKEY", 0x10, False),
    ("EINITTOKEN_KEY", 0x20, False),
)


class VerifiedQuote(Report, frozen=True, kw_only=True):
    """A report that a platform under the trusted root really made. It may be a replay."""

    tcb_status: str
    advisory_ids: tuple[str, ...]
    ppid: str
    fmspc: str


class _Appraisal(NamedTuple):
    """The outcome of steps 1 to 6, and the time through which it stands."""

    rating: qvl.Rating
    ppid: str
    fmspc: str
    attestation_key: ec.EllipticCurvePublicKey
    start: datetime
    end: datetime


def verify_quote(
    raw: bytes,
    collateral: Collateral,
    *,
    at: datetime,
    root: bytes = INTEL_ROOT,
    accept_tcb: Collection[str] = DEFAULT_TCB,
) -> VerifiedQuote:
    """Return what the quote proves as of `at`, or raise Refused."""
    _require_zone(at)
    quote = parse_quote(raw)
    return _conclude(quote, _appraise(raw, quote, collateral, root, at), accept_tcb)


class QuoteVerifier:
    """Gives `verify_quote`'s answers, for one signature check once it knows a platform.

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
        _require_zone(at)
        quote = parse_quote(raw)
        key = (quote.platform_digest, collateral)
        appraisal = self._known.get(key)
        if not (
            appraisal
            and appraisal.start <= at < appraisal.end
            and signed_by(appraisal.attestation_key, quote.signature, quote.signed)
        ):
            appraisal = _appraise(raw, quote, collateral, self._root, at)
        with self._lock:
            self._known[key] = appraisal
            self._known.move_to_end(key)
            if len(self._known) > self._capacity:
                self._known.popitem(last=False)
        return _conclude(quote, appraisal, accept_tcb)


def _appraise(
    raw: bytes, quote: UnverifiedQuote, collateral: Collateral, root: bytes, at: datetime
) -> _Appraisal:
    pck_periods = quote.pck.authenticate(root)  # 1
    endorsements = authenticate(collateral, root)  # 2
    _require_same_platform(quote, endorsements)  # 3
    periods = [*endorsements.periods, *pck_periods]
    for period in periods:
        period.require(at)
    rating = qvl.rate(raw, collateral, root, at)  # 4, 5 and 6
    if quote.sgx_flags is not None:
        _require_safe_attributes(quote.sgx_flags)  # 5
    return _Appraisal(
        rating,
        quote.ppid,
        quote.fmspc,
        ec.EllipticCurvePublicKey.from_encoded_point(CURVE, b"\x04" + quote.attestation_key),
        start=max(period.start for period in periods),
        end=min(period.end for period in periods),
    )


def _conclude(
    quote: UnverifiedQuote, appraisal: _Appraisal, accept_tcb: Collection[str]
) -> VerifiedQuote:
    status, advisory_ids = appraisal.rating
    require_tcb(status, advisory_ids, accept_tcb)  # 7
    return VerifiedQuote(
        **{name: getattr(quote, name) for name in Report.__struct_fields__},
        tcb_status=status,
        advisory_ids=advisory_ids,
        ppid=appraisal.ppid,
        fmspc=appraisal.fmspc,
    )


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


def _require_zone(at: datetime) -> None:
    if at.utcoffset() is None:
        raise BadInput("The time of verification has no time zone.", "Use datetime.now(UTC).")
