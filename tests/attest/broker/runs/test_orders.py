"""A standing order serves many runs, and no restart escapes its limits."""

import asyncio
import json
import shutil

import msgspec
import pytest

from attest.broker import open_broker, serve
from attest.broker.admin.backup import back_up, restore
from attest.broker.store.leases import lease_by_id
from attest.broker.store.orders import KEPT_AFTER_EXPIRY
from attest.errors import BadInput, Refused
from attest.wire import kbs
from tests.attest.broker.harness import AGENT, MEASUREMENT, OTHER_MEASUREMENT, grant, refused
from tests.attest.broker.runs.support import (
    begin,
    close,
    first_answer,
    guest_for,
    never_closed,
    order_in,
    receipt_of,
    sealed_labels,
)
from tests.attest.broker.runs.test_jobs import INPUT_KEY, INPUTS, on_sqlite, proving
from tests.attest.relay.support import LOOPBACK, relaying, token_of

__all__ = ["on_sqlite"]

BOTH = (MEASUREMENT, OTHER_MEASUREMENT)


async def start(stage, order, *replaces, **lies):
    """Start the order, and relay with this run's token from now on."""
    guest = guest_for(stage, order.id, replaces=replaces)
    await guest.attest(tpm=False, **lies)
    stage.token = await token_of(guest)
    return guest


async def allow(stage, **changes):
    await stage.broker.allow(msgspec.structs.replace(relaying(), **changes), only=True)


async def test_each_start_gets_the_orders_terms_and_has_its_own_receipt(stage):
    order = await stage.broker.create_order(AGENT, args=["--patient"], inputs=INPUTS)
    for _ in range(2):
        guest = guest_for(stage, order.id)
        await guest.challenge()
        reply = await guest.ask(kbs.ATTEST_PATH, guest.evidence(tpm=False))
        guest.accept(reply)
        given = order_in(reply[kbs.EXTENSION], guest)
        assert (given["args"], given["inputs"]["/in"]["key"]) == (["--patient"], INPUT_KEY)
        with refused("bad-closing", "sealed files"):
            await close(guest)
        await close(guest, inputs={"/in": "ab" * 32})
        seen = (await receipt_of(stage.broker, order.id)).observed
        assert (seen.job, seen.lease) == (order.id, guest.lease["id"])
        stage.clock.ahead += 3600
        await stage.broker.tidy()
    status = await stage.broker.order(order.id)
    assert (status.state, [run.state for run in status.runs]) == ("idle", ["closed"] * 2)
    log = json.dumps([entry.record for entry in await stage.broker.audit_page()])
    assert not any(word in log + repr(status) for word in (INPUT_KEY, "--patient"))


async def test_of_starts_that_race_on_two_brokers_only_the_cap_get_leases(stage):
    order = await stage.broker.create_order(AGENT, max_leases=2)
    async with open_broker(stage.folder) as other, serve(other, LOOPBACK) as replica:
        guests = [guest_for(stage, order.id) for _ in range(6)]
        for guest in guests[::2]:
            guest.address = replica.address
        attempts = (guest.attest(tpm=False) for guest in guests)
        outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert [each.code for each in outcomes if isinstance(each, Refused)] == ["order-full"] * 4
    winners = {guest.lease["id"] for guest in guests if guest.lease}
    assert {*(await stage.broker.order(order.id)).leases} == winners
    with pytest.raises(BadInput, match="2 live leases"):
        await stage.broker.change_order(order.id, max_leases=1)


@pytest.mark.parametrize("named", [True, False])
async def test_a_replaced_run_can_neither_spend_renew_nor_close(stage, named):
    await close(stage.holder)
    await allow(stage, max_leases=1)  # the policy's own cap must not count the dead run
    order = await stage.broker.create_order(AGENT)
    twin = await start(stage, order)
    stale_token = stage.token
    with refused("order-full", "--standby"):
        await start(stage, order, "0" * 32)
    successor = await start(stage, order, twin.lease["id"] if named else kbs.ANY_LEASE)
    assert await stage.outcome() == 200
    stage.token = stale_token
    assert await stage.outcome() == "lease-replaced"
    with refused("lease-replaced"):
        await twin.attest(tpm=False)
    with refused("lease-replaced"):
        await close(twin)
    assert (await stage.broker.order(order.id)).leases == [successor.lease["id"]]
    assert (await never_closed(stage.broker))[twin.lease["id"]] == "lease-replaced"


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("differs", ["platform", "tpm"])
async def test_another_hosts_run_is_replaced_only_once_it_has_missed_a_renewal(
    site, unenrolled, named, differs
):
    async def take_over():
        replaces = [running.lease["id"] if named else kbs.ANY_LEASE]
        guest = site.guest(unenrolled if differs == "platform" else None, job=order.id)
        guest.claims["replaces"] = replaces
        await guest.attest(tpm=False)

    await site.broker.allow(grant(tpm=False), only=True, override=["all"])
    order = await site.broker.create_order(AGENT)
    running = site.guest(job=order.id)
    for _ in range(2):
        await running.attest(tpm=differs == "tpm")
        site.clock.ahead += running.lease["renew"] * 0.6
        with refused("order-full", "missed a renewal"):
            await take_over()
    site.clock.ahead += running.lease["renew"] * 0.5
    await take_over()
    assert (await running.standing())["code"] == "lease-replaced"


async def take_over_from_elsewhere(site, machine, order):
    guest = site.guest(machine, job=order.id)
    guest.claims["replaces"] = [kbs.ANY_LEASE]
    await guest.attest(tpm=False)
    return guest


@pytest.mark.parametrize("terms", [{"lifetime": 3600.0}, {"renew": 1.0, "lifetime": 2.0}])
async def test_a_renewal_is_missed_by_the_terms_that_its_lease_was_given(site, unenrolled, terms):
    await site.broker.allow(grant(tpm=False), only=True, override=["all"])
    order = await site.broker.create_order(AGENT)
    await (running := site.guest(job=order.id)).attest(tpm=False)
    await site.broker.allow(grant(tpm=False, **terms), only=True, override=["all"])
    with refused("order-full"):
        await take_over_from_elsewhere(site, unenrolled, order)
    site.clock.ahead += running.lease["renew"] + 1
    await take_over_from_elsewhere(site, unenrolled, order)


async def test_a_lease_with_no_due_time_is_left_to_lapse(site, unenrolled):
    def as_an_older_broker_wrote_it(db):
        msgspec.structs.replace(lease_by_id(db, running.lease["id"]), due=None).save(db)

    await site.broker.allow(grant(tpm=False), only=True, override=["all"])
    order = await site.broker.create_order(AGENT)
    await (running := site.guest(job=order.id)).attest(tpm=False)
    await site.broker.core.store.write(as_an_older_broker_wrote_it)
    site.clock.ahead += running.lease["renew"] * 2
    with refused("order-full"):
        await take_over_from_elsewhere(site, unenrolled, order)


async def test_taking_over_waits_for_the_lost_replica_and_needs_only_one_start(site, unenrolled):
    await site.broker.allow(grant(tpm=False), only=True, override=["all"])
    order = await site.broker.create_order(AGENT, max_leases=2, max_starts=3, per=600)
    own, lost = site.guest(unenrolled, job=order.id), site.guest(job=order.id)
    for guest in (own, lost):
        await guest.attest(tpm=False)
    for _ in range(2):
        with refused("order-full"):
            await take_over_from_elsewhere(site, unenrolled, order)
        site.clock.ahead += own.lease["renew"] * 0.6
        await own.attest(tpm=False)
    await take_over_from_elsewhere(site, unenrolled, order)
    assert ((await own.standing())["live"], (await lost.standing())["live"]) == (True, False)


async def test_a_run_replaces_no_lease_of_another_order_and_none_if_it_is_refused(stage):
    order, other = [await stage.broker.create_order(AGENT) for _ in range(2)]
    running = await start(stage, order)
    await start(stage, other, running.lease["id"], stage.holder.lease["id"])
    await allow(stage, measurements=BOTH)
    with refused("order-mismatch", OTHER_MEASUREMENT):
        await start(stage, order, kbs.ANY_LEASE, measurement=OTHER_MEASUREMENT)
    await stage.broker.allow(grant(agent="other", tpm=False, secrets=()))
    with refused("order-mismatch", "other"):
        await guest_for(stage, order.id, agent="other", secrets=[]).attest(tpm=False)
    with refused("secret-not-granted"):  # and not order-full, which says that all else is well
        await guest_for(stage, order.id, secrets=["more"]).attest(tpm=False)
    assert all([(await each.standing())["live"] for each in (running, stage.holder)])


async def test_neither_a_restart_a_new_build_nor_a_second_attestation_refills_a_budget(stage):
    await allow(stage, measurements=BOTH)
    order = await stage.broker.create_order(AGENT, measurements=BOTH, max_requests=2)
    await close(await start(stage, order))
    await start(stage, order)
    assert [await stage.outcome() for _ in range(3)] == [200, 200, "budget-spent"]
    await start(stage, order, kbs.ANY_LEASE, measurement=OTHER_MEASUREMENT)
    assert await stage.outcome() == "budget-spent"
    with refused("job-required"):
        await token_of(await begin(stage))
    await stage.broker.change_order(order.id, max_requests=3)  # it holds for the live run
    assert [await stage.outcome() for _ in range(2)] == [200, "budget-spent"]
    [budget] = await stage.broker.budgets()
    assert (budget.holder, budget.requests, budget.max_requests) == (order.id, 3, 3)


async def test_starts_are_limited_by_the_lease_clock_and_a_lost_answer_is_no_start(stage):
    order = await stage.broker.create_order(AGENT, max_starts=2, per=600)
    guest, thief = guest_for(stage, order.id), guest_for(stage, order.id)
    lost = await first_answer(guest)
    thief.proof, thief.pubkey = proving(thief, thief.key), guest.pubkey
    with refused("order-start-rate", "It is full"):
        await first_answer(thief)
    guest.proof = proving(guest, guest.key)
    assert order_in(await first_answer(guest), guest) == order_in(lost, guest)
    second = await start(stage, order, kbs.ANY_LEASE)
    with refused("order-start-rate", "2 starts per 10m"):
        await start(stage, order, kbs.ANY_LEASE)
    assert (await second.standing())["live"]
    stage.clock.ahead += 601
    await start(stage, order)


async def test_no_handover_begins_without_a_start_left_for_going_back(stage):
    order = await stage.broker.create_order(AGENT, max_starts=3, per=600)
    await start(stage, order)
    with refused("order-full"):
        await start(stage, order)
    serving = await start(stage, order, kbs.ANY_LEASE)
    with refused("order-start-rate", "one to go back"):
        await start(stage, order)
    await start(stage, order, serving.lease["id"])  # the last start is there after a crash


async def test_a_build_is_added_and_dropped_but_never_from_under_its_run_unasked(stage):
    broker = stage.broker
    order = await broker.create_order(AGENT, max_leases=2)
    await allow(stage, measurements=BOTH)
    old = await start(stage, order)
    await broker.change_order(order.id, add=[OTHER_MEASUREMENT.upper()])
    new = await start(stage, order, measurement=OTHER_MEASUREMENT)
    with pytest.raises(BadInput, match="still running"):
        await broker.change_order(order.id, drop=[MEASUREMENT])
    assert (await old.standing())["live"]
    status = await broker.change_order(order.id, drop=[MEASUREMENT], end_runs=True)
    assert (status.leases, [*status.measurements]) == ([new.lease["id"]], [OTHER_MEASUREMENT])
    assert (await old.standing())["code"] == "order-mismatch"
    with refused("order-mismatch"):
        await start(stage, order)


async def test_an_expiry_is_warned_of_stops_the_run_and_erases_the_keys_a_month_later(stage):
    order = await stage.broker.create_order(AGENT, inputs=INPUTS, lifetime=60)
    guest = await start(stage, order)
    [notice] = await stage.broker.warnings()
    assert (notice.code, order.id in notice.text) == ("service-expiring", True)
    stage.clock.ahead += 61
    assert await stage.outcome() == "order-expired"
    with refused("order-expired"):
        await guest.attest(tpm=False)
    await stage.broker.tidy()
    assert (await stage.broker.change_order(order.id, lifetime=60)).state == "idle"
    await start(stage, order)
    stage.clock.ahead += 62 + KEPT_AFTER_EXPIRY
    await stage.broker.tidy()
    assert await sealed_labels(stage.broker) == []
    with pytest.raises(BadInput, match="erased"):
        await stage.broker.change_order(order.id, lifetime=60)


async def test_revoking_an_order_stops_its_runs_and_any_lease_that_they_could_hide_behind(stage):
    order = await stage.broker.create_order(AGENT)
    guest, disguised = await start(stage, order), await begin(stage)
    ended = await stage.broker.revoke("order", order.id, "it leaks")
    assert {guest.lease["id"], disguised.lease["id"]} <= {*ended}
    assert await stage.outcome() == "order-revoked"
    with refused("order-revoked"):
        await start(stage, order, kbs.ANY_LEASE)
    with refused("job-required"):
        await begin(stage)
    assert (await stage.broker.order(order.id)).state == "revoked"
    await stage.broker.resume_order(order.id)
    await start(stage, order)
    with pytest.raises(BadInput, match="neither revoked nor suspended"):
        await stage.broker.resume_order(order.id)


@pytest.mark.parametrize("days", [29, 31])
async def test_a_revoked_order_keeps_its_keys_for_a_month_and_not_until_its_expiry(stage, days):
    order = await stage.broker.create_order(AGENT, inputs=INPUTS, lifetime=366 * 86400)
    await stage.broker.revoke("order", order.id)
    stage.clock.ahead += days * 86400
    await stage.broker.tidy()
    kept, resumed = await sealed_labels(stage.broker), await stage.broker.resume_order(order.id)
    assert (len(kept), resumed.state) == ((1, "idle") if days < 30 else (0, "expired"))


async def test_a_restore_suspends_every_order_until_its_owner_resumes_it(on_sqlite, tmp_path):
    stage = on_sqlite
    order = await stage.broker.create_order(AGENT, inputs=INPUTS)
    await start(stage, order)
    back_up(stage.folder, tmp_path / "backup")
    (copy := tmp_path / "restored").mkdir(0o700)
    shutil.copy(stage.folder / "master.key", copy)
    await restore(tmp_path / "backup", copy)
    async with open_broker(copy) as restored, serve(restored, LOOPBACK) as server:
        guest = guest_for(stage, order.id)
        guest.address = server.address
        with refused("order-suspended", "order resume"):
            await first_answer(guest)
        assert (await restored.change_order(order.id, max_starts=5)).state == "suspended"
        await restored.resume_order(order.id)
        assert order_in(await first_answer(guest), guest)["inputs"]["/in"]["key"] == INPUT_KEY


async def test_unusable_terms_make_and_change_no_order(stage):
    order = await stage.broker.create_order(AGENT, outputs={"/state": ["age1a"]})
    for terms, words in [
        ({"max_leases": 2}, "one writer"),
        ({"max_leases": 0}, "max_leases"),
        ({"max_starts": 0}, "max_starts"),
        ({"per": float("nan")}, "period"),
        ({"lifetime": 0}, "366 days"),
        ({"max_tokens": -1}, "max_tokens"),
    ]:
        with pytest.raises(BadInput, match=words):
            await stage.broker.create_order(AGENT, outputs=order.outputs, **terms)
        with pytest.raises(BadInput, match=words):
            await stage.broker.change_order(order.id, **terms)
    for terms, words in [
        ({"add": ["abc"]}, "64 hex digits"),
        ({"add": [f"{number:064x}" for number in range(16)]}, "1 to 16"),
        ({"drop": [MEASUREMENT]}, "1 to 16"),
        ({"drop": [OTHER_MEASUREMENT]}, "has no measurement"),
    ]:
        with pytest.raises(BadInput, match=words):
            await stage.broker.change_order(order.id, **terms)
    [status] = await stage.broker.orders()
    assert msgspec.structs.asdict(order).items() <= msgspec.structs.asdict(status).items()
