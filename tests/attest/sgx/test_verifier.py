"""Each step of the verifier's argument, against well-signed lies."""

import struct
from datetime import timedelta

import dcap_qvl
import pytest
from msgspec.structs import replace

from attest.base.certificates import Credential
from attest.errors import BadInput
from attest.sgx import ANY_TCB, parse_quote, parse_tcb_statuses, verify_quote
from attest.sgx.chains import PCK_LEAF, TCB_SIGNER
from sim.sgx.vendor import CPU_SVN, PCE_SVN, QuotingEnclave, Vendor
from tests.attest.sgx.support import (
    MRENCLAVE,
    NOW,
    amended,
    flipped,
    quote_of,
    refusal,
    tdx_evidence,
)

DAY, SECOND = timedelta(days=1), timedelta(seconds=1)
DOCUMENTS = ["tcb_info", "qe_identity"]
AROUND_NOW = {"not_before": NOW - DAY, "not_after": NOW + DAY}


@pytest.fixture
def verify(vendor, platform, collateral):
    def verify(quote=None, collateral=collateral, **options):
        options = {"at": NOW, "root": vendor.root, **options}
        return verify_quote(quote or quote_of(platform), collateral, **options)

    return verify


@pytest.fixture
def unguarded(vendor, platform):
    """dcap-qvl's own verdict, which shows that a guard is what refuses."""

    def status(collateral, quote=None):
        theirs = dcap_qvl.QuoteCollateralV3.from_json(collateral.to_json().decode())
        quote = quote or quote_of(platform)
        return dcap_qvl.verify_with_root_ca(quote, theirs, vendor.root, int(NOW.timestamp())).status

    return status


def test_a_simulated_quote_yields_what_was_put_in(verify, platform):
    quote = verify(quote_of(platform, mrsigner=b"s" * 32, isv_prod_id=258, isv_svn=772))
    assert (quote.tee, quote.tcb_status, quote.advisory_ids) == ("sgx", "UpToDate", ())
    assert (quote.mrenclave, quote.mrsigner) == (MRENCLAVE.hex(), "73" * 32)
    assert (quote.isv_prod_id, quote.isv_svn, quote.debug) == (258, 772, False)
    assert quote.report_data == b"hello".ljust(64, b"\0")
    assert quote.ppid == platform.ppid


def test_simulated_evidence_is_refused_under_intels_root(platform, collateral):
    refused = refusal(verify_quote, quote_of(platform), collateral, at=NOW)
    assert refused.code == "untrusted-root"
    assert "SIMULATED" in refused.cause


def test_a_lookalike_vendor_is_refused(verify):
    other = Vendor.create()
    assert refusal(verify, quote_of(other.make_platform())).code == "untrusted-root"
    assert refusal(verify, collateral=other.collateral(at=NOW)).code == "untrusted-root"


def test_appending_the_trusted_root_to_a_forged_chain_does_not_help(verify, vendor):
    forger = Vendor.create()._replace(root_ca=vendor.root_ca)
    for code, evidence in [
        ("bad-signature", {"quote": quote_of(forger.make_platform())}),
        ("bad-collateral", {"collateral": forger.collateral(at=NOW)}),
    ]:
        refused = refusal(verify, **evidence)
        assert refused.code == code
        assert "forged" in refused.cause


def test_a_chain_that_two_pem_readers_would_read_differently_is_refused(verify, vendor, platform):
    chain = parse_quote(quote_of(platform)).certification_data
    other = parse_quote(quote_of(vendor.make_platform())).certification_data
    disguised = chain[: chain.index(b"-----BEGIN", 1)].replace(b"CERTIFICATE", b"X") + other
    start = platform.certification[: -len(chain) - 4]
    liar = replace(platform, certification=start + struct.pack("<I", len(disguised)) + disguised)
    refused = refusal(verify, quote_of(liar))
    assert refused.code == "malformed-quote"
    assert "plain list" in refused.cause


@pytest.mark.parametrize(
    ("offset", "words"),
    [
        (48 + 64, "quote's signature"),  # MRENCLAVE
        (48 + 320, "quote's signature"),  # report data
        (436, "quote's signature"),
        (500, "attestation key"),
        (564 + 64, "QE's report"),
        (1014, "attestation key"),  # authentication data
    ],
)
def test_an_altered_quote_is_refused(verify, platform, offset, words):
    refused = refusal(verify, flipped(quote_of(platform), offset))
    assert refused.code == "bad-signature"
    assert words in refused.cause


def test_a_debug_enclave_is_refused(verify, platform):
    assert refusal(verify, quote_of(platform, debug=True)).code == "debug-enclave"


def test_revoked_is_never_accepted(verify, vendor, platform):
    for fault in [{"revoked": [platform]}, {"tcb_status": "Revoked"}]:
        collateral = vendor.collateral(at=NOW, **fault)
        refused = refusal(verify, collateral=collateral, accept_tcb=[*ANY_TCB, "Revoked"])
        assert refused.code == "revoked-platform"
    assert verify(collateral=vendor.collateral(at=NOW, revoked=[vendor.make_platform()]))


@pytest.mark.parametrize("signer", ["pck_ca", "tcb_signer"])
def test_a_revoked_signer_voids_the_collateral(verify, vendor, signer):
    collateral = vendor.collateral(at=NOW, revoked_signers=[getattr(vendor, signer)])
    refused = refusal(verify, collateral=collateral)
    assert refused.code == "bad-collateral"
    assert "revoked" in refused.cause


def test_a_status_passes_only_if_it_is_listed(verify, vendor):
    collateral = vendor.collateral(at=NOW, tcb_status="OutOfDate", advisories=["SA-1", "SA-2"])
    for accepted in [["UpToDate"], [], "OutOfDateConfigurationNeeded"]:
        refused = refusal(verify, collateral=collateral, accept_tcb=accepted)
        assert (refused.code, refused.tcb_status) == ("tcb-status", "OutOfDate")
        assert "SA-1, SA-2" in refused.cause
    assert verify(collateral=collateral, accept_tcb=["OutOfDate"]).advisory_ids == ("SA-1", "SA-2")


def test_statuses_are_read_as_people_type_them():
    assert parse_tcb_statuses([" uptodate", "OUT_OF_DATE", "UpToDate"]) == ("UpToDate", "OutOfDate")
    assert "Revoked" not in parse_tcb_statuses(["ANY"])
    with pytest.raises(BadInput, match="never be accepted"):
        parse_tcb_statuses(["Revoked"])
    with pytest.raises(BadInput, match="not a TCB status"):
        parse_tcb_statuses(["Fine"])


def test_collateral_holds_from_its_issue_until_just_before_its_expiry(verify, vendor):
    collateral = vendor.collateral(at=NOW, lifetime=DAY)
    issued = NOW - timedelta(hours=1)
    assert verify(collateral=collateral, at=issued)
    assert verify(collateral=collateral, at=NOW + DAY - SECOND)
    early = refusal(verify, collateral=collateral, at=issued - SECOND)
    assert early.code == "collateral-not-yet-valid"
    assert refusal(verify, collateral=collateral, at=NOW + DAY).code == "collateral-expired"


def test_a_time_without_a_zone_is_not_guessed_at(verify):
    with pytest.raises(BadInput, match="time zone"):
        verify(at=NOW.replace(tzinfo=None))


@pytest.mark.parametrize("field", DOCUMENTS)
def test_edited_collateral_is_refused(verify, collateral, field):
    text = getattr(collateral, field).replace("OutOfDate", "UpToDate")
    refused = refusal(verify, collateral=replace(collateral, **{field: text}))
    assert refused.code == "bad-collateral"
    assert "signature" in refused.cause


@pytest.mark.parametrize("field", ["pck_crl", "root_ca_crl"])
def test_a_crl_from_another_issuer_is_refused(verify, collateral, field):
    crl = getattr(Vendor.create().collateral(at=NOW), field)
    refused = refusal(verify, collateral=replace(collateral, **{field: crl}))
    assert refused.code == "bad-collateral"
    assert "CRL was not signed by" in refused.cause


@pytest.mark.parametrize("field", DOCUMENTS)
@pytest.mark.parametrize("name", [PCK_LEAF, TCB_SIGNER])
def test_guard_a_platforms_key_cannot_sign_collateral(
    verify, unguarded, vendor, collateral, field, name
):
    leaf = Credential.create(name, vendor.pck_ca, **AROUND_NOW)
    chain = leaf.certificate_pem + collateral.pck_crl_issuer_chain
    forged = amended(collateral, field, leaf, chain=chain)
    assert unguarded(forged) == "UpToDate"
    refused = refusal(verify, collateral=forged)
    assert refused.code == "bad-collateral"
    assert f"it must be {TCB_SIGNER}" in refused.cause


def test_guard_the_pce_id_must_match(verify, unguarded, vendor, collateral):
    quote = quote_of(vendor.make_platform(pce_id="0001"))
    assert unguarded(collateral, quote) == "UpToDate"
    refused = refusal(verify, quote)
    assert refused.code == "bad-collateral"
    assert "PCE-ID 0001" in refused.cause


@pytest.mark.parametrize("field", ["pck_crl", "root_ca_crl"])
def test_guard_a_crl_cannot_be_dated_in_the_future(verify, unguarded, vendor, collateral, field):
    early = replace(collateral, **{field: getattr(vendor.collateral(at=NOW + DAY), field)})
    assert unguarded(early) == "UpToDate"
    refused = refusal(verify, collateral=early)
    assert refused.code == "collateral-not-yet-valid"
    assert "CRL is dated" in refused.cause


@pytest.mark.parametrize(
    ("qe", "words"),
    [
        (QuotingEnclave(mrsigner=bytes(32)), "MRSIGNER"),
        (QuotingEnclave(isv_prod_id=2), "ISVPRODID"),
        (QuotingEnclave(flags=0), "ATTRIBUTES"),
        (QuotingEnclave(flags=0x12), "debug"),
    ],
)
def test_cve_2026_22696_the_quoting_enclave_must_match_its_identity(verify, vendor, qe, words):
    refused = refusal(verify, quote_of(vendor.make_platform(qe=qe)), accept_tcb=ANY_TCB)
    assert refused.code == "bad-quoting-enclave"
    assert words in refused.cause


def test_cve_2026_22696_an_old_quoting_enclave_lowers_the_status(verify, vendor):
    old, ancient = (vendor.make_platform(qe=QuotingEnclave(isv_svn=svn)) for svn in (7, 0))
    assert refusal(verify, quote_of(old)).tcb_status == "OutOfDate"
    assert refusal(verify, quote_of(ancient), accept_tcb=ANY_TCB).code == "tcb-unknown"


def test_ghsa_6q6c_vvf9_fj3w_every_tcb_component_is_compared(verify, vendor):
    for low in range(16):
        # Higher in all the others, so that a comparison which stops early would pass it.
        svn = bytes(value + (-1 if index == low else 1) for index, value in enumerate(CPU_SVN))
        quote = quote_of(vendor.make_platform(cpu_svn=svn))
        assert refusal(verify, quote).tcb_status == "OutOfDate"
    quote = quote_of(vendor.make_platform(pce_svn=PCE_SVN - 1))
    assert refusal(verify, quote).tcb_status == "OutOfDate"


def test_ghsa_6q6c_vvf9_fj3w_a_short_tcb_level_matches_nothing(verify, vendor, collateral):
    def shorten(info):
        del info["tcbLevels"][0]["tcb"]["sgxtcbcomponents"][-1]

    short = amended(collateral, "tcb_info", vendor.tcb_signer, shorten)
    refused = refusal(verify, collateral=short, accept_tcb=ANY_TCB)
    assert refused.code == "bad-collateral"
    assert "components" in refused.cause


def test_an_sgx_quote_cannot_use_tdx_collateral(verify, vendor, platform, collateral):
    quote, for_tdx = tdx_evidence(vendor, platform, collateral)
    assert verify(quote, for_tdx).tee == "tdx"
    mixed = amended(collateral, "qe_identity", vendor.tcb_signer, lambda qe: qe.update(id="TD_QE"))
    for wrong in [for_tdx, mixed]:
        assert refusal(verify, collateral=wrong).code == "bad-collateral"
