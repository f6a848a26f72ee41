"""QuoteVerifier against verify_quote: the same answer, word for word, whatever it has seen."""

from datetime import timedelta
from random import Random

import pytest
from msgspec.structs import replace

from attest.base.certificates import Credential
from attest.errors import Refused
from attest.sgx import ANY_TCB, INTEL_ROOT, QuoteVerifier, parse_quote, verify_quote
from attest.sgx import verifier as sgx_verifier
from tests.attest.sgx.support import (
    NOW,
    flipped,
    mutated,
    quote_of,
    refusal,
    signed_again,
    tdx_evidence,
)

DAY = timedelta(days=1)
AROUND = [timedelta(seconds=seconds) for seconds in (-1, -0.001, 0, 0.5, 1)]


class Pair:
    """Asks both paths, insists that they agree, and keeps the kinds of answer."""

    def __init__(self, root):
        self.root, self.cached, self.seen = root, QuoteVerifier(root), set()

    def ask(self, raw, collateral, at=NOW, accept_tcb=ANY_TCB):
        options = {"at": at, "accept_tcb": accept_tcb}
        fast = answer(self.cached.verify, raw, collateral, **options)
        assert fast == answer(verify_quote, raw, collateral, root=self.root, **options)
        kind = fast[0] if isinstance(fast, tuple) else fast.tcb_status
        self.seen.add(kind)
        return kind


def answer(verify, *args, **options):
    try:
        return verify(*args, **options)
    except Refused as refused:
        return refused.args


@pytest.fixture
def full_appraisals(monkeypatch):
    calls, rate = [], sgx_verifier._rate
    monkeypatch.setattr(sgx_verifier, "_rate", lambda *args: calls.append(args) or rate(*args))
    return calls


def test_further_quotes_of_any_enclave_skip_dcap_qvl(vendor, platform, collateral, full_appraisals):
    verifier = QuoteVerifier(vendor.root)
    for n in range(5):
        fields = {"mrenclave": bytes([n] * 32), "report_data": bytes([n] * 64), "isv_svn": n}
        quote = verifier.verify(quote_of(platform, **fields), collateral, at=NOW + n * DAY)
        assert (quote.mrenclave, quote.isv_svn) == (f"{n:02x}" * 32, n)
    assert len(full_appraisals) == 1


def test_the_least_recently_seen_platform_is_forgotten(vendor, collateral, full_appraisals):
    verifier = QuoteVerifier(vendor.root, capacity=2)
    a, b, c = (quote_of(vendor.make_platform()) for _ in range(3))
    for quote in [a, b, a, c, a, b]:
        verifier.verify(quote, collateral, at=NOW)
    assert [call[0] for call in full_appraisals] == [a, b, c, b]


def test_a_known_platform_is_still_held_to_policy_and_revocation(vendor, platform, collateral):
    verify, quote = QuoteVerifier(vendor.root).verify, quote_of(platform)
    assert verify(quote, collateral, at=NOW)
    assert refusal(verify, quote, collateral, at=NOW, accept_tcb=[]).code == "tcb-status"
    debug = quote_of(platform, debug=True)
    assert refusal(verify, debug, collateral, at=NOW).code == "debug-enclave"
    revoked = vendor.collateral(at=NOW, revoked=[platform])
    assert refusal(verify, quote, revoked, at=NOW).code == "revoked-platform"


@pytest.mark.parametrize("tee", ["sgx", "tdx"])
def test_agreement_on_a_well_signed_change_to_each_byte(vendor, platform, collateral, tee):
    quote = quote_of(platform)
    if tee == "tdx":
        quote, collateral = tdx_evidence(vendor, platform, collateral)
    pair, length = Pair(vendor.root), len(parse_quote(quote).signed)
    assert pair.ask(quote, collateral) == "UpToDate"
    for offset in range(length):
        pair.ask(signed_again(platform, flipped(quote, offset, 0x03), length), collateral)
    expected = {"debug-enclave"} if tee == "sgx" else {"OutOfDate", "unsafe-td", "bad-tdx-module"}
    assert pair.seen >= expected


def test_agreement_on_mutated_real_quotes_and_times(cases):
    pair, random = Pair(INTEL_ROOT), Random(1)
    for case in [case for case in cases.values() if case.collateral]:
        pair.ask(case.quote, case.collateral, case.at)
        for _ in range(20):
            pair.ask(mutated(case.quote, random), case.collateral, case.at)
        for _ in range(5):
            pair.ask(case.quote, case.collateral, case.at + random.uniform(-30, 30) * DAY)
    assert pair.seen >= {"UpToDate", "bad-signature", "malformed-quote", "collateral-expired"}


@pytest.mark.parametrize(
    "fields",
    [
        ["pck_crl"],
        ["root_ca_crl"],
        ["tcb_info", "tcb_info_signature"],
        ["qe_identity", "qe_identity_signature"],
    ],
)
def test_agreement_at_the_edges_of_each_parts_dates(vendor, platform, fields):
    brief, long = vendor.collateral(at=NOW, lifetime=DAY), vendor.collateral(at=NOW - 9 * DAY)
    collateral = replace(long, **{name: getattr(brief, name) for name in fields})
    agree_around([NOW - timedelta(hours=1), NOW + DAY], vendor, platform, collateral)


@pytest.mark.parametrize("role", ["pck_ca", "tcb_signer"])
def test_agreement_at_the_edges_of_a_certificates_dates(vendor, role):
    subject = getattr(vendor, role).certificate.subject
    dates = {"not_before": NOW - DAY, "not_after": NOW + DAY}
    brief = Credential.create(subject, vendor.root_ca, ca=role == "pck_ca", **dates)
    vendor = vendor._replace(**{role: brief})
    collateral = vendor.collateral(at=NOW - 9 * DAY)
    agree_around(dates.values(), vendor, vendor.make_platform(), collateral)


def agree_around(edges, vendor, platform, collateral):
    pair, quote = Pair(vendor.root), quote_of(platform)
    for at in [NOW, *(edge + step for edge in edges for step in AROUND)]:
        pair.ask(quote, collateral, at)
    assert pair.seen == {"UpToDate", "collateral-expired", "collateral-not-yet-valid"}


def test_agreement_on_changing_and_mutated_collateral(vendor, platform, collateral):
    pair, random = Pair(vendor.root), Random(2)
    quotes = [quote_of(platform), quote_of(vendor.make_platform())]
    editions = [
        collateral,
        vendor.collateral(at=NOW, tcb_status="OutOfDate", advisories=["SA-1"]),
        vendor.collateral(at=NOW, revoked=[platform]),
    ]
    for _ in range(250):
        chosen = random.choice(editions)
        if random.random() < 0.6:
            name = random.choice(chosen.__struct_fields__)
            value = getattr(chosen, name)
            if isinstance(value, str):
                value = mutated(value.encode(), random).decode("latin-1")
            else:
                value = mutated(value, random)
            chosen = replace(chosen, **{name: value})
        pair.ask(random.choice(quotes), chosen, accept_tcb=random.choice([ANY_TCB, ["UpToDate"]]))
    assert pair.seen >= {"UpToDate", "tcb-status", "revoked-platform", "bad-collateral"}
