"""The broker holds one history for each state, and takes checkpoints from one lease."""

import asyncio
import json

import pytest

from attest.broker.store.upkeep import forget_unsafe_state
from attest.errors import BadInput, Refused
from attest.wire import checkpoints, kbs
from tests.attest.broker.harness import AGENT, refused
from tests.attest.broker.runs.test_orders import start

OUTPUTS = {"/state": ["age1owner"]}
KEY = "AGE-SECRET-KEY-1" + "Q" * 58


async def commit(guest, previous, number, letter, key=None):
    """Return the checkpoint's name and the broker's statement."""
    fields = {"previous": previous, "number": number, "digest": letter * 64, "key": key}
    fields["key_digest"] = checkpoints.digest_of(KEY)
    reply = await guest.ask(checkpoints.PATH, {**fields, "final": False, "sealed_key": "AAAA"})
    return checkpoints.name_of(number, letter * 64), reply["statement"]


async def test_a_checkpoint_must_follow_the_current_one_and_may_be_repeated(stage):
    order = await stage.broker.create_order(AGENT, outputs=OUTPUTS)
    guest = await start(stage, order)
    racing = (commit(guest, "", 2, letter, KEY) for letter in "abc")
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    [(first, _)] = [each for each in outcomes if not isinstance(each, Refused)]
    await commit(guest, "", 2, first[-1], KEY)
    second, _ = await commit(guest, first, 3, "d", KEY)
    for previous, number in [("", 2), (first, 4), (second, 5)]:
        with refused("checkpoint-conflict"):
            await commit(guest, previous, number, first[-1], KEY)
    state = await stage.broker.state(order.id)
    assert [each.name for each in state.history] == [first, second]
    log = [entry.record for entry in await stage.broker.audit_page()]
    assert KEY not in json.dumps(log) + repr(state)

    await start(stage, order, kbs.ANY_LEASE)
    with refused("lease-replaced"):
        await commit(guest, second, 4, "e", KEY)


async def test_a_jobs_twin_can_neither_checkpoint_spend_nor_renew_once_its_successor_begins(stage):
    job, successor = [await stage.broker.create_job(AGENT, outputs=OUTPUTS) for _ in range(2)]
    twin = await start(stage, job)
    stale_token, (head, _) = stage.token, await commit(twin, "", 1, "a")
    await stage.broker.continue_state(successor.id, job.id, head, KEY)
    assert await stage.outcome() == 200
    await start(stage, successor)
    stage.token = stale_token
    assert await stage.outcome() == "lease-replaced"
    with refused("lease-replaced"):
        await commit(twin, head, 3, "b")
    with refused("lease-replaced"):
        await twin.attest(tpm=False)


async def test_a_successor_waits_for_the_owner_if_its_predecessor_has_gone_on(stage):
    job, successor = [await stage.broker.create_job(AGENT, outputs=OUTPUTS) for _ in range(2)]
    guest = await start(stage, job)
    first, _ = await commit(guest, "", 1, "a")
    await stage.broker.continue_state(successor.id, job.id, first, KEY)
    second, _ = await commit(guest, first, 2, "b")
    with refused("state-locked"):
        await start(stage, successor)
    await stage.broker.restore_state(successor.id, second, KEY)
    with refused("lease-replaced"):
        await commit(guest, second, 4, "c")
    await start(stage, successor)

    def has_key(db):
        return stage.broker.core.master.has(db, f"state/{job.id}")

    await stage.broker.tidy()
    assert await stage.broker.core.store.read(has_key)
    stage.clock.ahead += 121
    await stage.broker.tidy()
    assert not await stage.broker.core.store.read(has_key)


async def test_the_owner_restores_only_what_this_broker_committed_to_that_state(stage):
    jobs = [await stage.broker.create_job(AGENT, outputs=OUTPUTS) for _ in range(2)]
    (ours, statement), (theirs, foreign) = [
        await commit(await start(stage, job), "", 1, letter)
        for job, letter in zip(jobs, "ab", strict=True)
    ]
    with pytest.raises(BadInput, match="no such checkpoint"):
        await stage.broker.restore_state(jobs[0].id, theirs, KEY)
    with refused("bad-checkpoint", "of the state"):
        await stage.broker.restore_state(jobs[0].id, theirs, KEY, foreign)
    forged = f"{foreign.rpartition('.')[0]}.{statement.rpartition('.')[2]}"
    with refused("bad-checkpoint", "did not commit"):
        await stage.broker.restore_state(jobs[1].id, theirs, KEY, forged)
    await stage.broker.restore_state(jobs[0].id, ours, KEY, statement)


async def test_without_the_owners_key_nobody_names_a_successor_or_goes_back(stage):
    order = await stage.broker.create_order(AGENT, outputs=OUTPUTS)
    head, _ = await commit(await start(stage, order), "", 2, "a", KEY)
    thief = await stage.broker.create_job(AGENT, outputs={"/state": ["age1thief"]})
    guess = KEY.replace("Q", "X")
    with refused("wrong-key"):  # the order's next checkpoint would have put the real one in place
        await stage.broker.continue_state(thief.id, order.id, head, guess)
    with refused("wrong-key"):
        await stage.broker.restore_state(order.id, head, guess)
    assert (await stage.broker.state(order.id)).successor is None


async def test_a_backup_from_before_an_orders_first_run_does_not_start_it_empty(stage):
    order, core = await stage.broker.create_order(AGENT, outputs=OUTPUTS), stage.broker.core
    await core.store.write(lambda db: forget_unsafe_state(db, core.master))
    await stage.broker.resume_order(order.id)
    with refused("state-suspended"):
        await start(stage, order)
    await stage.broker.restore_state(order.id, "", None)
    await start(stage, order)


async def test_only_the_writer_reports_failures_and_each_spell_is_one_record(stage):
    order = await stage.broker.create_order(AGENT, outputs=OUTPUTS)
    guest = await start(stage, order)
    for code in ("host-failed", "host-failed", None, None, "checkpoint-limit"):
        await guest.ask(checkpoints.HEALTH_PATH, {"code": code})
    assert (await stage.broker.state(order.id)).failing.code == "checkpoint-limit"
    log = json.dumps([entry.record for entry in await stage.broker.audit_page()])
    assert log.count("checkpoint-health") == 3
    await start(stage, order, kbs.ANY_LEASE)
    with refused("lease-replaced"):
        await guest.ask(checkpoints.HEALTH_PATH, {"code": "host-failed"})
    assert not (await stage.broker.state(order.id)).failing
