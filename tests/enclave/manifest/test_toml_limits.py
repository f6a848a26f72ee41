"""TOML that would exhaust the parser's memory is refused, in every kind of file."""

import random
import tomllib

import pytest

from attest.base.documents import bounded_loads
from attest.base.documents.syntax import MAX_KEY_PARTS, TooComplex
from attest.errors import BadInput
from attest.policy import parse_policy
from enclave.builder.packages.lock import read_lock
from enclave.builder.packages.requirements import read_requirements
from enclave.manifest import load_manifest

# Long enough to be refused, and short enough to do no harm if it is not.
KEY = ".".join(["a"] * 1000)
READERS = {
    "manifest": load_manifest,
    "policy": lambda path: parse_policy(path.read_text()),
    "lock": read_lock,
    "project": lambda path: read_requirements(path, uv=None),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("line", [f"{KEY} = 1", f"[{KEY}]", f"[[{KEY}]]", f"x = {{ {KEY} = 1 }}"])
def test_a_long_dotted_key_is_refused(tmp_path, reader, line):
    (path := tmp_path / "file.toml").write_text(line)
    with pytest.raises(BadInput, match="a key has more than 32 dotted parts"):
        READERS[reader](path)


def test_many_short_keys_are_refused_too():
    with pytest.raises(TooComplex, match="more than 100,000 tables"):
        bounded_loads("".join(f"k{n}{'.a' * 30} = 1\n" for n in range(4000)))


def test_only_a_keys_own_dots_count_however_it_is_quoted_or_preceded():
    chance = random.Random(3)
    pieces = ['"', "'", "\\", "#", "\n", '"""', "'''", '\\"', "a." * 40, " "]
    parts = ["a", "1", '"a.b"', "'#'", '"\\""', '""', "'\\'"]
    checked = 0
    for _ in range(3000):
        quote = chance.choice(['"', "'", '"""', "'''"])
        value = quote + "".join(chance.choices(pieces, k=chance.randint(0, 4))) + quote
        count = MAX_KEY_PARTS + chance.randint(0, 1)
        key = chance.choice([".", " . ", "\t."]).join(chance.choices(parts, k=count))
        text = chance.choice([f"x = {value}\n{key} = 1.5", f"x = [{value}\n, {{ {key} = 1 }}]"])
        try:
            expected = tomllib.loads(text)
        except tomllib.TOMLDecodeError:
            continue
        checked += 1
        if count > MAX_KEY_PARTS:
            with pytest.raises(TooComplex):
                bounded_loads(text)
        else:
            assert bounded_loads(text) == expected
    assert checked > 1000
