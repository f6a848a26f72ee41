"""Calling rooms from a real agent, through a host that the test can make lie."""

import json
import textwrap

from enclave.services.rooms.room import Connection
from tests.agents import write_agent

LIMITS = {"time": "2s", "memory": "256MiB", "processes": 8, "output": "4KiB", "calls": 6}

# `call` prints one JSON object for each result or failure.
PRELUDE = """
import json, os, traceback, enclave_agent

def call(code, files=None):
    try:
        result = enclave_agent.run_code(code, files)
        seen = {**result._asdict(), "text": str(result)}
    except Exception as error:
        raised = getattr(error, "code", type(error).__name__)
        seen = {"raised": raised, "text": traceback.format_exc()}
    print(json.dumps(seen))
"""


def write_caller(folder, code=None, **sections):
    return write_agent(
        folder,
        *([PRELUDE + textwrap.dedent(code)] if code else []),
        files_in_folder={"notes.txt": "the agent's own", "data/table.csv": "1,2"},
        **{
            "secrets": [{"name": "key", "env": "KEY"}, {"name": "pem", "file": "/run/secrets/pem"}],
            "files": [{"path": "/data", "from": "data"}],
            "network": [{"host": "api.example.test"}],
            "attestation": {"tpm": False},
            "exec": LIMITS,
            **sections,
        },
    )


def seen(result):
    assert (result.report.outcome, result.report.exit_code) == ("exited", 0), result
    return [json.loads(line) for line in result.stdout.splitlines()]


async def agent(scene, code):
    scene.result = await scene.run(PRELUDE + textwrap.dedent(code))
    return seen(scene.result)


async def calls(scene, *snippets):
    return await agent(scene, "\n".join(f"call({textwrap.dedent(each)!r})" for each in snippets))


class Tamperer:
    """The host, as it carries each body from one enclave to the other."""

    def __init__(self, monkeypatch):
        self.carried = {kind: [] for kind in ("wish", "evidence", "snippet", "result")}
        self.lies = {}
        receive = Connection.receive

        async def meddle(line, *kinds):
            message = await receive(line, *kinds)
            if message.kind not in self.carried:
                return message
            self.carried[message.kind].append(message.body)
            lie = self.lies.get(message.kind, lambda body: body)
            return type(message)(kind=message.kind, body=lie(message.body))

        monkeypatch.setattr(Connection, "receive", meddle)

    def amend(self, kind, **fields):
        self.lies[kind] = lambda body: json.dumps({**json.loads(body), **fields})

    def replay(self, kind):
        self.lies[kind] = lambda _: self.carried[kind][0]
