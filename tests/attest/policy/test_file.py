import random
import re
import time
from datetime import UTC, datetime

import pytest

from attest.errors import BadInput
from attest.policy import Grant, edit, load_policy_text, parse_policy
from attest.policy.keys import GRANT
from attest.tees import TEES
from tests.support import REPOSITORY

CODE = "ab" * 32
PLAIN = f'format = 1\n[[grant]]\nagent = "triage"\nmeasurements = ["{CODE}"]\n'
MANUAL = REPOSITORY / "docs/reference/policy.md"


def only_grant(text):
    [grant] = parse_policy(text).grants
    return grant


def examples():
    return re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)


def test_the_manual_has_every_key_and_examples_that_parse():
    keys = {*GRANT.keys, *TEES["sgx"].verifier.policy_keys}
    assert keys == set(Grant.__struct_fields__) - {"terms"}
    assert [key for key in keys if f"`{key}`" not in MANUAL.read_text()] == []
    assert [bool(parse_policy(example).grants) for example in examples()] == [True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_as_people_save_them(tmp_path, encoding):
    typed = PLAIN.replace(f'["{CODE}"]', f'" 0x{CODE.upper()}"') + (
        'tcb = "uptodate"\nadvisories = ["intel-sa-00615"]\n'
        'expires = 2031-01-31\nrenew = "250 ms"\n'
    )
    (tmp_path / "p").write_bytes(typed.replace("\n", "\r\n").encode(encoding))
    assert only_grant(load_policy_text(tmp_path / "p")) == Grant(
        agent="triage",
        measurements=(CODE,),
        advisories=("INTEL-SA-00615",),
        expires=datetime(2031, 1, 31, tzinfo=UTC),
        renew=0.25,
        lifetime=1.25,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no format"),
        ("format = 2", "format 2"),
        ('format = 1\n[grant]\nagent = "a"', "double brackets"),
        ('format = 1\n[[grant]]\nagent = "a"', "No code is named"),
        (PLAIN + "hots = []", "Did you mean `hosts`"),
        (PLAIN + f'mrsigner = "{CODE}"', "go together"),
        (PLAIN + 'tcb = ["Revoked"]', "never be accepted"),
        (PLAIN + 'tcb = ["any"]', "Name each"),
        (PLAIN + 'tpm = "false"', "without quotes"),
        (PLAIN + "tpm = false\nhosts = []", "needs a TPM"),
        (PLAIN + f'pcrs = {{ 24 = "{CODE}" }}', "0 to 23"),
        (PLAIN + f'pcrs = {{ 7 = "{CODE}", 07 = [] }}', "repeats"),
        (PLAIN + 'renew = "1m"\nlifetime = "1m"', "lapse"),
        (PLAIN + "renew = nan", "out of range"),
        (PLAIN + 'expires = "01/02/2031"', "not a date"),
        (PLAIN + 'audiences = ["enclave-runner-broker"]', "broker's own"),
        (PLAIN + "#" * 2**20, "larger than"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(BadInput, match=words):
        parse_policy(text)


def test_every_mistake_comes_at_once():
    with pytest.raises(BadInput) as failure:
        parse_policy(PLAIN + "ppids = [1]\n[[grant]]\nagnet = 'b'")
    for place in ("grant#1.ppids", "grant#2.agnet", "grant#2.agent"):
        assert place in failure.value.cause


def test_any_text_gives_a_policy_or_a_clear_error():
    chance, lines = random.Random(5), examples()[0].splitlines()
    odd = ["[]", "{}", "[[]]", "-1", "1e999", "true", '""', "12:00:00", "0001-01-01T00:00:00+09:00"]
    accepted = 0
    for _ in range(300):
        changed = list(lines)
        for index in chance.sample(range(len(lines)), 2):
            key, equals, _ = lines[index].partition("=")
            changed[index] = chance.choice(["", f"{key}{equals}{chance.choice(odd)}"])
        try:
            grants = parse_policy("\n".join(changed)).grants
        except BadInput:
            continue
        accepted += 1
        assert tuple(map(edit.checked, grants)) == grants
    assert 0 < accepted < 300


def test_an_edit_keeps_the_owners_comments():
    text = (
        PLAIN.replace("[[grant]]", "\n# old\n[[grant]]")
        + '\n# kept\n[[grant]]\nagent = "b"  # too\n'
    )
    text += "measurements = []\n"
    new = Grant(
        agent="triage", measurements=(), pcrs={7: (CODE,)}, why='"\n[[grant]]', lifetime=99.0
    )
    edited = edit.with_grant(text, parse_policy(text), new, lambda old: old.agent == "triage")
    assert parse_policy(edited).grants == (Grant(agent="b", measurements=()), new)
    assert ("# kept" in edited, "# too" in edited, "# old" in edited) == (True, True, False)


def test_an_edit_of_inline_grants_keeps_their_layout():
    kept = '  { agent = "b", measurements = [], hosts = [] },  # stays\n'
    text = f'format = 1\ngrant = [\n  {{ agent = "c", measurements = [] }},\n{kept}]  # the end'
    policy, new = parse_policy(text), edit.checked(parse_policy(examples()[0]).grants[0])
    edited = edit.with_grant(text, policy, new, lambda old: old.agent == "c")
    assert parse_policy(edited).grants == (policy.grants[1], new)
    assert (kept in edited, edited.endswith("# the end")) == (True, True)


def block(number):
    """A grant as an owner might write it. Every other one ends in a table of its own."""
    text = f"# about {number}\n  [[ grant ]]  # {number}\nagent='a{number}'\n"
    text += f"why = '''\n[[grant]]\n'''\nmeasurements = [\n  '{CODE}',  # built {number}\n]\n"
    return text + (f"[grant.pcrs]\n7 = '{CODE}'\n\n" if number % 2 else "\n")


@pytest.mark.parametrize("gone", [(), (0,), (1,), (2,), (3,), (1, 2), (0, 1, 2, 3)])
def test_an_edit_changes_no_other_byte(gone):
    head, new = "# mine\nformat   = 1\n\n", only_grant(PLAIN)
    text = head + "".join(map(block, range(4)))
    edited = edit.with_grant(text, parse_policy(text), new, lambda old: int(old.agent[1]) in gone)
    kept = "".join(block(number) for number in range(4) if number not in gone)
    assert edited == head + kept + edit.grant_text(new)


@pytest.mark.slow
def test_the_time_of_an_edit_grows_with_the_policy_and_not_its_square():
    def seconds(count):
        text = "format = 1\n" + "".join(map(block, range(count)))
        policy, began = parse_policy(text), time.process_time()
        edit.with_grant(text, policy, only_grant(PLAIN), lambda old: old.agent[-1] in "01234")
        return time.process_time() - began

    assert seconds(2000) < 24 * min(seconds(250), seconds(250))  # linear is 8, and quadratic 64
