import asyncio
import json
import re
import socket
import time

import aiohttp
import jwt
import pytest
from aiohttp.test_utils import TestClient, TestServer
from jwcrypto import jwk
from jwcrypto import jwt as other_jwt

from attest import tokens
from attest.broker import open_broker, serve
from attest.broker.leases.results import _appraisals
from attest.errors import Unavailable
from attest.policy import Facts, TpmFacts
from attest.tokens import DiscoveredVerifier, TokenVerifier
from attest.wire.encoding import b64url
from tests.attest.broker.harness import AGENT, MEASUREMENT, VALUE, Guest, grant, pinned, refused
from tests.support import REPOSITORY, enclave

MANUAL = REPOSITORY / "docs/how-to/accept-tokens.md"


@pytest.fixture
async def guest(site):
    await site.broker.allow(grant(audiences=("vault", "billing")))
    return await site.running()


async def verifier(site, **changes):
    settings = {"issuer": site.server.issuer, "audience": "vault", "simulated": True} | changes
    return TokenVerifier(await site.guest().ask(tokens.JWKS_PATH), **settings)


async def test_another_library_accepts_a_token_by_discovery(site, guest):
    discovery = await guest.ask("/.well-known/openid-configuration")
    keys = await guest.ask(discovery["jwks_uri"].removeprefix(discovery["issuer"]))
    assert [key["kid"] for key in keys["keys"]] == [jwk.JWK(**keys["keys"][0]).thumbprint()]
    token = other_jwt.JWT(
        jwt=await guest.token_for("vault"),
        key=jwk.JWKSet.from_json(json.dumps(keys)),
        algs=["ES256"],
        check_claims={"iss": discovery["issuer"], "aud": "vault", "sub": AGENT, "exp": None},
    )
    claims = json.loads(token.claims)
    assert claims["exp"] - claims["iat"] <= 300
    assert claims["enclave-runner"]["measurement"] == MEASUREMENT
    assert (await site.records())[-1]["details"]["jti"] == claims["jti"]


async def test_simulated_evidence_affirms_nothing_and_needs_consent(site, guest):
    token = await guest.token_for("vault")
    submodules = jwt.decode(token, options={"verify_signature": False})["submods"]
    assert submodules.keys() == {"cpu0", "cpu1"}
    for appraisal in submodules.values():
        assert appraisal["ear.status"] == "none"
        assert set(appraisal["ear.trustworthiness-vector"].values()) == {0}
    with refused("simulated-evidence"):
        (await verifier(site, simulated=False)).verify(token)
    agent = (await verifier(site)).verify(token)
    assert (agent.agent, agent.host, agent.simulated) == (AGENT, "node-1", True)


@pytest.mark.parametrize(
    ("status", "advisories", "expected"),
    [
        ("UpToDate", (), "affirming"),
        ("UpToDate", ("X",), "warning"),
        ("OutOfDate", (), "warning"),
        ("NotRated", (), "affirming"),  # every grant for such a platform has a minimum TCB
    ],
)
def test_hardware_is_affirmed_only_when_current(status, advisories, expected):
    facts = Facts(agent=AGENT, tcb_status=status, advisories=advisories, tpm=TpmFacts())
    [enclave] = _appraisals(facts, simulated=False).values()
    assert enclave["ear.status"] == expected


async def test_a_token_is_good_for_its_audience_alone(site, guest):
    with refused("audience-not-granted"):
        await guest.token_for("payroll")
    billing = await guest.token_for("billing")
    for token in (billing, guest.token):
        with refused("bad-token", "Audience"):
            (await verifier(site)).verify(token)
    with refused("bad-token", "Audience"):
        await guest.secret(headers={"Authorization": f"Bearer {billing}"})
    with refused("bad-token", "issuer"):
        (await verifier(site, issuer="https://other.test", audience="billing")).verify(billing)


async def test_a_token_does_not_outlive_its_lease(site):
    await site.broker.allow(grant(audiences=("vault",), renew=10.0, lifetime=20.0))
    token = await (await site.running()).token_for("vault")
    with refused("token-expired"):
        (await verifier(site)).verify(token, at=time.time() + 22)


async def test_forged_tokens(site, guest):
    token, check = await guest.token_for("vault"), await verifier(site)
    header, claims = (
        jwt.get_unverified_header(token),
        jwt.decode(token, options={"verify_signature": False}),
    )
    head, body, signature = token.split(".")

    def part(value):
        return b64url(json.dumps(value).encode())

    for forged in (
        f"{part(header | {'alg': 'none'})}.{body}.",
        jwt.encode(claims, b"k" * 32, "HS256", {"kid": header["kid"]}),
        jwt.encode(claims, guest.key, "ES256", {"kid": header["kid"], "jwk": guest.pubkey}),
        f"{head}.{part(claims | {'sub': 'payroll'})}.{signature}",
        f"{part(header | {'kid': []})}.{body}.{signature}",
        *("", "..", "\udcff", "a" * 9000),
    ):
        with refused("bad-token"):
            check.verify(forged)


async def test_rotation_keeps_the_old_key_until_its_tokens_expire(site, guest):
    old = await guest.token_for("vault")
    key_id = await site.broker.rotate_token_key()
    new = await guest.token_for("vault")
    assert jwt.get_unverified_header(old)["kid"] != jwt.get_unverified_header(new)["kid"] == key_id
    assert (await verifier(site)).verify(old) == (await verifier(site)).verify(new)
    site.clock.ahead = 400
    assert [key["kid"] for key in (await site.broker.token_keys())["keys"]] == [key_id]
    site.clock.ahead = 0
    await site.broker.rotate_token_key(withdraw_old=True)
    for token in (old, new):
        with refused("unknown-token-key"):
            (await verifier(site)).verify(token)


@pytest.mark.slow
async def test_tokens_can_be_rs256_and_stay_so_through_a_rotation(site, guest):
    old = await guest.token_for("vault")
    words = ["broker", "rotate", "token-key", "--dir", site.folder, "--algorithm"]
    assert "Choose ES256 or RS256" in (await asyncio.to_thread(enclave, *words, "none")).stderr
    assert (await asyncio.to_thread(enclave, *words, "rs256")).returncode == 0
    discovery = await guest.ask("/.well-known/openid-configuration")
    assert discovery["id_token_signing_alg_values_supported"] == ["ES256", "RS256"]
    assert (await verifier(site)).verify(old).agent == AGENT

    await site.broker.rotate_token_key(withdraw_old=True)
    await guest.attest()  # the token that stands for its lease is void too
    token, [key] = await guest.token_for("vault"), (await guest.ask(tokens.JWKS_PATH))["keys"]
    assert key.keys() == {"kty", "n", "e", "kid", "alg", "use"}
    assert key["kid"] == jwk.JWK(**key).thumbprint()
    claims = json.loads(other_jwt.JWT(jwt=token, key=jwk.JWK(**key), algs=["RS256"]).claims)
    assert (await verifier(site)).verify(token).agent == claims["sub"] == AGENT
    assert await guest.secret() == VALUE
    for algorithm, signer in [("HS256", key["n"]), ("ES256", guest.key), ("none", None)]:
        with refused("bad-token", "alg"):
            (await verifier(site)).verify(
                jwt.encode(claims, signer, algorithm, {"kid": key["kid"]})
            )


async def test_a_service_follows_rotation_at_the_public_url(folder, machine, monkeypatch):
    monkeypatch.setattr(tokens, "_FETCH_PAUSE", 0)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    async with open_broker(folder) as broker, serve(broker, listener, public_url=url) as server:
        await broker.allow(grant(audiences=("billing",)))
        guest = Guest(server.address, broker.identity, machine)
        await guest.attest()
        service = DiscoveredVerifier(url, broker.identity, audience="billing", simulated=True)
        for _ in range(2):
            assert (await service.verify(await guest.token_for("billing"))).agent == AGENT
            await broker.rotate_token_key()
        # An ordinary client, which checks the certificate against the URL's own host.
        async with aiohttp.ClientSession() as http:
            path = "/.well-known/openid-configuration"
            reply = await http.get(url + path, ssl=pinned(broker.identity))
            assert (await reply.json())["issuer"] == url


async def test_the_manuals_service_admits_an_attested_agent_alone(folder, machine, monkeypatch):
    [example] = re.findall(r"```python\n(from pathlib.*?)```", MANUAL.read_text(), re.DOTALL)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    example = example.replace("https://broker.example.com", url)
    service = {}
    monkeypatch.chdir(folder)
    exec(example.replace('audience="billing"', 'audience="billing", simulated=True'), service)
    async with (
        open_broker(folder) as broker,
        serve(broker, listener, public_url=url) as server,
        TestClient(TestServer(service["app"], host="127.0.0.1")) as client,
    ):
        await broker.allow(grant(audiences=("billing", "vault")))
        guest = Guest(server.address, broker.identity, machine)
        await guest.attest()
        for audience, status in [("billing", 200), ("vault", 401)]:
            bearer = {"Authorization": f"Bearer {await guest.token_for(audience)}"}
            assert (await client.get("/invoices", headers=bearer)).status == status
        assert (await client.get("/invoices")).status == 401


async def test_a_broker_that_is_down_is_not_asked_once_for_each_caller(site, guest, monkeypatch):
    token, keys = await guest.token_for("vault"), json.dumps(await site.broker.token_keys())
    replies = [(200, b"<html>"), (200, keys.encode())]

    async def fetch(*_, **__):
        if not replies:
            await asyncio.Event().wait()
        return replies.pop(0)

    monkeypatch.setattr("attest.client.connection.fetch", fetch)
    monkeypatch.setattr(tokens, "_FETCH_PAUSE", 100)
    identity = site.broker.identity
    service = DiscoveredVerifier(site.server.issuer, identity, audience="vault", simulated=True)
    for _ in range(3):
        with pytest.raises(Unavailable, match="no JSON"):
            await service.verify(token)
    monkeypatch.setattr(tokens, "_FETCH_PAUSE", 0)
    await service.verify(token)

    # Nor does a good token wait on the fetch that a made-up key id causes.
    made_up = asyncio.create_task(service.verify(jwt.encode({}, guest.key, "ES256", {"kid": "x"})))
    await asyncio.sleep(0)
    assert (await service.verify(token)).agent == AGENT
    assert made_up.cancel()
