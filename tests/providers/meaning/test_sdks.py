"""The providers' own SDKs under rules on models, tokens, tools and approvals."""

import asyncio
import json
import socket
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from attest.base.certificates import Credential, server_extensions
from attest.broker.admin.budgets import ModelUse
from attest.relay import admission
from attest.relay.authority import anchor_pem
from enclave.host.simulation import init_simulated_broker
from tests.attest.broker.harness import AGENT
from tests.attest.relay.meaning.support import metering, waiting
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, running, staged
from tests.postgres import on_chosen_store
from tests.providers.support import SDKS
from tests.support import until

pytestmark = pytest.mark.slow

AGENTS = Path(__file__).parent / "agents"
PYTHON = [SDKS / "venv" / "bin" / "python", "-B"]
SIGNING = {"kind": "aws-sigv4", "region": "eu-central-1", "service": "bedrock"}
QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "OTEL_SDK_DISABLED": "true"}


@pytest.fixture
def folder(tmp_path):
    init_simulated_broker(tmp_path / "broker")
    return on_chosen_store(tmp_path / "broker")


async def spending(stage, sdk, **keys):
    if sdk == "bedrock":
        value = json.dumps({"AccessKeyId": "AKID" + "A" * 16, "SecretAccessKey": KEY})
        await stage.broker.set_secret(AGENT, "key", value.encode())
    return await metering(stage, **keys, **SIGNING if sdk == "bedrock" else {})


@asynccontextmanager
async def agent(stage, name, **variables):
    """Run it meanwhile, with every connection going to the relay. It must end well."""
    (roots := stage.folder.parent / "roots.pem").write_bytes(
        anchor_pem(stage.broker.identity.relay_key, HOST)
    )
    variables |= QUIET | dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"], roots)
    variables |= {"HOME": roots.parent, "RELAYED_HOSTS": HOST, "LEASE_TOKEN": stage.token}
    words = [*PYTHON, AGENTS.parents[1] / "on_loopback.py", str(stage.address[1]), AGENTS / name]
    process = await asyncio.create_subprocess_exec(
        *words, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )

    async def ends_well():
        out, err = await process.communicate()
        assert (process.returncode, out) == (0, b""), err.decode()[-3000:]

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(ends_well())
            yield
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


@pytest.mark.parametrize(
    ("sdk", "calls"), [("openai", 11), ("anthropic", 6), ("gemini", 7), ("bedrock", 9)]
)
async def test_an_sdks_calls_are_metered_and_cannot_overspend_together(
    folder, sdk, calls, monkeypatch
):
    monkeypatch.setattr(admission, "RESERVE_WAIT", 0)  # or the calls would queue, and all pass
    async with staged(folder) as stage:
        provider = await spending(stage, sdk, models=("small",), max_tokens=70_000)

        async def refused_for_now():
            codes = [each.get("refusal", {}).get("code") for each in await stage.records("relay")]
            return codes.count("budget-reserved")

        async def reply(request):
            """The three large calls stay open until the other five have been refused."""
            response = await provider(request)
            while "20000" in str(provider.bodies[-1]) and await refused_for_now() < 5:
                await asyncio.sleep(0.05)
            return response

        stage.upstream.reply = reply
        async with agent(stage, f"with_{sdk}.py"):
            pass
        await stage.ended(calls)
        [budget] = await stage.broker.budgets()
    [use] = budget.models.values()
    # OpenAI's embeddings have no output, and Gemini's report nothing.
    inputs, outputs = calls - (sdk == "gemini"), calls - (sdk in ("openai", "gemini"))
    assert use == ModelUse(calls, 30 * inputs, 12 * outputs, use.unreported_tokens)
    assert bool(use.unreported_tokens) == (sdk == "gemini")
    assert budget.tokens == use.input_tokens + use.output_tokens + use.unreported_tokens < 1000


@pytest.mark.parametrize("sdk", ["openai", "bedrock"])
async def test_an_sdks_retries_ask_the_owner_once_and_make_the_call_once(folder, sdk):
    async with staged(folder) as stage:
        provider = await spending(stage, sdk, max_tokens=70_000, approve=("POST /**",))
        provider.open.clear()  # so that the approved try times out too
        async with agent(stage, "retrying.py", SDK=sdk):
            await until(lambda: stage.records("relay"), 200)  # the first try has hung up
            [held] = await waiting(stage.broker)
            await stage.broker.approve(held.id)
        assert len(provider.bodies) == len(await stage.records("hold")) == 1


async def test_an_mcp_client_calls_only_the_listed_tools_of_a_real_server(folder, tmp_path):
    certificate = Credential.create(HOST, UPSTREAM_CA, extensions=server_extensions(HOST))
    (tmp_path / "server.pem").write_text(certificate.to_pem())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [AGENTS / "mcp_server.py", str(listener.fileno()), tmp_path / "server.pem"]
        upstream = SimpleNamespace(port=listener.getsockname()[1])
        options = {"pass_fds": [listener.fileno()], "stdout": subprocess.PIPE, "text": True}
        server = subprocess.Popen([*PYTHON, *words], env=QUIET, **options)
    try:
        async with running(folder, upstream) as stage:
            rule = {"tools": ("search", "refund"), "approve": ("tool refund",)}
            await stage.allow(allow=("* /mcp",), **rule)
            async with agent(stage, "with_mcp.py"):
                for _ in range(2):
                    [held] = await until(stage.broker.approvals, 200)
                    assert held.tool == "refund"
                    await stage.broker.approve(held.id)

            async def counted():
                return (await stage.broker.budgets())[0].tools == {"search": 2, "refund": 2}

            await until(counted)
    finally:
        server.kill()
        called = server.communicate()[0].splitlines()
    assert called == ["search auto", "refund auto", "search legacy", "refund legacy"]
