"""Runs a program with the tests' own Python, in a real jail behind a gateway."""

import json
import os
import sys
import tempfile
from pathlib import Path

from attest.base.net.connect_to import ConnectTo
from enclave.jail.address_plan import NetworkPlan
from enclave.jail.launch import start_jail
from enclave.jail.spec import JailSpec, Mount
from enclave.services.gateway.server import Gateway

PRELUDE = """
import errno, json, socket
def outcome(action, *arguments):
    try:
        return action(*arguments)
    except socket.gaierror as error:
        return "no such name" if error.errno == socket.EAI_NONAME else str(error)
    except OSError as error:
        return errno.errorcode[error.errno]
def ping(host, port):
    with socket.create_connection((host, port)) as connection:
        connection.sendall(b"ping")
        return connection.recv(4).decode()
def report(*results):
    print(json.dumps(results))
"""


async def jailed(program, rules, *, connect_to=(), ca_pem="", env=None, mounts=()):
    """What the program reported, and the events. No name may be resolved outside."""
    plan, events, resolved = NetworkPlan(rules), [], []
    folders = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix}

    async def resolve(name):
        resolved.append(name)
        return []

    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        spec = JailSpec(
            [sys.executable, "-I", "-c", PRELUDE + program],
            env={"SSL_CERT_FILE": "/etc/ca.pem", **(env or {})},
            mounts=[
                Mount(Path(folder).resolve(), folder)
                for folder in sorted(folders)
                if os.path.exists(folder) and not folder.startswith("/usr/")
            ]
            + list(mounts),
            files=plan.files | {"/etc/ca.pem": ca_pem.encode()},
            listeners=plan.listeners,
            stdout=output.fileno(),
            stderr=errors.fileno(),
        )
        routes = [ConnectTo.parse(text) for text in connect_to]
        async with (
            start_jail(spec) as jail,
            Gateway(
                plan,
                jail.sockets,
                connect_to=routes,
                brokers=[],
                on_event=events.append,
                resolve=resolve,
            ),
        ):
            ended = await jail.wait()
        output.seek(0), errors.seek(0)
        assert ended.code == 0, errors.read().decode()
        assert resolved == []
        return json.loads(output.readlines()[-1]), [
            (e.kind, e.host) for e in events if not e.allowed
        ]
