"""Calls that wait for the owner."""

import asyncio
import json
import logging

import pytest
from aiohttp import web

from attest.base.certificates import Credential
from attest.broker.leases import approvals, webhook
from attest.broker.leases.webhook import Webhook
from attest.errors import BadInput
from attest.relay.meaning.approving import MAX_BODY
from tests.attest.broker.harness import AGENT, refused
from tests.attest.relay.meaning.support import waiting
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, Upstream, running
from tests.postgres import stored_bytes
from tests.support import until

BODY = b'{"sum": 5, "to": "canary-account"}'


@pytest.fixture
async def stage(stage):
    await stage.allow(allow=("* /**",), approve=("POST /pay",), approve_within=100.0)
    return stage


def pay(stage, path="/pay", data=BODY, token=None, **headers):
    headers = {"Authorization": f"Bearer {token or stage.token}", **headers}
    return asyncio.create_task(stage.outcome("POST", path, data=data, headers=headers))


def retry(count):
    return {"X-Stainless-Retry-Count": str(count)}


async def approve_next(stage):
    [held] = await waiting(stage.broker)
    return await stage.broker.approve(held.id)


def rows(stage, query):
    return stage.broker.core.store.read(lambda db: db.all(query))


def held_labels(stage):
    return rows(stage, "SELECT label FROM sealed WHERE label LIKE 'approval/%'")


async def test_a_call_waits_encrypted_and_is_sent_as_the_owner_saw_it(stage):
    assert await stage.outcome("POST", "/balance") == 200
    call = pay(stage, "/Pay/?to=canary-query", **retry(0))
    [held] = await waiting(stage.broker)
    text = (await stage.broker.held_request(held.id)).text
    assert b"canary" not in stored_bytes(stage.folder)
    assert (len(stage.upstream.seen), call.done()) == (1, False)
    await stage.broker.approve(held.id, "invoice 7")
    assert await call == 200
    sent = stage.upstream.seen[1]
    relays_own = ("Host", "Authorization", "Accept-Encoding", "Content-Length", "Connection")
    headers = [f"{name}: {value}" for name, value in sent.headers.items() if name not in relays_own]
    lines = [f"POST https://{HOST}{sent.raw_path}", *headers, "", stage.upstream.bodies[1].decode()]
    assert text == "\n".join(lines)
    assert await held_labels(stage) == []
    [record] = await stage.records("approve")
    assert (record["details"]["approval"], record["details"]["reason"]) == (held.id, "invoice 7")
    assert (await stage.records("relay"))[1]["details"]["approval"] == held.id
    with refused("approval-closed", "has been made"):
        await stage.broker.approve(held.id)


async def test_an_approval_covers_only_that_runs_very_request(stage):
    first = pay(stage)
    [held] = await waiting(stage.broker)
    others = [pay(stage, "/pay?a"), pay(stage, data=BODY + b" "), pay(stage, **{"X-Note": "a"})]
    await waiting(stage.broker, 4)
    await stage.lease()
    others.append(pay(stage))
    await waiting(stage.broker, 5)
    await stage.broker.approve(held.id)
    assert await first == 200
    for each in await stage.broker.approvals():
        await stage.broker.deny(each.id)
    assert await asyncio.gather(*others) == ["approval-denied"] * 4
    assert await pay(stage) == "approval-denied"  # with no second question to the owner
    assert stage.upstream.bodies == [BODY]


async def test_tries_on_two_replicas_share_one_approval_and_make_one_call(stage):
    async with running(stage.folder, stage.upstream) as other:
        await stage.allow(allow=("* /**",), approve=("POST /pay",))
        tries = [
            pay(each, token=stage.token, **retry(n)) for n, each in enumerate([stage, other] * 3)
        ]
        await waiting(other.broker)
        await asyncio.sleep(0.1)
        await approve_next(other)
        outcomes = await asyncio.gather(*tries)
    assert sorted(map(str, outcomes)) == ["200", *["approval-used"] * 5]
    assert stage.upstream.bodies == [BODY]


@pytest.mark.slow
async def test_an_approval_outlasts_a_restart_and_can_be_withdrawn_until_it_is_used(stage):
    calls = [pay(stage), pay(stage, "/pay?b")]
    held = await waiting(stage.broker, 2)
    await stage.stop()
    await asyncio.gather(*calls, return_exceptions=True)
    await stage.start()
    for each in held:
        await stage.broker.approve(each.id)
        if "?b" in (await stage.broker.held_request(each.id)).text:
            await stage.broker.deny(each.id)
    assert [await pay(stage), await pay(stage, "/pay?b")] == [200, "approval-denied"]


async def test_the_same_request_again_is_refused_as_a_retry_or_shown_as_a_repeat(stage):
    call = pay(stage)
    first = await approve_next(stage)
    assert await call == 200
    assert await pay(stage, **retry(1)) == "approval-used"
    assert await pay(stage, **{"amz-sdk-request": "attempt=2; max=5"}) == "approval-used"
    stage.upstream.reply_with(b"")  # it may have paid, and the agent never hears
    call = pay(stage)
    assert (await approve_next(stage)).repeats == first.id
    assert await call == "upstream-failed"
    assert await pay(stage) == "approval-used"
    assert len(stage.upstream.seen) == 2


@pytest.mark.slow
async def test_a_call_that_never_left_may_be_asked_for_again(stage):
    await stage.broker.delete_secret(AGENT, "key")
    call = pay(stage)
    await approve_next(stage)
    assert await call == "secret-not-set"
    await stage.broker.set_secret(AGENT, "key", KEY.encode())
    call = pay(stage, **retry(1))
    assert (await approve_next(stage)).repeats is None
    assert await call == 200


@pytest.mark.slow
async def test_a_call_is_denied_when_its_time_is_up(stage):
    call = pay(stage)
    [held] = await waiting(stage.broker)
    stage.clock.ahead = 101
    assert await call == "approval-expired"
    assert "within 100s" in stage.last
    with refused("approval-closed", "time is up"):
        await stage.broker.approve(held.id)
    await until(lambda: stage.records("expire-approval"))
    assert await held_labels(stage) == stage.upstream.seen == []
    assert await pay(stage, **retry(1)) == "approval-expired"


async def test_an_approved_call_is_judged_again(stage):
    await stage.allow(allow=("* /**",), approve=("POST /pay",), max_requests=1)
    call = pay(stage)
    await waiting(stage.broker)
    assert await stage.outcome("POST", "/balance") == 200
    await approve_next(stage)
    assert await call == "budget-spent"
    assert await pay(stage, "/pay?b") == "budget-spent"
    assert await stage.broker.approvals() == []
    await stage.broker.reset_budget(AGENT, "key")
    call = pay(stage, "/pay?c")
    [held] = await waiting(stage.broker)
    await stage.broker.revoke_lease(held.lease)
    assert await call == "lease-revoked"
    with refused("approval-closed", "run has ended"):
        await stage.broker.approve(held.id)
    assert len(stage.upstream.seen) == 1


async def test_held_calls_are_capped_in_number_and_in_size(stage, monkeypatch):
    monkeypatch.setattr(approvals, "MAX_OPEN_PER_BUDGET", 1)
    assert await pay(stage, data=b"a" * (MAX_BODY + 1)) == "body-too-large"
    call = pay(stage)
    await waiting(stage.broker)
    await stage.lease()
    assert await pay(stage) == "too-many-approvals"
    await approve_next(stage)
    assert await call == 200


@pytest.mark.slow
async def test_the_webhook_hears_only_the_id_until_it_answers(stage, monkeypatch, caplog):
    monkeypatch.setattr(webhook, "RETRY_SECONDS", 0)
    heard = []

    async def fails_once(request):
        heard.append((request.path_qs, json.loads(await request.content.read())))
        return web.Response(status=204 if heard[1:] else 500)

    async with Upstream("127.0.0.1") as hook:
        hook.reply, url = fails_once, f"https://127.0.0.1:{hook.port}/canary?sig=canary"
        stranger = Credential.create("Another CA", ca=True).certificate_pem
        await stage.broker.set_webhook(Webhook(url, stranger))
        call = pay(stage)
        [held] = await waiting(stage.broker)
        with caplog.at_level(logging.WARNING):
            await until(lambda: "Cannot announce" in caplog.text)
        assert heard == []
        await stage.broker.set_webhook(Webhook(url, UPSTREAM_CA.certificate_pem))
        await until(lambda: rows(stage, "SELECT 1 FROM approvals WHERE announce_at IS NULL"))
    assert heard == [("/canary?sig=canary", {"id": held.id})] * 2
    assert b"canary" not in stored_bytes(stage.folder) + caplog.text.encode()
    await stage.broker.deny(held.id)
    assert await call == "approval-denied"
    for url in ("http://hook.test/canary", "https://a:canary@hook.test", "https://hook.test/a b"):
        with pytest.raises(BadInput) as error:
            await stage.broker.set_webhook(Webhook(url))
        assert "canary" not in str(error.value)
