"""A second kind of credential takes one class and one row in the table."""

import hmac

import pytest
from aiohttp import web

from attest.base.net.relayed import TOKEN
from attest.relay import credentials
from attest.relay.credentials.kind import Authorised
from attest.relay.scrubbing import Scrubber
from tests.attest.broker.harness import AGENT, grant
from tests.attest.relay.support import HOST, KEY, rule, token_of

SIGNING_HOST = "other.test"
SIGNING_KEY = b"a signing key, with spaces"


def signature(path):
    return hmac.new(SIGNING_KEY, path.encode(), "sha256").hexdigest()


class SignedQuery:
    """The agent sends `?as=signer:TOKEN`, and the upstream gets a signature of the path."""

    place = "in the query"

    def __init__(self, token):
        self.token = token

    @staticmethod
    def serves(rule):
        return rule.host == SIGNING_HOST

    @staticmethod
    def placeholder(token):
        return f"signer:{token}"

    @classmethod
    def find_token(cls, head):
        found = TOKEN.fullmatch(head.target.partition("?as=signer:")[2])
        return found and cls(found[0])

    def remove_token(self, head):
        return head._replace(target=head.target.partition("?")[0])

    def check(self, rule):
        """Every rule of this kind allows the one place."""

    async def authorise(self, request, context):
        secret = context.secret
        signed = hmac.new(secret, request.path.encode(), "sha256").hexdigest()
        scrub = {signed: "sig=", secret.decode(): ""}
        return Authorised(request._replace(query=f"?sig={signed}"), scrub)


@pytest.fixture
async def placeholder(stage, monkeypatch):
    """The signing secret's. `stage.token` stays that of a key in a header."""
    monkeypatch.setattr(credentials, "KINDS", [SignedQuery, *credentials.KINDS])
    await stage.broker.set_secret(AGENT, "signing", SIGNING_KEY)
    relay = {"key": rule(), "signing": rule(host=SIGNING_HOST, max_requests=1)}
    await stage.broker.allow(grant(tpm=False, secrets=("key", "signing"), relay=relay))
    await stage.lease(secrets=["key", "signing"])
    return await token_of(stage.holder, "signing")


async def test_a_second_kind_is_relayed_scrubbed_charged_and_recorded(stage, placeholder):
    async def echo(request):
        return web.Response(text=f"{request.query_string} {SIGNING_KEY.decode()}")

    stage.upstream.reply = echo
    call = {"path": f"/v1/chat?as={placeholder}", "host": SIGNING_HOST, "headers": {}}
    assert placeholder.startswith("signer:")
    assert await stage.outcome(**call) == 200
    [seen] = stage.upstream.seen
    assert seen.raw_path == f"/v1/chat?sig={signature('/v1/chat')}"
    assert "Authorization" not in seen.headers
    assert stage.last == f"sig={'*' * 64} {'*' * len(SIGNING_KEY)}"
    [record] = await stage.ended()
    assert (record["details"]["secret"], record["details"]["status"]) == ("signing", 200)
    assert await stage.outcome(**call) == "budget-spent"
    assert await stage.outcome() == 200
    assert stage.upstream.seen[1].headers["Authorization"] == f"Bearer {KEY}"


async def test_a_secret_is_spent_only_as_its_own_kind(stage, placeholder):
    as_a_key = {"X-Api-Key": placeholder.removeprefix("signer:")}
    assert await stage.outcome(host=SIGNING_HOST, headers=as_a_key) == "token-misplaced"
    assert "belongs in the query" in stage.last
    as_a_signer = f"/v1/chat?as=signer:{stage.token}"
    assert await stage.outcome(path=as_a_signer, host=HOST, headers={}) == "token-misplaced"
    assert "belongs in a header" in stage.last
    assert stage.upstream.seen == []


async def test_screening_applies_to_every_kind(stage, placeholder):
    call = {"path": f"/v1/chat?as={placeholder}", "host": SIGNING_HOST}
    assert await stage.outcome(**call, headers={"X-Api-Key": "theirs"}) == "other-credential"
    assert await stage.outcome(headers={}) == "no-token"
    assert "no lease token in the query or in a header" in stage.last
    assert stage.upstream.seen == []


def test_a_value_that_contains_another_is_masked_whole():
    inner, outer = "0123456789abcdef", "session-0123456789abcdef-signed"
    scrubber = Scrubber({inner: "", outer: ""})
    pieces = [scrubber.feed(bytes([each])) for each in f"{outer} {inner}\n".encode()]
    assert b"".join(pieces).decode() == f"{'*' * len(outer)} {'*' * len(inner)}\n"
