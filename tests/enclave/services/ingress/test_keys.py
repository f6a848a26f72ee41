"""What the jail can reach in a VM, whose runner holds the key."""

from types import SimpleNamespace

import pytest

from attest.wire import certification
from enclave.contract import service
from enclave.services.ingress import holder
from tests.enclave.services.ingress.conftest import as_root
from tests.enclave.services.ingress.estate import SERVER, listening

pytestmark = pytest.mark.slow

IN_THE_JAIL = """
import json, socket

def ask(**message):
    with socket.create_connection(("127.77.252.0", 7002)) as runner:
        runner.sendall(json.dumps(message).encode() + b"\\n")
        return json.load(runner.makefile())

print(sorted(ask(kind="key-proof", lease="a")["key"]))
print(ask(kind="certify", statement="e30.e30.AAAA")["error"])
try:
    socket.create_connection(("127.77.252.1", 7001))
except ConnectionRefusedError:
    print("no callers here")
"""


@as_root
def test_in_a_vm_the_jail_gets_no_key_forges_no_answer_and_takes_no_caller(estate):
    built = estate.build(backend="vm", grant={}, listen=listening())
    with estate.serving(built, IN_THE_JAIL + SERVER) as server:
        assert "client:ops" in server.ask(estate.context("ops"), b"who")
    assert server.output.decode().splitlines()[:3] == [
        "['crv', 'kty', 'x', 'y']",
        "The runner refused that message about the TLS key.",
        "no callers here",
    ]


async def test_in_a_vm_the_key_serves_under_no_other_agents_name(monkeypatch):
    """The jail names the lease, so it could bring the broker's true answer for an accomplice's."""
    answer = SimpleNamespace(agent="accomplice")
    monkeypatch.setattr(certification, "Certification", lambda *_: answer)
    monkeypatch.setattr(holder, "from_jwk", lambda key: key)
    config = SimpleNamespace(
        agent=SimpleNamespace(name="triage"), broker=SimpleNamespace(statement_key={})
    )
    runner = SimpleNamespace(_config=config, _asked=({}, 0.0))
    with pytest.raises(ValueError, match="certifies another agent"):
        await holder.KeyHolder._obey(runner, None, service.Certify(statement="signed"))
