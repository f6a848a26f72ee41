"""Calls that mint credentials, escaped paths, and how a refusal reaches the host and the owner."""

import tomllib

import pytest
from aiohttp import web
from msgspec.structs import replace

import enclave
from attest.errors import Refused
from attest.relay.choosing import choose_rule
from attest.relay.credentials import find_credential
from attest.relay.screening import Head, screen
from attest.wire import kbs, statements
from tests.agents import probe, write_agent
from tests.attest.broker.harness import refused
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, Upstream, rule

RELEASED = "a-released-password"
AGENT = f"""
import http.client, os
for path in PATHS:
    link = http.client.HTTPSConnection({HOST!r})
    link.request("GET", path, headers={{"Authorization": "Bearer " + os.environ["KEY"]}})
    reply = link.getresponse()
    print(reply.status, reply.read() == path.encode())
"""


@pytest.mark.parametrize(
    "path",
    [
        "/v1/realtime/client_secrets",
        "/v1/Realtime/Sessions/",
        "/v1/realtime%2Fclient_secrets",
        "/v1/realtime/client_secrets%3Fa",
        "/v1alpha/auth_tokens",
        "/v1/projects/-/serviceAccounts/a:generateAccessToken",
    ],
)
def test_no_wildcard_allows_a_call_that_mints(path):
    def choose(*allow):
        headers = [("Host", HOST), ("X-Api-Key", "enclave-lease-" + "a" * 64)]
        credential = find_credential(head := Head(HOST, "POST", path, (1, 1), headers))
        return choose_rule(screen(credential.remove_token(head)), credential, [rule(allow=allow)])

    with pytest.raises(Refused, match="no wildcard allows it") as caught:
        choose("* /**", "POST /v1/realtime/*")
    assert caught.value.item == f"POST {path}"
    assert choose("* /**", f"POST {path}")


@pytest.mark.slow
async def test_a_run_passes_escaped_paths_and_reports_what_the_relay_refused(tmp_path):
    passing = ["/a/plain%20one", "/a/group%2Fname/issues", "/a/team%23x/y", "/a/why%3F", "/a/9%25"]
    failing = ["/b", "/b", "/d", f"/c/{RELEASED}", "/a/..%2Fb"]
    relay = {"host": HOST, "allow": ["GET /a/**"]}
    manifest = write_agent(
        tmp_path / "agent",
        files_in_folder={"ca.pem": UPSTREAM_CA.certificate_pem},
        network=[{"host": HOST, "ca": "ca.pem"}],
        secrets=[{"name": "key", "env": "KEY", "relay": relay}, {"name": "db", "env": "DB"}],
        attestation={"tpm": False},
    )
    built = await enclave.build(manifest, tmp_path / "b", dev=True)

    async def echo(request):
        return web.Response(text=request.raw_path)

    async with Upstream(HOST) as upstream:
        upstream.reply, code = echo, AGENT.replace("PATHS", repr(passing + failing))
        async with enclave.Runner(dev=True, connect_to=[f"::127.0.0.1:{upstream.port}"]) as runner:
            secrets = {"key": KEY, "db": RELEASED}
            result = await runner.run(built.path, args=probe(code), secrets=secrets)
    assert result.stdout.decode().splitlines()[:6] == [*["200 True"] * 5, "403 False"]
    plain, other, secret, ambiguous = result.report.denials
    assert (plain.kind, plain.name, plain.host) == ("relay", "call-not-allowed", HOST)
    assert tomllib.loads(plain.allow)["secrets"] == [
        {"name": "key", "relay": {"allow": ["GET /a/**", "GET /b", "GET /d"]}}
    ]
    assert other.allow == plain.allow
    assert (secret.path, secret.allow) == ("/c/[secret db]", "")
    assert RELEASED not in str(result.report)
    assert "disguised dot segment" in str(ambiguous)


async def test_a_hardware_broker_tells_the_host_only_the_code_and_the_owner_the_rule(stage):
    async def denials(lease):
        return (await stage.holder.ask(kbs.DENIALS_PATH, {"lease": lease}))["denials"]

    assert await stage.outcome() == 200
    for path in ("/patients/ann", "/patients/bob"):
        assert await stage.outcome(path=path) == "call-not-allowed"
    signed = statements.sign(statements.LEASE, stage.holder.lease, stage.broker.core.statement_key)
    assert [each["item"] for each in await denials(signed)] == [
        "POST /patients/ann",
        "POST /patients/bob",
    ]
    stage.broker.core.identity = replace(stage.broker.core.identity, simulated=False)
    assert await denials(signed) == [{"code": "call-not-allowed"}]
    with refused("bad-lease"):
        await denials(signed[:-4] + "AAAA")
    assert '"POST /patients/bob"' in (await stage.records("relay"))[-1]["details"]["remedy"]
