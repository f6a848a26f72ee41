"""SGX as a kind of TEE: its claims, and the policy keys that name code by its signer."""

from datetime import datetime
from typing import ClassVar, cast

from attest.base.documents import Key, number
from attest.errors import Refused
from attest.evidence.shapes import DIGEST
from attest.evidence.verifier import ANY_TCB, Claims, CodeMatch, OwnClaims, Terms, Verifier
from attest.sgx import INTEL_ROOT, Collateral, QuoteVerifier, UnverifiedQuote, parse_quote


class SgxVerifier(Verifier):
    """DCAP quotes of SGX enclaves. attest.sgx.verifier has the argument."""

    vendor = "Intel"
    vendor_root = INTEL_ROOT
    collateral_type = Collateral
    measurement_name = "mrenclave"
    policy_keys: ClassVar = {
        "mrsigner": Key(DIGEST, "The code that may run, by its signer."),
        "product": Key(number(0, 0xFFFF), "The signer's product id."),
        "min_svn": Key(number(0, 0xFFFF), "The signer's lowest accepted security version."),
    }
    code_keys = tuple(policy_keys)

    def __init__(self, root: bytes) -> None:
        super().__init__(root)
        self._quotes = QuoteVerifier(root)

    def parse(self, evidence: bytes) -> UnverifiedQuote:
        if (quote := parse_quote(evidence)).tee != "sgx":
            raise Refused("unsupported-tee", "The quote is not from an SGX enclave.")
        return quote

    def _appraise(self, evidence: bytes, collateral: Collateral, at: datetime) -> Claims:
        self.parse(evidence)
        quote = self._quotes.verify(evidence, collateral, at=at, accept_tcb=ANY_TCB)
        return Claims(
            measurement=cast(str, quote.mrenclave),  # only a TDX quote has none
            report_data=quote.report_data,
            ppid=quote.ppid,
            tcb_status=quote.tcb_status,
            advisories=quote.advisory_ids,
            own={"mrsigner": quote.mrsigner, "product": quote.isv_prod_id, "svn": quote.isv_svn},
            report=quote,
        )

    @classmethod
    def match_code(cls, terms: Terms, claims: OwnClaims) -> CodeMatch:
        wanted = [terms.get(key) for key in cls.code_keys]
        shown = [claims.get(name) for name in ("mrsigner", "product", "svn")]
        return CodeMatch(
            None not in (*wanted, *shown)
            and shown[:2] == wanted[:2]
            and claims["svn"] >= wanted[2],
            "signer {} with product {} and SVN {} or more".format(*wanted),
            "signer {}, product {}, SVN {}".format(*shown),
        )
