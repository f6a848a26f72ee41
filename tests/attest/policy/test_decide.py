from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from attest.policy import Facts, Grant, Policy, TpmFacts, decide

NOW = datetime(2030, 6, 1, tzinfo=UTC)
CODE, SIGNER, PPID, PCR = "a" * 64, "b" * 64, "c" * 32, "d" * 64
TPM = TpmFacts(host="node", approved=True, ppid=PPID, pcrs={7: PCR}, secure_boot=True)
FACTS = Facts(
    agent="triage",
    secrets=("key",),
    job="f" * 32,
    measurement=CODE,
    mrsigner=SIGNER,
    product=3,
    svn=5,
    tcb_status="UpToDate",
    advisories=(),
    ppid=PPID,
    tpm=TPM,
    competing_leases=1,
)
PLAIN = Grant(agent="triage", secrets=("key",), measurements=(CODE,))
STRICT = replace(
    PLAIN,
    mrsigner=SIGNER,
    product=3,
    min_svn=5,
    ppids=(PPID,),
    hosts=("node",),
    paired=True,
    secure_boot=True,
    pcrs={7: (PCR,)},
    expires=datetime(2030, 6, 2, tzinfo=UTC),
    job=True,
    max_leases=2,
)


def outcome(facts, *grants):
    refusal = decide(Policy(grants), facts, NOW).refusal
    return refusal.code if refusal else "allowed"


def test_nothing_is_allowed_by_default():
    assert outcome(FACTS, STRICT) == "allowed"
    assert outcome(FACTS) == outcome(replace(FACTS, secrets=())) == "no-grant"
    assert outcome(FACTS, Grant(agent="triage", secrets=("key",))) == "measurement-mismatch"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"agent": "other"}, "no-grant"),
        ({"secrets": ()}, "secret-not-granted"),
        ({"measurements": ()}, "measurement-mismatch"),
        ({"mrsigner": CODE}, "measurement-mismatch"),
        ({"product": 4}, "measurement-mismatch"),
        ({"min_svn": 6}, "measurement-mismatch"),
        ({"tcb": ()}, "tcb-status"),
        ({"ppids": ()}, "platform-not-allowed"),
        ({"hosts": ()}, "host-not-allowed"),
        ({"pcrs": {7: ()}}, "pcr-mismatch"),
        ({"pcrs": {8: (PCR,)}}, "pcr-mismatch"),
        ({"expires": NOW}, "grant-expired"),
        ({"max_leases": 1}, "too-many-leases"),
    ],
)
def test_each_rule_can_refuse(change, code):
    assert outcome(FACTS, replace(STRICT, **change)) == code


NOT_CLAIMS = {"former_ratings", "named_tee", "other_claims"}  # SGX never has the last two


@pytest.mark.parametrize("claim", sorted({*Facts.__struct_fields__[2:]} - NOT_CLAIMS))
def test_a_missing_claim_denies(claim):
    assert outcome(replace(FACTS, **{claim: None}), STRICT) != "allowed"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"host": None}, "unenrolled-tpm"),
        ({"approved": False}, "unapproved-host"),
        ({"ppid": None}, "unpaired-platform"),
        ({"pcrs": {}}, "pcr-mismatch"),
        ({"secure_boot": None}, "secure-boot"),
        ({"secure_boot": False}, "secure-boot"),
        ({"changed_pcrs": (10, 11)}, "pcr-changed"),
        ({"changed_pcrs": (10,)}, "allowed"),
    ],
)
def test_what_the_tpm_must_show(change, code):
    assert outcome(replace(FACTS, tpm=replace(TPM, **change)), STRICT) == code


def test_a_signer_admits_later_versions_of_any_measurement():
    signed = replace(STRICT, measurements=None)
    assert outcome(replace(FACTS, measurement="e" * 64, svn=6), signed) == "allowed"


def test_each_secret_needs_a_grant_that_holds():
    guarded = replace(PLAIN, secrets=("root",), hosts=("vault-host",))
    both = replace(FACTS, secrets=("key", "root"))
    assert outcome(FACTS, PLAIN, guarded) == "allowed"
    assert decide(Policy((PLAIN, guarded)), FACTS, NOW).require() == [PLAIN]
    assert outcome(both, PLAIN, guarded) == "host-not-allowed"
    assert outcome(both, PLAIN, replace(guarded, hosts=("node",))) == "allowed"


def test_halves_of_two_grants_do_not_make_one():
    right_code, right_host = replace(PLAIN, hosts=("other",)), replace(PLAIN, measurements=(PCR,))
    assert outcome(FACTS, right_code, right_host) == "host-not-allowed"
