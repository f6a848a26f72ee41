"""Each step of the argument, against a broker that signs whatever it is told to."""

import json
import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from attest.errors import Problem
from attest.receipts import Expected, HeldFile
from attest.sgx import ANY_TCB, INTEL_ROOT
from attest.wire.encoding import unb64
from sim.sgx.vendor import Vendor
from tests.attest.broker.harness import MEASUREMENT, OTHER_MEASUREMENT, refused
from tests.attest.receipts.support import (
    INPUT,
    OUTPUT,
    STARTED,
    Owner,
    asserting,
    observing,
    sha256,
    statement_in,
    with_evidence,
)
from tests.attest.sgx.support import REAL_SGX, load_case


def tpm_in(receipt):
    return json.loads(receipt.observed.evidence.additional_evidence)["tpm"]


def test_evidence_is_appraised_as_of_the_run(owner, receipt):
    verified = owner.verify(receipt)
    assert (verified.simulated, verified.quote.mrenclave) == (True, MEASUREMENT)
    assert verified.tpm.pcrs["sha256"][0].hex() == tpm_in(receipt)["tpm_quote"]["pcrs"][0]
    with refused("collateral-expired"):
        owner.verify(observing(receipt, started=STARTED + timedelta(days=31)))


def test_a_simulated_receipt_fails_unless_its_root_is_trusted(owner, receipt):
    with refused("simulated-evidence", "SIMULATED"):
        owner.verify(receipt, root=INTEL_ROOT)
    with refused("untrusted-root"):
        owner.verify(receipt, root=Vendor.create().root)


def test_a_broker_cannot_pass_a_simulation_off_as_hardware(owner):
    liar = Owner(owner.vendor, owner.machine, simulated=False)
    with refused("untrusted-root"):
        liar.verify(liar.run(), root=INTEL_ROOT)
    assert liar.verify(liar.run()).simulated


def test_a_real_quote_with_intels_collateral_is_authentic_but_of_no_run_of_ours(owner, vectors):
    case = load_case(vectors / "dcap" / REAL_SGX)
    liar = Owner(owner.vendor, owner.machine, simulated=False)
    run = with_evidence(liar.run(started=case.at), quote=case.quote, collateral=case.collateral)
    with refused("binding-mismatch"):  # step 4, so step 3 has passed
        liar.verify(run, root=INTEL_ROOT, accept_tcb=ANY_TCB)


def test_the_platform_must_satisfy_the_auditor_too(owner, receipt):
    weak = owner.collateral(tcb_status="SWHardeningNeeded", advisories=["INTEL-SA-00615"])
    run = with_evidence(receipt, collateral=weak)
    with refused("tcb-status", "INTEL-SA-00615"):
        owner.verify(run)
    accept = {"accept_tcb": ["SWHardeningNeeded"]}
    with refused("record-mismatch", "TCB status UpToDate"):
        owner.verify(run, **accept)
    run = observing(run, tcb_status="SWHardeningNeeded")
    with refused("record-mismatch", "advisories"):
        owner.verify(run, **accept)
    assert owner.verify(observing(run, advisories=("INTEL-SA-00615",)), **accept)
    revoked = owner.collateral(revoked=[owner.machine.platform])
    with refused("revoked-platform"):
        owner.verify(with_evidence(receipt, collateral=revoked))
    with refused("debug-enclave"):
        owner.verify(owner.run(quote={"debug": True}))


@pytest.mark.parametrize("part", ["key", "additional_evidence", "quote"])
def test_evidence_cannot_be_borrowed_from_another_run(owner, receipt, part):
    borrowed = getattr(owner.run().observed.evidence, part)
    with refused("binding-mismatch"):
        owner.verify(with_evidence(receipt, **{part: borrowed}))


def test_the_quote_binds_the_nonce_and_the_broker(owner, receipt):
    with refused("binding-mismatch"):
        owner.verify(with_evidence(receipt, nonce="another"))
    with refused("wrong-broker", "The evidence is for broker"):
        owner.verify(owner.run(wish={"broker": "0" * 64}))


@pytest.mark.parametrize(
    "lie", [{"agent": "other"}, {"job": "job-2"}, {"job": None}, {"measurement": OTHER_MEASUREMENT}]
)
def test_the_brokers_record_must_be_what_the_quote_shows(owner, receipt, lie):
    with refused("record-mismatch", *lie):
        owner.verify(observing(receipt, **lie))


def test_a_renewals_quote_cannot_stand_for_another_lease(owner):
    with refused("record-mismatch", "lease"):
        owner.verify(owner.run(wish={"lease": "lease-2"}))


def test_a_named_host_must_have_quoted_this_run(owner, receipt):
    host = receipt.observed.host
    with refused("record-mismatch", "node-1"):
        owner.verify(observing(receipt, host=replace(host, ak="0" * 64)))
    with refused("record-mismatch", "node-1"):
        owner.verify(owner.run(quote={"tpm": False}, host=host))
    with refused("tpm-nonce"):
        owner.verify(owner.run(quote={"tpm": tpm_in(receipt)}))
    assert owner.verify(observing(receipt, host=None)).tpm is None


@pytest.mark.parametrize(
    "lie",
    [
        {"exit_status": 1},
        {"ending": "raised"},
        {"inputs": {}},
        {"outputs": {"/out": "0" * 64}},
        {"failures": ("made up",)},
        {"manifest_sha256": "0" * 64},
    ],
)
def test_a_broker_cannot_change_what_the_enclave_signed(owner, receipt, lie):
    with refused("bad-closing", *lie):
        owner.verify(asserting(receipt, **lie))


def test_a_broker_cannot_change_the_manifest(owner, receipt):
    kinder = receipt.asserted.manifest.replace("api.example.com", "localhost")
    with refused("manifest-mismatch"):
        owner.verify(asserting(receipt, manifest=kinder))


def test_a_closing_statement_serves_one_run(owner, receipt):
    with refused("bad-closing", "another key"):
        owner.verify(replace(receipt, asserted=owner.run().asserted))
    for lie in [{"lease": "lease-2"}, {"job": None}, {"broker": "0" * 64}]:
        with refused("bad-closing", "another broker, lease or job"):
            owner.verify(owner.run(closing=lie))


def test_what_the_auditor_holds_must_be_what_the_receipt_names(owner, receipt):
    given, made = HeldFile("in.age", sha256(INPUT), "/data"), HeldFile("out.age", sha256(OUTPUT))
    honest = Expected(
        job="job-1",
        measurement=MEASUREMENT,
        manifest_sha256=receipt.asserted.manifest_sha256,
        ak=unb64(tpm_in(receipt)["ak_public"]),
        inputs=[given],
        outputs=[made],
    )
    assert owner.verify(receipt, expected=honest).matched == honest
    for code, change in [
        ("job-mismatch", {"job": "job-2"}),
        ("job-mismatch", {"job": ""}),
        ("measurement-mismatch", {"measurement": OTHER_MEASUREMENT}),
        ("manifest-mismatch", {"manifest_sha256": "0" * 64}),
        ("ak-mismatch", {"ak": b"another key"}),
        ("input-mismatch", {"inputs": [given, made]}),
        ("input-mismatch", {"inputs": [given._replace(path="/elsewhere")]}),
        ("output-mismatch", {"outputs": [given._replace(path=None)]}),
    ]:
        with refused(code):
            owner.verify(receipt, expected=replace(honest, **change))
    with refused("ak-mismatch", "is none"):
        owner.verify(observing(receipt, host=None), expected=honest)


def test_a_signed_receipt_of_any_shape_never_crashes_the_verifier(owner, receipt):
    def places(value):
        for name in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, name
            if isinstance(value[name], dict | list):
                yield from places(value[name])

    chance, statement = random.Random(9), statement_in(owner.sign(receipt))
    odd = [None, -1, 2**70, "", "AAAA", "\ud800", "{}", [], {}, "0001-01-01T00:00:00+23:00"]
    refusals = 0
    for holder, name in list(places(statement)):
        honest = holder[name]
        for holder[name] in [*chance.sample(odd, 3), odd[-1]]:
            try:
                owner.verify(owner.sign_statement(statement))
            except Problem:
                refusals += 1
        holder[name] = honest
    assert refusals > 200
