"""What a grant for a confidential VM must say, and that nothing missing ever allows."""

import re

import pytest
import tomli_w
from msgspec.structs import replace

from attest.errors import BadInput
from attest.policy import Facts, Grant, Policy, decide, parse_policy
from attest.policy.edit import EMPTY_POLICY, grant_text
from attest.policy.widening import additions, widening_refusal
from attest.tees import TEES
from tests.attest.sgx.support import NOW
from tests.support import REPOSITORY

DIGEST, PCR, BUNDLE = "ab" * 48, "cd" * 32, "a1" * 32
TCB = {"bootloader": 4, "tee": 0, "snp": 24, "microcode": 219}
AMD = {"products": "Milan", "min_tcb": TCB}
AZURE = {"paravisor": DIGEST} | {f"vtpm_pcr{index}": PCR for index in (2, 4, 9)}
TERMS = {
    "snp": {"launch_digest": DIGEST} | AMD,
    "tdx": dict.fromkeys(["mrtd", "rtmr0", "rtmr1", "rtmr2"], DIGEST),
    "azure-snp": AZURE | AMD,
    "azure-tdx": AZURE,
}


def policy_for(tee, terms):
    table = {"agent": "a", "tee": tee, "measurements": BUNDLE, "tpm": False, **terms}
    return parse_policy(tomli_w.dumps({"format": 1, "grant": [table]}))


def claims_for(tee):
    digests = {key: value for key, value in TERMS[tee].items() if key not in AMD}
    chip = {"product": "Milan", "reported_tcb": TCB, "launch_tcb": TCB}
    return digests | (chip if tee.endswith("snp") else {})


def refusal(policy, tee, claims):
    rated = {"tcb_status": "UpToDate", "advisories": ()} if tee.endswith("tdx") else {}
    facts = Facts(agent="a", measurement=BUNDLE, named_tee=tee, other_claims=claims, **rated)
    return decide(policy, facts, NOW).refusal


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


@pytest.mark.parametrize("tee", TERMS)
def test_a_vms_grant_cannot_leave_out_the_firmware_or_the_image(tee):
    [whole] = policy_for(tee, TERMS[tee]).grants
    assert parse_policy(EMPTY_POLICY + grant_text(whole)).grants == (whole,)
    for key in TERMS[tee]:
        with pytest.raises(BadInput, match=f"{key}: This is missing"):
            policy_for(tee, without(TERMS[tee], key))
        made = Policy((replace(whole, terms=without(whole.terms, key)),))
        assert refusal(made, tee, claims_for(tee)).code == "incomplete-grant"


@pytest.mark.parametrize("tee", TERMS)
def test_each_missing_claim_of_a_vm_denies(tee):
    policy, claims = policy_for(tee, TERMS[tee]), claims_for(tee)
    assert refusal(policy, tee, claims) is None
    assert all(refusal(policy, tee, without(claims, name)) for name in claims)


def test_the_manual_has_every_key_and_an_example_that_parses():
    manual = (REPOSITORY / "docs" / "reference" / "confidential-vms.md").read_text()
    keys = {key for tee in TERMS for key in TEES[tee].verifier.policy_keys}
    unnamed = {key for key in keys if f"`{key}`" not in manual}
    assert unnamed <= {f"vtpm_pcr{index}" for index in range(1, 14)}  # given as a range
    [example] = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert parse_policy(EMPTY_POLICY + example).grants[0].tee == "snp"


def test_turins_extra_part_needs_a_minimum_too():
    turin = TCB | {"fmc": 1}
    claims = claims_for("snp") | {"reported_tcb": turin, "launch_tcb": turin}
    assert refusal(policy_for("snp", TERMS["snp"]), "snp", claims).code == "tcb-too-old"
    assert not refusal(policy_for("snp", TERMS["snp"] | {"min_tcb": turin}), "snp", claims)


def test_a_turin_chips_id_may_be_copied_with_its_padding():
    [grant] = policy_for("snp", TERMS["snp"] | {"ppids": "3B42092F69C656D3" + "0" * 112}).grants
    assert grant.ppids == ("3b42092f69c656d3",)


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"min_tcb": without(TCB, "snp")}, "min_tcb.snp: This is missing"),
        ({"min_tcb": 5}, "Expected a table"),
        ({"products": "genoa"}, "Did you mean `Genoa`"),
        ({"launch_digest": PCR}, "96 hex digits"),
        ({"tcb": "UpToDate"}, "tcb: Unknown key"),
        ({"mrtd": DIGEST}, "mrtd: Unknown key"),
    ],
)
def test_mistakes_in_a_vms_grant_are_named(terms, words):
    with pytest.raises(BadInput, match=words):
        policy_for("snp", TERMS["snp"] | terms)


def test_what_one_tee_has_is_new_to_another_and_is_not_given_back_unasked():
    sgx = Grant(agent="a", measurements=(BUNDLE,), secrets=("key",))
    snp = replace(sgx, tee="snp")
    assert (additions(snp, [sgx]), widening_refusal(snp, [sgx])) == (["the secret key"], None)
    for earlier in ([sgx, replace(snp, secrets=())], [replace(sgx, secrets=())]):
        assert "give back the secret key" in widening_refusal(snp, earlier).cause
