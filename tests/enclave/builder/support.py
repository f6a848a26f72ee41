"""Small agents, wheels and a jail to run bundles in, with no broker."""

import asyncio
import base64
import hashlib
import json
import subprocess
import tempfile
import textwrap
import zipfile

import msgspec
import pytest

from attest.identity import BrokerIdentity
from enclave.backends import plan_launch
from enclave.builder import build as building
from enclave.bundle import index
from enclave.bundle.layers import Layer, write_archive
from enclave.bundle.stage import stage
from enclave.config import Agent, BundleConfig
from enclave.contract import layout
from enclave.jail.launch import start_jail
from enclave.jail.spec import JailSpec

BROKER = BrokerIdentity(simulated=True, ca="a CA", statement_key={"kty": "EC"})
MANIFEST = '[agent]\nname = "sample"\nentry = "agent.py"\n'
WITH_REQUIREMENTS = MANIFEST + 'requirements = "requirements.txt"\n'

# Imports what the real guest does, and then runs whichever entry a test names, without attesting.
GUEST_WITHOUT_BROKER = b"""
import json, os, secrets, ssl, sys
import attest.wire.jwe
from enclave.guest.agent import run_agent

def main():
    sys.modules_before_the_agent = set(sys.modules)
    entry, *args = json.loads(os.environ.pop("COMMAND"))
    run_agent(entry, args)
"""


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(content).encode() if isinstance(content, str) else content)
    return folder


def write_agent(folder, files=None):
    return write_files(folder, {"enclave.toml": MANIFEST, "agent.py": "pass\n", **(files or {})})


def build(folder, output=None, *, broker=BROKER, **options):
    output = output or folder.with_name(f"{folder.name}.bundle")
    return asyncio.run(building.build(folder, output, broker=broker, **options))


def build_without_broker(folder):
    sources = building.guest_sources() | {"enclave/guest/main.py": GUEST_WITHOUT_BROKER}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "guest_sources", lambda: sources)
        return build(folder)


def run(bundle, *command, files=None, mounts=(), env=None):
    """Run an entry in the real jail. `files` are laid over the bundle's, as a host might."""

    async def confined(launch, stdout, stderr):
        spec = JailSpec(
            argv=launch.argv,
            env={**launch.env, "COMMAND": json.dumps(command), **(env or {})},
            cwd=launch.cwd,
            mounts=[*launch.mounts, *mounts],
            files=files or {},
            stdout=stdout.fileno(),
            stderr=stderr.fileno(),
        )
        async with start_jail(spec) as jail:
            return (await jail.wait()).code

    with (
        stage(bundle.path) as staged,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        code = asyncio.run(confined(plan_launch(staged, "sim"), stdout, stderr))
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())


def write_wheel(folder, name, version, files, requires=()):
    """A wheel whose bytes depend on the arguments alone."""
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    members = {
        **{path.replace("INFO", info): text for path, text in files.items()},
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = ""
    for path, text in members.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        record += f"{path},sha256={digest.decode()},{len(text)}\n"
    members[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n"
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in members.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return wheel


def certificate_and_key():
    """A new self-signed certificate and private key, as PEM."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=Own"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    both = subprocess.run(
        [*command.split(), "-keyout", "-"], capture_output=True, check=True
    ).stdout
    key, start, certificate = both.partition(b"-----BEGIN CERTIFICATE")
    return start + certificate, key


def tiny_bundle(path, members=None, packages=None, **settings):
    """A well-formed bundle with no interpreter, which is quick to copy and to damage."""
    config = BundleConfig(**{"agent": Agent("sample", "agent.py"), "broker": BROKER, **settings})
    members = {
        "/app/agent.py": b"print(1)",
        layout.CONFIG: msgspec.json.encode(config),
        index.CONTENTS: msgspec.json.encode(index.Contents("3.11.0", "/usr/site", packages or {})),
        **(members or {}),
    }
    with tempfile.TemporaryFile() as scratch, open(path, "wb") as file:
        layer = Layer(scratch)
        for name, data in members.items():
            layer.add(name, data)
        write_archive([layer], file)
    return path
