"""The SDKs' common calls, against the relay alone. Each gets only what its manifest delivers."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from attest.relay.authority import anchor_pem
from enclave.host.simulation import init_simulated_broker
from enclave.manifest import load_manifest
from tests.attest.broker.harness import AGENT, grant
from tests.attest.relay.support import running, token_of
from tests.providers.stand_ins import secret_value
from tests.providers.support import AGENTS, SDKS, SECRETS, write_manifest

pytestmark = pytest.mark.slow

# Each agent's secrets, and the refusals that it provokes.
CASES = {
    "openai": (["openai"], ["call-not-allowed"]),
    "anthropic": (["anthropic"], ["call-not-allowed"]),
    "foundry": (["foundry"], []),
    "bedrock": (["aws"], ["call-not-allowed"]),
    "anthropic_bedrock": (["aws"], []),
    "s3": (["archive"], ["call-not-allowed"] * 2),
    "entra": (["entra"], []),
    "vertex": (["vertex"], []),
    "anthropic_vertex": (["vertex"], []),
    "gemini": (["gemini"], ["call-not-allowed"]),
    "litellm": (["openai", "anthropic", "gemini", "aws", "vertex", "entra"], []),
    "requests": (["maps", "api-key", "application-key", "orders"], []),
}


async def delivered(stage, manifest, folder):
    """Allow the manifest's secrets, attest, and return the variables that an agent would have."""
    rules = {secret.name: secret.relay for secret in manifest.secrets}
    for name in rules:
        await stage.broker.set_secret(AGENT, name, secret_value(name).encode())
    await stage.broker.allow(grant(tpm=False, secrets=tuple(rules), relay=rules), only=True)
    guest, variables = await stage.guest(secrets=list(rules)), dict(manifest.agent.env)
    for secret in manifest.secrets:
        placeholder = await token_of(guest, secret.name)
        if secret.env:
            variables[secret.env] = placeholder
        else:
            (file := folder / Path(secret.file).name).write_text(placeholder)
            variables = {k: str(file) if v == secret.file else v for k, v in variables.items()}
    hosts = sorted({host for rule in rules.values() for host in rule.hosts})
    roots = folder / "roots.pem"
    roots.write_bytes(b"".join(anchor_pem(stage.broker.identity.relay_key, host) for host in hosts))
    trust = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"], str(roots))
    return variables | trust | {"RELAYED_HOSTS": " ".join(hosts), "HOME": str(folder)}


@pytest.mark.parametrize("agent", CASES)
async def test_an_sdk_runs_unchanged(agent, providers, tmp_path):
    names, refusals = CASES[agent]
    manifest = load_manifest(write_manifest(tmp_path / "agent", [SECRETS[name] for name in names]))
    init_simulated_broker(tmp_path / "broker")
    async with running(tmp_path / "broker", providers.upstream, hosts="") as stage:
        variables = await delivered(stage, manifest, tmp_path) | {"PATH": os.defpath}
        program = [SDKS / "venv" / "bin" / "python", "-B", AGENTS.parent / "on_loopback.py"]
        command = [*program, str(stage.address[1]), AGENTS / f"with_{agent}.py"]
        ran = await asyncio.to_thread(
            subprocess.run, command, env=variables, capture_output=True, text=True
        )
        records = await stage.records("relay") + await stage.records("relay-end")
    found = [record["refusal"] for record in records if "refusal" in record]
    assert (ran.returncode, ran.stdout) == (0, ""), f"{found}\n{ran.stderr[-3000:]}"
    assert [each["code"] for each in found if each["code"] != "hung-up"] == refusals
    assert len(providers.tokens.asked) == len({"entra", "vertex", "orders"} & {*names})
    assert providers.stored.get("chunked", False) == (agent == "s3")
