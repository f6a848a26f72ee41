"""Calls that mint credentials, escaped paths, and how a refusal reaches the host and the owner."""

import re
import tomllib
from unittest.mock import patch

import pytest
from aiohttp import web
from msgspec.structs import replace

import enclave
from attest.broker.runs.denials import relay_denials
from attest.errors import Refused
from attest.policy.edit import EMPTY_POLICY, grant_text
from attest.relay.choosing import choose_rule
from attest.relay.credentials import find_credential
from attest.relay.screening import Head, screen
from attest.wire import kbs, statements
from tests.agents import probe, write_agent
from tests.attest.broker.hardware import Commands
from tests.attest.broker.harness import AGENT as NAME
from tests.attest.broker.harness import refused
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, Upstream, relaying, rule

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
    "call",
    [
        "POST /v1/realtime/client_secrets",
        "POST /v1/Realtime/Sessions/",
        "POST /v1/realtime%2Fclient_secrets",
        "POST /v1/realtime/%2Fclient_secrets",
        "POST /v1/realtime/client_secrets%3Fa",
        "POST /v1alpha/auth_tokens",
        "POST /v1/projects/-/serviceAccounts/a:generateAccessToken",
        "GET /oauth2/token",
        "GET /jwt/auth",
    ],
)
def test_no_wildcard_allows_a_call_that_mints(call):
    def choose(*allow):
        headers = [("Host", HOST), ("X-Api-Key", "enclave-lease-" + "a" * 64)]
        credential = find_credential(head := Head(HOST, *call.split(), (1, 1), headers))
        return choose_rule(screen(credential.remove_token(head)), credential, [rule(allow=allow)])

    with pytest.raises(Refused, match="no wildcard allows it") as caught:
        choose("* /**", "POST /v1/realtime/*")
    assert caught.value.item == call
    assert choose("* /**", call)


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


async def test_a_host_learns_neither_the_order_of_refusals_nor_even_with_a_waiver_a_path(stage):
    async def denials(*grants):
        core = stage.broker.core
        await stage.broker.set_policy(EMPTY_POLICY + "".join(map(grant_text, grants)))
        signed = statements.sign(statements.LEASE, stage.holder.lease, core.statement_key)
        with patch.object(core, "identity", replace(core.identity, simulated=False)):
            return await relay_denials(core, signed)

    await stage.broker.set_secret(NAME, "other", KEY.encode())
    plain = relaying()
    rules = plain.relay | {"other": rule(host="other.test")}
    plain = replace(plain, secrets=(*rules,), relay=rules)
    waived = replace(plain, waive=("audit_hook",))
    await stage.broker.allow(plain)
    assert await stage.outcome(host="other.test") == "host-not-allowed"
    for path, code in (("/patients/ann", "call-not-allowed"), ("/a/..%2F", "ambiguous-request")):
        assert await stage.outcome(path=path) == code
    codes = [{"code": c} for c in ("ambiguous-request", "call-not-allowed", "host-not-allowed")]
    assert await denials(plain) == await denials(waived, plain) == await denials() == codes
    hosts = [HOST, HOST, "other.test"]
    assert await denials(waived) == [c | {"host": h} for c, h in zip(codes, hosts, strict=True)]


async def test_allow_keeps_that_waiver_only_for_a_bundle_that_asks_for_the_hook(stage, capsys):
    broker = Commands(stage, capsys)
    for hook in (True, None):
        shown = await broker.allow("--waive", "audit_hook", relay=rule(), audit_hook=hook)
        assert bool(re.search("waived.*audit_hook", shown)) == bool(hook)
