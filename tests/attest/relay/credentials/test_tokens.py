"""OAuth clients and Google's service accounts. tests/providers has the same with their SDKs."""

import asyncio
import json
import time
from types import SimpleNamespace

import jwt
import pytest
from aiohttp import web

from attest.base.certificates import Credential
from attest.relay import access_tokens
from tests.attest.broker.harness import AGENT, grant, refused
from tests.attest.relay.checks import CLIENT_SECRET, TokenEndpoint, google_account
from tests.attest.relay.credentials.support import basic, hold
from tests.attest.relay.support import UPSTREAM_CA, rule

LOGIN, PATH = "other.test", "/tenant/oauth2/v2.0/token"
ENDPOINT = {"token_url": f"https://{LOGIN}{PATH}", "token_ca": UPSTREAM_CA.certificate_pem}


def client(**changes):
    return rule(**{"kind": "oauth2", "client_id": "triage", "scope": "read", **ENDPOINT} | changes)


@pytest.fixture
async def tokens(stage, monkeypatch):
    """The token endpoint. Its `ahead` moves the relay's clock, and `stage.token` is a client's."""

    async def reply(request):
        if request.host == LOGIN:
            return await tokens(request)
        tokens.check(request, "read")
        return web.Response(text=request.headers["Authorization"])

    tokens, stage.upstream.reply = TokenEndpoint("triage"), reply
    tokens.ahead = 0
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + tokens.ahead)
    monkeypatch.setattr(access_tokens, "time", clock)
    [stage.token] = await hold(stage, key=(CLIENT_SECRET, client()))
    return tokens


def ask(stage, path=PATH, headers=None, **form):
    return stage.outcome(path=path, host=LOGIN, headers=headers or {}, data=form)


async def test_the_relay_answers_the_agents_token_request_and_makes_its_own(stage, tokens):
    discovery = "/tenant/v2.0/.well-known/openid-configuration"
    assert await stage.outcome("GET", discovery, host=LOGIN, headers={}) == 200
    assert json.loads(stage.last)["token_endpoint"] == ENDPOINT["token_url"]
    assert await ask(stage, headers=basic("admin", stage.token), scope="write") == 200
    assert await ask(stage, client_id="admin", client_secret=stage.token, scope="write") == 200
    assert stage.upstream.seen == []
    stage.token = json.loads(stage.last)["access_token"]
    assert await asyncio.gather(*(stage.outcome() for _ in range(5))) == [200] * 5
    assert set(stage.last.removeprefix("Bearer ")) == {"*"}
    form = {"client_id": "triage", "client_secret": CLIENT_SECRET, "scope": "read"}
    assert tokens.asked == [{"grant_type": "client_credentials", **form}]


async def test_a_placeholder_reaches_nothing_else_at_the_token_host(stage, tokens):
    assert (
        await ask(stage, "/common/oauth2/v2.0/token", client_secret=stage.token)
        == "token-misplaced"
    )
    assert ENDPOINT["token_url"] in stage.last
    assert await ask(stage, client_secret="theirs") == "no-token"
    assert await stage.outcome(path=PATH, host=LOGIN) == "host-not-allowed"
    assert await stage.outcome(headers={"Api-Key": stage.token[:-7]}) == "token-misplaced"
    await stage.holder.ask("/enclave/v1/finish", {})
    assert await ask(stage, client_secret=stage.token) == "lease-finished"
    assert stage.upstream.seen == []


async def test_a_token_is_renewed_before_it_expires_and_when_it_is_rejected(stage, tokens):
    async def fetched_after(seconds):
        tokens.ahead = seconds
        assert await stage.outcome() == 200
        return len(tokens.asked)

    assert [await fetched_after(0), await fetched_after(3200)] == [1, 1]
    while await fetched_after(3400) < 2:  # meanwhile the old one serves
        pass
    assert await fetched_after(9000) == 3
    tokens.issued.clear()
    assert await stage.outcome() == 401
    assert "eyJreal" not in stage.last
    assert await fetched_after(9000) == 4
    tokens.secret = "a-rotated-client-secret"
    await stage.broker.set_secret(AGENT, "key", tokens.secret.encode())
    assert await fetched_after(9000) == 5
    await stage.broker.allow(stage_grant(client_auth="basic"))
    assert await fetched_after(9000) == 6
    assert "client_secret" not in tokens.asked[-1]


async def test_calls_that_are_rejected_cannot_flood_the_token_endpoint(stage, tokens):
    for _ in range(4):
        await stage.outcome()
        tokens.issued.clear()
        assert await stage.outcome() == 401
    assert len(tokens.asked) == 2
    tokens.ahead = access_tokens.DROP_EVERY
    assert [await stage.outcome(), await stage.outcome()] == [401, 200]


def stage_grant(**changes):
    return grant(tpm=False, relay={"key": client(**changes)})


async def test_a_failure_is_explained_without_the_endpoints_words_and_not_repeated(stage, tokens):
    tokens.secret = "another"
    assert [await stage.outcome() for _ in range(3)] == ["token-refused"] * 3
    assert "(401, invalid_client, AADSTS7000215)" in stage.last
    assert "real~" not in stage.last + str(await stage.ended(3))
    assert (len(tokens.asked), await stage.spent()) == (1, (0, 0))
    tokens.secret, tokens.ahead = CLIENT_SECRET, access_tokens.RETRY_AFTER
    assert await stage.outcome() == 200


@pytest.mark.parametrize(
    "answer",
    [
        web.Response(status=307, headers={"Location": "https://localhost/"}),
        web.Response(text="<html>"),
        web.json_response({"access_token": "a\r\nX-Other: b"}),
        web.json_response({"access_token": "a" * 20, "token_type": "DPoP"}),
    ],
)
async def test_only_a_bearer_token_from_the_endpoint_itself_is_taken(stage, tokens, answer):
    async def reply(_):
        return answer

    stage.upstream.reply = reply
    assert await stage.outcome() == "token-refused"
    assert len(stage.upstream.seen) == 1


async def test_the_token_host_is_verified_under_its_own_ca(stage, tokens):
    await stage.broker.allow(stage_grant(token_ca=Credential.create("x", ca=True).certificate_pem))
    assert await stage.outcome() == "upstream-unverified"
    assert "`token_ca`" in stage.last
    assert stage.upstream.seen == []


async def test_a_service_account_is_spent_as_the_rule_says(stage, tokens):
    google = rule(kind="google", scope="read", subject="ops@example.com", **ENDPOINT)
    [placeholder] = await hold(stage, key=(google_account(), google))
    account, real = json.loads(placeholder), json.loads(google_account())
    assert {key for key in account if account[key] == real[key]} == {"type", "project_id"}
    header = {"kid": account["private_key_id"]}
    signed = jwt.encode({"sub": "ceo@example.com"}, account["private_key"], "RS256", header)
    assert await ask(stage, assertion=signed) == 200
    for token in (json.loads(stage.last)["access_token"], signed):
        assert await stage.outcome(headers={"Authorization": f"Bearer {token}"}) == 200
    [asked] = tokens.asked
    assert asked["claims"]["sub"] == "ops@example.com"

    await stage.broker.set_secret(AGENT, "key", json.dumps(real | {"private_key": "x"}).encode())
    assert await stage.outcome(headers={"Authorization": f"Bearer {signed}"}) == "unusable-secret"
    with refused("unusable-secret"):
        await hold(stage, key=('{"type": "authorized_user"}', google))
