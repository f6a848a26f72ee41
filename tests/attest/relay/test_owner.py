"""What the owner can count on: no release, revocation, rotation, budgets and records."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from attest.broker import open_broker
from attest.broker.leases.ledger import StoreLedger
from attest.errors import BadInput, Refused, Unavailable
from attest.policy.edit import EMPTY_POLICY, grant_text
from enclave.host.simulation import load_vendor
from tests.attest.broker.harness import AGENT, MEASUREMENT, OTHER_MEASUREMENT, grant, refused
from tests.attest.relay.support import HOST, KEY, relaying, rule, token_of
from tests.support import enclave

PLAIN = grant(tpm=False, measurements=(OTHER_MEASUREMENT,))


def policy_of(*grants):
    return "\n".join([EMPTY_POLICY, *map(grant_text, grants)])


async def test_a_relayed_secret_is_no_resource(stage):
    with refused("secret-relayed", "never released"):
        await stage.holder.secret()
    with refused("secret-relayed"):
        await stage.holder.secret(headers={"Authorization": f"Bearer {stage.holder.token}"})
    assert [record["refusal"]["code"] for record in await stage.records("release")] == [
        "secret-relayed"
    ] * 2


async def test_no_second_grant_can_release_it(stage):
    for only in (False, True):
        with refused("secret-relayed", "policy set"):
            await stage.broker.allow(PLAIN, only=only)
    with pytest.raises(BadInput, match=r"grant#2\.secrets: .*which another grant relays"):
        await stage.broker.set_policy(policy_of(relaying(), PLAIN))
    await stage.broker.set_policy(policy_of(PLAIN))
    with pytest.raises(BadInput, match="allow --only"):
        await stage.allow()


async def test_a_lease_from_before_the_relay_gets_the_key_no_more(stage):
    await stage.broker.set_policy(policy_of(grant(tpm=False)))
    guest = await stage.guest()
    assert await guest.secret() == KEY.encode()
    with refused("secret-not-relayed"):
        await token_of(guest)
    await stage.allow()
    with refused("secret-relayed"):
        await guest.secret()


async def test_a_token_needs_the_secret_in_the_lease_and_outlasts_a_renewal(stage):
    with refused("secret-not-relayed"):
        await token_of(await stage.guest(secrets=[]))
    await stage.holder.attest(tpm=False)
    assert await stage.outcome() == 200
    await token_of(stage.holder)
    assert await stage.outcome() == "unknown-token"


async def test_a_rotated_key_is_used_by_the_very_next_call(stage):
    assert await stage.outcome() == 200
    async with open_broker(stage.folder) as elsewhere:
        await elsewhere.set_secret(AGENT, "key", b"sk-new\n")
        assert await stage.outcome() == 200
        await elsewhere.set_secret(AGENT, "key", b"sk-new\r\nX-Injected: 1")
        assert await stage.outcome() == "unusable-secret"
        await elsewhere.delete_secret(AGENT, "key")
        assert await stage.outcome() == "secret-not-set"
    used = [seen.headers["Authorization"] for seen in stage.upstream.seen]
    assert used == [f"Bearer {KEY}", "Bearer sk-new"]
    await stage.ended(4)
    assert await stage.spent() == (2, 8)


async def lapse(stage, _owner):
    stage.clock.ahead = 301


WITHDRAWALS = {
    "lease-revoked": lambda stage, owner: owner.revoke_lease(stage.holder.lease["id"]),
    "measurement-revoked": lambda _, owner: owner.revoke("measurement", MEASUREMENT),
    "call-not-allowed": lambda _, owner: owner.allow(relaying(allow=())),
    "no-grant": lambda _, owner: owner.set_policy(EMPTY_POLICY),
    "lease-lapsed": lapse,
}


@pytest.mark.parametrize("code", WITHDRAWALS)
async def test_a_withdrawal_cuts_a_silent_stream_and_refuses_the_next_call(stage, code):
    stage.upstream.reply = stage.upstream.stream
    async with stage.request() as response:
        async with open_broker(stage.folder) as owner:  # it shares nothing but the store
            await WITHDRAWALS[code](stage, owner)
        assert await stage.outcome() == code
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    await stage.upstream.hung_up.wait()
    [record] = await stage.ended()
    assert (record["refusal"]["code"], len(stage.upstream.seen)) == (code, 1)


async def test_a_call_that_still_awaits_its_reply_is_told_why(stage):
    async def never(request):
        await stage.broker.revoke_lease(stage.holder.lease["id"])
        await asyncio.Event().wait()

    stage.upstream.reply = never
    assert await stage.outcome() == "lease-revoked"


async def test_with_no_store_nothing_passes(stage, monkeypatch):
    async def broken(_work):
        raise Unavailable("The disk is gone.")

    stage.upstream.reply = stage.upstream.stream
    async with stage.request() as response:
        with monkeypatch.context() as patch:
            patch.setattr(stage.broker.core.store, "write", broken)
            assert await stage.outcome() == "relay-unavailable"
            patch.setattr(stage.broker.core.store, "read", broken)
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
    [record] = await stage.ended()
    assert (record["refusal"]["code"], len(stage.upstream.seen)) == ("relay-unavailable", 1)


async def test_a_request_budget_holds_under_a_race_a_new_lease_and_a_restart(stage):
    await stage.allow(max_requests=5)
    outcomes = await asyncio.gather(*(stage.outcome() for _ in range(12)))
    assert (outcomes.count(200), outcomes.count("budget-spent")) == (5, 7)
    await stage.lease()
    assert await stage.outcome() == "budget-spent"
    await stage.stop()
    await stage.start()
    assert await stage.outcome() == "budget-spent"
    assert "5 requests" in stage.last
    assert len(stage.upstream.seen) == 5


async def test_each_measurement_has_its_own_budget_and_the_lowest_limit_holds(stage):
    both = (MEASUREMENT, OTHER_MEASUREMENT)
    await stage.broker.allow(
        grant(tpm=False, measurements=both, relay={"key": rule(max_requests=1)})
    )
    assert [await stage.outcome(), await stage.outcome()] == [200, "budget-spent"]
    await stage.lease(measurement=OTHER_MEASUREMENT)
    assert [await stage.outcome(), await stage.outcome()] == [200, "budget-spent"]
    assert await stage.broker.reset_budget(AGENT, "key", MEASUREMENT) == 1
    assert await stage.outcome() == "budget-spent"


async def test_bytes_are_counted_exactly_both_ways(stage):
    await stage.allow(max_bytes=1000)
    assert await stage.outcome(data=bytes(496)) == 200
    await stage.lease()
    assert await stage.outcome(data=bytes(501)) == "budget-spent"
    assert await stage.outcome(data=bytes(496)) == 200
    assert await stage.outcome("GET", "/v1/files/a") == "budget-spent"
    assert (await stage.spent(), len(stage.upstream.seen)) == ((2, 1000), 2)


async def test_streams_at_once_cannot_overspend_together(stage):
    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b"." * 999 + b"\n")
            await asyncio.sleep(0.001)

    async def download():
        received = 0
        async with stage.request() as response:
            try:
                while response.ok and (data := await response.content.readany()):
                    received += len(data)
            except aiohttp.ClientPayloadError:
                pass
        return received

    await stage.allow(max_bytes=100_000)
    stage.upstream.reply = endless
    assert 0 < sum(await asyncio.gather(*(download() for _ in range(4)))) <= 100_000
    records = await stage.ended(len(stage.upstream.seen))
    assert {record["refusal"]["code"] for record in records} == {"budget-spent"}
    assert (await stage.spent())[1] == 100_000


async def test_an_upload_of_unknown_length_stops_at_the_budget(stage):
    async def upload():
        yield bytes(2000)

    await stage.allow(max_bytes=1000)
    assert await stage.outcome(data=upload()) == "budget-spent"
    [record] = await stage.ended()
    assert record["details"]["sent"] == 0


async def test_a_reply_too_large_for_the_budget_uses_it_up(stage):
    await stage.allow(max_bytes=3)
    assert [await stage.outcome(), await stage.outcome()] == ["budget-spent"] * 2
    assert len(stage.upstream.seen) == 1


async def test_a_call_is_on_record_before_the_key_leaves_and_without_its_contents(stage):
    async def look(request):
        [record] = await stage.records("relay")
        return web.Response(status=201, text=f"private-reply {record['details']['path']}")

    stage.upstream.reply = look
    assert await stage.outcome(path="/v1/chat?q=private-query", data=b"private-body") == 201
    assert stage.last == "private-reply /v1/chat"
    [end], [start] = await stage.ended(), await stage.records("relay")
    about = {"lease": stage.holder.lease["id"], "secret": "key", "upstream": HOST, "method": "POST"}
    assert start["details"].items() >= about.items()
    outcome = {"call": start["details"]["call"], "status": 201, "sent": 12, "received": 22}
    assert end["details"].items() >= (about | outcome | {"version": 1}).items()
    log = "".join(entry.record for entry in await stage.broker.audit_page())
    assert not any(word in log for word in ("private-query", "private-body", "private-reply"))
    assert not any(word in log for word in (KEY, stage.token))


async def test_the_owner_sees_and_resets_budgets_from_the_command_line(stage):
    def budgets(*words):
        return asyncio.to_thread(enclave, "broker", "budgets", "--dir", stage.folder, *words)

    await stage.allow(max_requests=1)
    assert [await stage.outcome(), await stage.outcome()] == [200, "budget-spent"]
    await stage.ended()
    row = (await budgets()).stdout.splitlines()[1]
    assert row.split() == [f"{AGENT}/key", "1", "of", "1", "4", MEASUREMENT]
    assert json.loads((await budgets("--reset", f"{AGENT}/key", "--json")).stdout)["reset"] == 1
    assert await stage.outcome() == 200
    with pytest.raises(BadInput, match="Nothing of that budget"):
        await stage.broker.reset_budget(AGENT, "other")
    assert len(await stage.records("reset-budget")) == 1


async def test_stopping_the_broker_cuts_streams_and_settles_them(stage):
    await stage.allow(max_bytes=10**6)
    stage.upstream.reply = stage.upstream.stream
    async with stage.connection() as (reader, writer):
        writer.write(stage.raw("POST /v1/chat HTTP/1.1\nHost: HOST\nX-Api-Key: TOKEN\n\n"))
        stage.upstream.chunks.put_nowait(b"one\n")
        await reader.readuntil(b"one\n")
        assert (await stage.spent())[1] > 4
        await stage.stop()
        assert await reader.read() == b"\r\n"
    await stage.start()
    assert await stage.spent() == (1, 4)
    assert (await stage.ended())[0]["refusal"]["cause"] == "The relay is stopping."


async def test_a_tcb_downgrade_stops_calls(stage):
    worse = load_vendor(stage.folder).collateral(evaluation=2, tcb_status="OutOfDate")
    await stage.broker.import_collateral(worse.to_json())
    assert await stage.outcome() == "tcb-status"


async def test_a_tcb_downgrade_stops_a_call_that_was_waiting_for_a_refund(stage, monkeypatch):
    await stage.allow(max_requests=1)
    assert await stage.outcome() == 200
    worse = load_vendor(stage.folder).collateral(evaluation=2, tcb_status="OutOfDate")
    spend, to_come = StoreLedger.spend, [worse]

    async def downgraded_between_tries(ledger, work):
        if to_come:
            with pytest.raises(Refused, match="budget"):
                await stage.broker.core.store.write(work)
            await stage.broker.reset_budget(AGENT, "key")
            await stage.broker.import_collateral(to_come.pop().to_json())
        return await spend(ledger, work)

    monkeypatch.setattr(StoreLedger, "spend", downgraded_between_tries)
    assert (await stage.outcome(), len(stage.upstream.seen)) == ("tcb-status", 1)
