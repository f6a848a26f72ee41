import tomllib
from pathlib import Path

import pytest

from attest.errors import BadInput
from attest.identity import BrokerIdentity
from attest.policy.parse import read_grant
from enclave.manifest.description import describe_manifest
from enclave.manifest.exposure import exposures
from enclave.manifest.load import read_manifest

RELAYED = """
[[secrets]]
name = "key"
env = "KEY"
relay = { host = "api.example.com", allow = ["POST /v1"] }
"""


def config(text):
    document = tomllib.loads(f'{text}\n[agent]\nname = "triage"\nentry = "json.tool"')
    manifest = read_manifest(document, Path("/nowhere/enclave.toml"))
    return manifest.config(BrokerIdentity(simulated=True, ca="", statement_key={}))


def test_the_grant_copies_names_callers_and_called_agents_and_inspect_shows_them():
    made = config("""
        listen = [
          { port = 8000, names = ["Triage.Example.com.", "[::1]"], allow = ["client:ops"] },
          { port = 8001, names = ["triage.example.com"], public = true },
        ]
        network = [{ host = "ledger.example.com", port = 8443, agent = "ledger" }]
    """)
    grant = read_grant(made.grant_table("ab" * 32))
    assert grant.names == ("::1", "triage.example.com")
    assert (grant.callers, grant.public, grant.calls) == (("client:ops",), True, ("ledger",))
    assert [each.name for each in exposures(made)] == ["console", "public:8001"]
    shown = describe_manifest(made)
    assert shown["Listens"] == [
        "port 8000 as triage.example.com, ::1, for client:ops",
        "port 8001 as triage.example.com, for anyone",
    ]
    assert shown["Network"] == ["ledger.example.com port 8443, only to the agent ledger"]


def test_only_an_agent_that_serves_or_calls_another_is_certified():
    assert not config("").is_certified
    assert config('listen = [{ port = 8000, allow = ["agent:a"] }]').is_certified
    assert config('network = [{ host = "a.example", agent = "a" }]').is_certified


def port(keys):
    return f'listen = [{{ port = 8000, allow = ["agent:a"], {keys} }}]\n'


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("listen = [{ port = 8000 }]", "Nobody may call"),
        ("listen = [8000]", "Expected a table"),
        ('listen = [{ port = 80, allow = ["agent:a"] }]', "Use 1024 to"),
        ('listen = [{ port = 7001, allow = ["agent:a"] }]', "The runner keeps"),
        ('listen = [{ port = 8000, allow = ["ops"] }]', '"client:NAME"'),
        ('listen = [{ port = 8000, allow = ["client:ops"] }]', "by its host name"),
        (port('public = true, names = ["a.example"]'), "Remove this, or `allow`"),
        (port('names = ["*.example.com"]'), "is a wildcard"),
        (port('names = ["https://a.example"]'), "neither a host name"),
        (port('names = ["Broker.enclave-runner.internal."]'), "the broker's own"),
        (port('names = ["api.example.com"]') + RELAYED, "no agent may answer as it"),
        (port('why = ""') + 'network = [{ host = "*.a.example", port = 8000 }]', "8000 too"),
        ('network = [{ host = "*.example.com", agent = "a" }]', "cannot stand for an agent"),
        ('network = [{ host = "192.0.2.1", agent = "a" }]', "cannot stand for an agent"),
        ('network = [{ host = "api.example.com", agent = "a" }]' + RELAYED, "the relay answers"),
        (
            'network = [{ host = "a.example", agent = "a" }, { host = "a.example", port = 80 }]',
            "differ in `agent`",
        ),
    ],
)
def test_a_mistake_gets_one_message_that_names_it(text, fault):
    with pytest.raises(BadInput) as raised:
        config(text)
    [line] = str(raised.value).splitlines()
    assert fault in line
