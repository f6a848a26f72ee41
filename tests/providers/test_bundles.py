"""Every kind of credential from a real bundle: built, attested, jailed, and run under --dev."""

import json

import pytest
import tomli_w

import enclave
from tests.agents import probe
from tests.attest.relay.checks import AWS_KEYS
from tests.providers.stand_ins import secret_value
from tests.providers.support import AGENTS, SDKS, SECRETS, write_manifest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

REQUIREMENTS = "azure-identity\nboto3\ngoogle-auth[requests]\ngoogle-genai\nopenai[realtime]\n"
NAMES = ["openai", "aws", "entra", "vertex", "git", "maps", "api-key", "application-key", "orders"]
AGENT = """
import os
import with_bedrock, with_entra, with_git, with_openai, with_requests, with_vertex
import google.auth

credentials, _ = google.auth.default()
print(credentials.signer.key_id)
with open(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]) as file:
    print(file.read(), *os.environ.values())
"""


async def test_every_kind_works_from_a_bundle_that_never_holds_a_credential(
    providers, tmp_path, monkeypatch
):
    uv_config = tmp_path / "uv.toml"
    uv_config.write_text(tomli_w.dumps({"no-index": True, "find-links": [str(SDKS / "wheels")]}))
    monkeypatch.setenv("UV_CONFIG_FILE", str(uv_config))
    files = {path.name: path.read_text() for path in AGENTS.glob("*.py")}
    files["requirements.txt"] = REQUIREMENTS
    secrets = [SECRETS[name] for name in NAMES]
    manifest = write_manifest(tmp_path / "agent", secrets, files=files, programs=["git"])
    built = await enclave.build(manifest, tmp_path / "agent.bundle", dev=True)

    # --dev takes each from the developer's own variables, as the provider's tools leave them.
    (account := tmp_path / "account.json").write_text(secret_value("vertex"))
    own = {secret["env"]: secret_value(secret["name"]) for secret in secrets} | {
        "GOOGLE_APPLICATION_CREDENTIALS": str(account),
        "AWS_ACCESS_KEY_ID": AWS_KEYS["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": AWS_KEYS["SecretAccessKey"],
        "AWS_SESSION_TOKEN": AWS_KEYS["SessionToken"],
    }
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    routes = [f"::127.0.0.1:{providers.upstream.port}"]
    async with enclave.Runner(dev=True, connect_to=routes) as runner:
        result = await runner.run(built.path, args=probe(AGENT))

    assert result.exit_code == 0, (result.report.denials, result.stderr.decode()[-3000:])
    assert result.report.secrets_released == ()
    assert {request.host for request in providers.upstream.seen} == {
        host for host in providers.hosts if host in manifest.read_text()
    }
    shown = result.stdout.decode()
    assert shown.startswith("[secret vertex]\n")  # the host does not read even the lease token
    real_key = json.loads(secret_value("vertex"))["private_key"].splitlines()[5]
    for value in (*own.values(), real_key, *providers.tokens.issued):
        assert value not in shown
    denials = [each for each in result.report.denials if each.observer != "guest"]
    assert [(each.kind, each.path) for each in denials] == [
        ("relay", "/async-invoke"),
        ("relay", "/v1/realtime/client_secrets"),
    ]
