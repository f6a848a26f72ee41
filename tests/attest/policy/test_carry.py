"""The strictest of several grants."""

import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from attest.errors import Refused
from attest.policy import Grant, Policy, decide, edit
from attest.policy.carry import RESTRICTIONS, carry_over
from tests.attest.policy.test_decide import CODE, FACTS, NOW, PCR, PLAIN, PPID, SIGNER, TPM

DAY = timedelta(days=1)
CHOICES = {
    "ppids": [(PPID,), (PPID, "e" * 32), ("e" * 32,)],
    "hosts": [("node",), ("node", "other"), ("other",)],
    "pcrs": [{7: (PCR,)}, {7: (PCR, CODE)}, {0: (CODE,)}],
    "paired": [True],
    "secure_boot": [True],
    "job": [True],
    "max_leases": [1, 2, 5],
    "expires": [NOW + DAY, NOW + 3 * DAY],
    "steady_pcrs": [(), (10,)],
}
CIRCUMSTANCES = {
    "job": [None],
    "ppid": ["e" * 32],
    "competing_leases": [0, 3],
    "tpm": [
        None,
        *(replace(TPM, **each) for each in [{"host": "other"}, {"ppid": None}, {"pcrs": {}}]),
        *(replace(TPM, **each) for each in [{"secure_boot": False}, {"changed_pcrs": (10,)}]),
    ],
}


def varied(base, choices, chance):
    keys = chance.sample(sorted(choices), chance.randint(0, 2))
    return replace(base, **{key: chance.choice(choices[key]) for key in keys})


def test_the_new_grant_admits_just_what_every_earlier_one_did():
    chance, seen = random.Random(3), []
    for _ in range(1500):
        earlier = [varied(PLAIN, CHOICES, chance) for _ in range(chance.randint(1, 3))]
        facts, at = varied(FACTS, CIRCUMSTANCES, chance), NOW + chance.choice([0, 2]) * DAY

        def admits(grant, facts=facts, at=at):
            return not decide(Policy((grant,)), facts, at).refusal

        try:
            grant, _ = carry_over(PLAIN, earlier, (), NOW)
        except Refused:
            assert not all(map(admits, earlier))
            continue
        assert edit.checked(grant) == grant
        seen.append(admits(grant))
        assert seen[-1] == all(map(admits, [PLAIN, *earlier]))
    assert min(seen.count(True), seen.count(False)) > 200


def test_every_key_is_either_carried_or_known_not_to_restrict():
    others = {
        "agent",
        "why",
        "secrets",
        "relay",
        "measurements",
        "rooms",
        "tee",
        "product",
        "min_svn",
    }
    loosening = {"audiences", "waive", "tcb", "advisories", "tcb_grace_until"}
    loosening |= {"names", "callers", "public", "calls"}
    assert set(Grant.__struct_fields__) - set(RESTRICTIONS) == others | loosening


def test_only_times_below_their_defaults_are_carried():
    slow = replace(PLAIN, renew=600.0, lifetime=3000.0, tcb_grace=10.0**8)
    assert carry_over(PLAIN, [slow], (), NOW) == (PLAIN, [])
    assert carry_over(slow, [PLAIN], (), NOW) == (slow, [])


def test_an_expired_grant_counts_until_its_secrets_are_granted_again():
    lapsed = replace(PLAIN, secrets=("key", "root"), expires=NOW - DAY)
    for earlier in ([lapsed], [lapsed, PLAIN], [replace(lapsed, secrets=())]):
        with pytest.raises(Refused, match="--drop expires"):
            carry_over(PLAIN, earlier, (), NOW)
    renewed = replace(lapsed, expires=NOW + DAY)
    assert carry_over(PLAIN, [lapsed, renewed], (), NOW)[0].expires == NOW + DAY


def test_a_signer_is_carried_where_it_restricts():
    signed = replace(PLAIN, mrsigner=SIGNER, product=3, min_svn=5)
    assert carry_over(PLAIN, [replace(signed, min_svn=2), signed], (), NOW)[0] == signed
    assert carry_over(PLAIN, [replace(signed, measurements=None)], (), NOW)[0] == PLAIN
    assert carry_over(PLAIN, [signed], ["mrsigner"], NOW)[0] == PLAIN


@pytest.mark.parametrize(
    ("new", "earlier", "overridden", "words"),
    [
        ({"tpm": False}, [{"hosts": ("a",), "paired": True}], ["tpm"], "--drop hosts,paired"),
        ({"renew": 99.0}, [{"renew": 5.0, "lifetime": 25.0}], ["renew"], "--drop lifetime"),
        ({}, [{"pcrs": {7: (PCR,)}}, {"pcrs": {7: (CODE,)}}], [], "--drop pcrs"),
        (
            {},
            [{"mrsigner": each, "product": 1, "min_svn": 1} for each in (SIGNER, CODE)],
            [],
            "--drop mrsigner",
        ),
    ],
)
def test_a_conflict_is_the_owners_to_settle(new, earlier, overridden, words):
    with pytest.raises(Refused, match=words):
        carry_over(replace(PLAIN, **new), [replace(PLAIN, **e) for e in earlier], overridden, NOW)
