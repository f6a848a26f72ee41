"""Changes keep a manifest's own text, and no value can add to its structure."""

import random
import tomllib

import pytest

from enclave.learn.changes import Change
from enclave.learn.document import as_toml, changed

HAND_WRITTEN = '''\
# Reviewed in March.
[agent]
name = "a"   # do not rename
entry = "agent.py"
programs = [
  "git",  # for cloning
]
env = { MODEL = "small" }
args = ["""
[limits]
# not a comment
"""]

# The model.
[[network]]
host = "a.example.com"

[[secrets]]
name = "one"
env = "ONE"
[secrets.relay]
host = "a.example.com"
allow = ["GET /a"]  # read-only

# Added later.
[[network]]
host = "b.example.com"

# Generous.
[limits]
time = "1h"
# memory = "1GiB"
'''
INLINE = """\
agent = { name = "a", entry = "agent.py" }  # short
network = [{ host = "a.example.com" }, { host = "b.example.com" }]
secrets = [{ name = "one", env = "ONE", relay = { host = "a.example.com", allow = ["GET /a"] } }]
limits.time = "1h"
"""
APART = """\
[agent.env]
MODEL = "small"
[[secrets]]
name = "one"
relay.allow = ["GET /a"]
[[network]]
host = "a.example.com"
[[network]]
host = "b.example.com"
["agent"]
name = "a"  # no line end follows"""
CHANGES = [
    Change("append", ("agent", "programs"), "node", "it ran node"),
    Change("set", ("agent", "env", "LEVEL"), "2", "it read it"),
    Change("set", ("agent", "host_stdin"), True, "it was asked for"),
    Change("entry", ("files",), {"path": "/out", "why": "it wrote"}, "it wrote"),
    Change("entry", ("network",), {"host": "c.example.com", "why": "it called"}, "it called"),
    Change("set", ("network", 1, "private"), True, "it was asked for"),
    Change("entry", ("secrets",), {"name": "two", "relay": {"allow": ["GET /"]}}, "it read it"),
    Change("append", ("secrets", 0, "relay", "allow"), "POST /b", "it called it"),
    Change("set", ("limits", "processes"), 256, "it took 3"),
]


@pytest.mark.parametrize("text", [HAND_WRITTEN, INLINE, APART])
def test_each_layout_gets_just_the_changes(text):
    expected = tomllib.loads(text)
    expected["agent"].setdefault("programs", []).append("node")
    expected["agent"].setdefault("env", {})["LEVEL"] = "2"
    expected["agent"]["host_stdin"] = expected["network"][1]["private"] = True
    expected["secrets"][0]["relay"]["allow"].append("POST /b")
    expected.setdefault("limits", {})["processes"] = 256
    for change in CHANGES:
        if change.action == "entry":
            expected.setdefault(change.where[0], []).append(change.value)
    assert tomllib.loads(changed(text, CHANGES)) == expected


def test_every_other_line_stays_in_its_order_and_comments_stay_above_their_tables():
    text = changed(HAND_WRITTEN, CHANGES)
    edited = ("env = {", "allow = ", "]")
    remaining = iter(text.splitlines())
    assert all(x in remaining for x in HAND_WRITTEN.splitlines() if not x.startswith(edited))
    for kept in ("# The model.\n[[network]]", "# Added later.\n[[net", "# Generous.\n[limits]"):
        assert kept in text
    assert '"POST /b"]  # read-only; it called it\n' in text
    assert "processes = 256  # it took 3\n" in text


def test_any_text_stays_one_printable_value_or_comment():
    chance, alphabet = (
        random.Random(13),
        "\"'\\\n\r\t\0\x1b\x7f\x85\u2028\u202e#[]={}, aé😀\U000e0041",
    )
    for _ in range(100):
        word = "".join(chance.choices(alphabet, k=12))
        assert as_toml(word).isprintable()
        changes = [
            Change("entry", ("secrets",), {"name": word}, word),
            Change("set", ("agent", "args"), [word], word),
        ]
        text = changed("[agent]\n", changes)
        assert tomllib.loads(text) == {"agent": {"args": [word]}, "secrets": [{"name": word}]}
        assert text.replace("\n", "").isprintable()
