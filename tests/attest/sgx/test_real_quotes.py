"""Quotes from other people's machines, with the answers of Intel's verifier and dcap-qvl."""

import hashlib
import json
from datetime import timedelta

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from attest.sgx import ANY_TCB, INTEL_ROOT, Collateral, parse_quote, verify_quote
from tests.attest.sgx.support import REAL_SGX, REAL_TDX, flipped, refusal

CLAIMS = ("tee", "mrenclave", "mrsigner", "isv_prod_id", "isv_svn", "mrtd", "debug")
CAUSES = {
    "Debug mode": ("debug-enclave", "debug"),
    "No matching TCB level": ("tcb-unknown", "no TCB level"),
    "SEPT_VE_DISABLE": ("unsafe-td", "SEPT_VE_DISABLE"),
    "service TD": ("unsafe-td", "service TD"),
    "sgxtcbcomponents": ("bad-collateral", "version 2"),
}


def having(cases, *verdicts):
    chosen = [case for case in cases.values() if case.expected["verdict"] in verdicts]
    assert chosen
    return chosen


def assert_claims(quote, case):
    for name in CLAIMS:
        assert getattr(quote, name) == case.expected.get(name), (case.folder.name, name)
    assert quote.report_data.hex() == case.expected["report_data"]
    if "fmspc" in case.expected:
        assert (quote.fmspc, quote.ppid) == (case.expected["fmspc"], case.expected["ppid"])


def test_every_quote_parses_to_its_fields(cases):
    for case in cases.values():
        quote = parse_quote(case.quote)
        assert quote.version == case.expected["quote_version"]
        assert_claims(quote, case)


def test_authentic_quotes_verify_with_their_status_and_advisories(cases):
    for case in having(cases, "accept"):
        quote = verify_quote(case.quote, case.collateral, at=case.at, accept_tcb=ANY_TCB)
        assert quote.tcb_status == case.expected["tcb_status"]
        assert list(quote.advisory_ids) == case.expected["advisory_ids"]
        assert_claims(quote, case)


def test_by_default_only_up_to_date_platforms_pass(cases):
    for case in having(cases, "accept"):
        status, advisories = case.expected["tcb_status"], case.expected["advisory_ids"]
        if status == "UpToDate":
            assert verify_quote(case.quote, case.collateral, at=case.at).tcb_status == status
            continue
        refused = refusal(verify_quote, case.quote, case.collateral, at=case.at)
        assert refused.code == "tcb-status"
        assert all(word in refused.cause for word in [status, *advisories])
        assert f"add {status} to accept_tcb" in refused.remedy


def test_bad_and_disputed_quotes_are_refused_for_the_right_cause(cases):
    for case in having(cases, "reject", "disputed"):
        [(code, words)] = [why for key, why in CAUSES.items() if key in case.expected["reason"]]
        refused = refusal(verify_quote, case.quote, case.collateral, at=case.at, accept_tcb=ANY_TCB)
        assert refused.code == code, case.folder.name
        assert words in refused.cause


def test_real_evidence_fails_when_altered_stale_early_or_under_another_root(cases, vendor):
    for case in having(cases, "accept"):
        for code, quote, options in [
            ("bad-signature", flipped(case.quote, 400), {}),
            ("collateral-expired", case.quote, {"at": case.at + timedelta(days=31)}),
            ("collateral-not-yet-valid", case.quote, {"at": case.at - timedelta(days=31)}),
            ("untrusted-root", case.quote, {"root": vendor.root}),
        ]:
            options = {"at": case.at, "accept_tcb": ANY_TCB, **options}
            assert refusal(verify_quote, quote, case.collateral, **options).code == code


def test_another_familys_collateral_is_refused_naming_both(cases):
    sgx, tdx = cases[REAL_SGX], cases[REAL_TDX]
    refused = refusal(verify_quote, sgx.quote, tdx.collateral, at=tdx.at)
    assert refused.code == "bad-collateral"
    assert "SGX FMSPC 00606a000000" in refused.cause
    assert "TDX FMSPC b0c06f000000" in refused.cause


def test_collateral_cannot_supply_the_chain_that_a_quote_lacks(cases):
    donor = cases[REAL_SGX]
    document = json.loads(donor.collateral.to_json())
    document["pck_certificate_chain"] = parse_quote(donor.quote).certification_data.decode()
    collateral = Collateral.from_json(json.dumps(document))
    assert collateral == donor.collateral
    chainless = cases["nocollateral-sgx-encrypted-ppid-automata"].quote
    assert refusal(verify_quote, chainless, collateral, at=donor.at).code == "unsupported-quote"


def test_the_built_in_root_is_the_one_in_intels_chains(cases):
    fingerprint = "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3"
    assert hashlib.sha256(INTEL_ROOT).hexdigest() == fingerprint
    for case in having(cases, "accept"):
        chain = x509.load_pem_x509_certificates(case.collateral.tcb_info_issuer_chain.encode())
        assert chain[-1].public_bytes(Encoding.DER) == INTEL_ROOT
