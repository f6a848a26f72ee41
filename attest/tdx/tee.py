"""TDX as a kind of TEE: its claims and its policy keys. To accept evidence, all of this must hold:

1. The quote is a trust domain's, and passes attest.sgx.verifier's argument. Stops: forged quotes,
   revoked platforms, and trust domains that are open to their host.
2. The CCEL replays to RTMR0, RTMR1 and RTMR2. Stops: a false account of the boot, in the evidence
   that an auditor later reads.
3. RTMR3 holds the named bundle's event and no other. It is computed from zero, never from the log,
   where root could pass off the bundle that really ran as an event of the boot. Stops: root in the
   VM naming another bundle.

Left to the grant, which must pin them all: MRTD and RTMR0 for the firmware and the machine that it
was given, and RTMR1 and RTMR2 for the image.
"""

from datetime import datetime
from typing import Any, ClassVar, cast

from attest.errors import Refused
from attest.evidence.verifier import ANY_TCB, Claims, Finding, OwnClaims, Verifier
from attest.evidence.vm import TdxEvidence, digests_key, judge_digest, require_bundle
from attest.sgx import (
    INTEL_ROOT,
    Collateral,
    QuoteVerifier,
    UnverifiedQuote,
    VerifiedQuote,
    parse_quote,
)
from attest.tdx.ccel import replay_ccel

_FIRMWARE_KEYS = ("mrtd", "rtmr0")


def parse_td_quote(raw: bytes) -> UnverifiedQuote:
    """As `parse_quote`, but for a trust domain alone."""
    if (quote := parse_quote(raw)).tee != "tdx":
        raise Refused("unsupported-tee", "The quote is not from a TDX trust domain.")
    return quote


class TrustDomainVerifier(Verifier):
    """What is the same for every TEE in a trust domain."""

    vendor = "Intel"
    vendor_root = INTEL_ROOT
    collateral_type = Collateral

    def __init__(self, root: bytes) -> None:
        super().__init__(root)
        self._quotes = QuoteVerifier(root)

    def _verify_quote(self, raw: bytes, collateral: Collateral, at: datetime) -> VerifiedQuote:
        parse_td_quote(raw)
        return self._quotes.verify(raw, collateral, at=at, accept_tcb=ANY_TCB)


class TdxVerifier(TrustDomainVerifier):
    """A trust domain that boots our image directly, with no paravisor."""

    policy_keys: ClassVar = {
        "mrtd": digests_key("The firmware."),
        "rtmr0": digests_key("The firmware's configuration, and the VM's ACPI tables."),
        "rtmr1": digests_key("The kernel."),
        "rtmr2": digests_key("The command line, with the root's hash, and the initrd."),
    }
    required_keys = tuple((key,) for key in policy_keys)
    boot_keys = tuple(policy_keys)

    def parse(self, evidence: bytes) -> UnverifiedQuote:
        return parse_td_quote(TdxEvidence.from_bytes(evidence).quote)

    def _appraise(self, evidence: bytes, collateral: Collateral, at: datetime) -> Claims:
        sent = TdxEvidence.from_bytes(evidence)
        quote = self._verify_quote(sent.quote, collateral, at)  # 1
        *booted, rtmr3 = cast(tuple[str, ...], quote.rtmrs)  # only an SGX quote has none
        replay_ccel(sent.ccel).check_against(booted)  # 2
        bundle = require_bundle(sent.bundle, "RTMR3", bytes.fromhex(rtmr3), "sha384")  # 3
        boot = dict(zip(self.policy_keys, [cast(str, quote.mrtd), *booted], strict=True))
        return Claims(
            measurement=bundle,
            report_data=quote.report_data,
            ppid=quote.ppid,
            tcb_status=quote.tcb_status,
            advisories=quote.advisory_ids,
            boot=boot,
            runner=sent.runner,
            own=boot | sent.runner.own,
            report=quote,
        )

    @classmethod
    def judge(cls, key: str, wanted: Any, claims: OwnClaims) -> Finding:
        code = "firmware-mismatch" if key in _FIRMWARE_KEYS else "image-mismatch"
        return judge_digest(key, wanted, claims, code)
