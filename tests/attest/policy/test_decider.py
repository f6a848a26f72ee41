import random
from datetime import timedelta

from msgspec.structs import replace

from attest.errors import Refused
from attest.policy import Decider, FormerRating, Policy, decide
from tests.attest.policy.test_decide import FACTS, NOW, PLAIN, TPM


def outcome(ask, *arguments):
    try:
        return ask(*arguments)
    except Refused as refusal:
        return refusal.code


def test_remembering_changes_no_answer():
    second = timedelta(seconds=1)
    policy = Policy((replace(PLAIN, expires=NOW + second), replace(PLAIN, expires=NOW, tpm=False)))
    changes = [{}, {"tpm": None}, {"secrets": ("other",)}, {"tpm": replace(TPM, changed_pcrs=(4,))}]
    former = FormerRating("UpToDate", (), NOW - timedelta(seconds=PLAIN.tcb_grace) - second / 2)
    changes.append({"tcb_status": "OutOfDate", "former_ratings": (former,)})
    chance, decider, seen = random.Random(1), Decider(policy), set()
    for _ in range(300):
        asked = replace(FACTS, **chance.choice(changes)), NOW + chance.randint(-2, 3) * second / 2
        expected = outcome(lambda *each: decide(policy, *each).require(), *asked)
        assert outcome(decider.require, *asked) == expected
        seen.add(expected if isinstance(expected, str) else len(expected))
    assert seen >= {1, 2, "grant-expired", "secret-not-granted", "tcb-status"}
