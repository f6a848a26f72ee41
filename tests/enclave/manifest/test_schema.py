"""The published schema and the reference page say what the parser does."""

import copy
import json
import re
import subprocess
import sys
import tomllib

import jsonschema
import pytest
import tomli_w

from attest.base.documents import Place, Table
from attest.errors import BadInput
from enclave.manifest import load_manifest
from enclave.manifest.keys import MANIFEST
from tests.enclave.manifest.samples import FULL
from tests.support import REPOSITORY

PUBLISHED = (REPOSITORY / "manifests" / "enclave.schema.json").read_text()
VALIDATOR = jsonschema.Draft7Validator(json.loads(PUBLISHED))
TEXTS = ["", "a b", "a.example", "NAME", "read", "/run/secrets/a", "1 GB", "1h30m", "a" * 5000]
OTHERS = [-1, 0, 1, 0.5, 70000, 1 << 30, True, [], ["a"], [1], [{}], {}, {"A": "a"}, {"a b": "a"}]
# These judge more than a schema can say: what a text means, or how much memory Python needs.
BEYOND_SCHEMA = {"entry", "path", "host", "file", "memory", "disk", "output", "enclave_size"}
BEYOND_SCHEMA |= {"token_url"}
RELAY_OF_EVERY_KIND = {  # the kind's own keys are told apart only later
    **dict.fromkeys(["query", "user", "region", "service", "client_id", "scope", "subject"], "a"),
    "kind": "oauth2",
    "permit": ["AssumeRole"],
    "token_url": "https://login.example.com/token",
    "client_auth": "basic",
    "models": ["a"],
    "tools": ["a"],
    **dict.fromkeys(["max_tokens", "context_window", "per", "approve_within"], 1),
    "approve": ["tool a"],
}


def key_names(table):
    for name, key in table.keys.items():
        yield name
        if isinstance(inner := getattr(key.shape, "item", key.shape), Table):
            yield from key_names(inner)


def tables_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from tables_in(inner)


def parser_accepts(document):
    top = Place("test")
    MANIFEST.read(document, top)
    try:
        top.raise_faults()
    except BadInput:
        return False
    return True


def test_the_published_schema_is_current():
    printed = subprocess.check_output([sys.executable, "-m", "enclave.manifest"], text=True)
    assert printed == PUBLISHED, "run: python -m enclave.manifest > that file"
    jsonschema.Draft7Validator.check_schema(VALIDATOR.schema)


@pytest.mark.slow
def test_schema_and_parser_agree_on_every_key():
    document, verdicts = tomllib.loads(FULL), set()
    document["secrets"][0]["relay"] |= RELAY_OF_EVERY_KIND
    document["agent"] |= {"backend": "sim", "checkpoint_every": "5m", "drain": "10s"}
    document["network"][0]["agent"] = "ledger"
    listen = {"port": 8000, "names": ["a.example"], "allow": ["client:ops"], "public": False}
    document["listen"] = [listen]
    assert {name for table in tables_in(document) for name in table} >= set(key_names(MANIFEST))
    for table in list(tables_in(document)):
        original = copy.copy(table)
        for name in [*original, "unknown"]:
            for value in [None, *TEXTS, *OTHERS]:
                table[name] = value
                if value is None:
                    del table[name]
                parser, schema = parser_accepts(document), VALIDATOR.is_valid(document)
                verdicts.add(parser)
                stricter = not parser and (
                    (name in BEYOND_SCHEMA and type(value) in (str, int))
                    or (name in ("allow", "approve") and value == ["a"])
                )
                assert parser == schema or stricter, tomli_w.dumps(document)
                table.clear()
                table.update(original)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("manifests/*/enclave.toml")), ids=lambda path: path.parent.name
)
def test_each_example_passes_both(path):
    VALIDATOR.validate(tomllib.loads(path.read_text()))
    assert load_manifest(path).agent.name == tomllib.loads(path.read_text())["agent"]["name"]


def test_the_reference_names_every_key_and_its_example_is_valid():
    page = (REPOSITORY / "docs/reference/manifest.md").read_text()
    assert [name for name in key_names(MANIFEST) if not re.search(rf"`\[*{name}\]*`", page)] == []
    assert parser_accepts(tomllib.loads(page.split("```toml")[1].split("```")[0]))
