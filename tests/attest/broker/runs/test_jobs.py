"""A job serves one run, and nothing escapes its budget or its revocation."""

import asyncio
import json
import shutil

import msgspec
import pytest

from attest.broker import open_broker, serve
from attest.broker.admin.backup import back_up, restore
from attest.broker.runs.jobs import SealedInput
from attest.broker.store.jobs import RESUME_SECONDS
from attest.errors import BadInput, Refused
from attest.wire import kbs, statements
from tests.attest.broker.harness import AGENT, MEASUREMENT, OTHER_MEASUREMENT, grant, refused
from tests.attest.broker.runs.support import (
    begin,
    begin_job,
    close,
    first_answer,
    guest_for,
    order_in,
    sealed_labels,
)
from tests.attest.relay.support import LOOPBACK, relaying, staged, token_of

INPUT_KEY = "AGE-SECRET-KEY-1CANARY"
INPUTS = {"/in": SealedInput("ab" * 32, INPUT_KEY)}


@pytest.fixture
async def on_sqlite(_template, tmp_path):
    async with staged(shutil.copytree(_template, tmp_path / "broker")) as stage:
        yield stage


def proving(guest, key):
    def proof():
        held = kbs.possession_claims(guest.claims["broker"], guest.claims["job"], guest.nonce)
        return statements.sign(statements.POSSESSION, held, key)

    return proof


async def test_the_order_reaches_the_enclave_alone(stage):
    terms = {"args": ["--patient", "Zoë"], "outputs": {"/out": ["age1a"]}}
    job = await stage.broker.create_job(AGENT, inputs=INPUTS, **terms)
    guest = guest_for(stage, job.id)
    answer = await first_answer(guest)
    assert order_in(answer, guest) == {
        "id": job.id,
        "agent": AGENT,
        "measurement": MEASUREMENT,
        "inputs": {"/in": {"digest": "ab" * 32, "key": INPUT_KEY}},
        **terms,
    }
    log = [entry.record for entry in await stage.broker.audit_page()]
    assert not any(word in json.dumps([answer, log]) for word in (INPUT_KEY, "--patient"))
    assert INPUT_KEY not in repr([job, await stage.broker.job(job.id), INPUTS])
    files = [path.read_bytes() for path in stage.folder.iterdir()]
    assert not any(INPUT_KEY.encode() in content or b"--patient" in content for content in files)
    [added] = await stage.records("add-job")
    assert (added["details"]["job"], added["details"]["inputs"]) == (job.id, {"/in": "ab" * 32})


async def test_of_runs_that_race_for_a_job_on_two_brokers_one_gets_it(stage):
    job = await stage.broker.create_job(AGENT)
    async with open_broker(stage.folder) as other, serve(other, LOOPBACK) as replica:
        guests = [guest_for(stage, job.id) for _ in range(8)]
        for guest in guests[::2]:
            guest.address = replica.address
        attempts = (guest.attest(tpm=False) for guest in guests)
        outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert [each.code for each in outcomes if isinstance(each, Refused)] == ["job-used"] * 7
    [winner] = [guest for guest in guests if guest.lease]
    status = await stage.broker.job(job.id)
    assert (status.state, status.lease) == ("running", winner.lease["id"])
    winner.address = stage.server.address
    await winner.attest(tpm=False)  # a renewal is no second use
    await close(winner)
    with refused("job-used"):
        await begin(stage, job.id)


async def test_only_the_key_that_began_a_job_can_ask_again_for_a_lost_answer(stage):
    job = await stage.broker.create_job(AGENT, inputs=INPUTS)
    guest, thief = guest_for(stage, job.id), guest_for(stage, job.id)
    lost = await first_answer(guest)
    thief.proof = proving(thief, thief.key)
    with refused("job-used"):
        await first_answer(thief)
    thief.pubkey = guest.pubkey  # a quote can name any key
    with refused("job-used"):
        await first_answer(thief)
    guest.proof = proving(guest, guest.key)
    assert order_in(await first_answer(guest), guest) == order_in(lost, guest)
    assert len([each for each in await stage.broker.leases() if each.job == job.id]) == 1
    stage.clock.ahead += RESUME_SECONDS + 1
    await stage.broker.tidy()
    assert await sealed_labels(stage.broker) == []
    with refused("job-used"):
        await first_answer(guest)


async def test_a_refused_run_does_not_use_a_job_up(stage):
    both = (MEASUREMENT, OTHER_MEASUREMENT)
    await stage.broker.allow(msgspec.structs.replace(relaying(), measurements=both), only=True)
    await stage.broker.allow(grant(agent="other", tpm=False, secrets=()))
    job = await stage.broker.create_job(AGENT, measurement=MEASUREMENT.upper())
    with refused("job-mismatch", OTHER_MEASUREMENT):
        await begin(stage, job.id, measurement=OTHER_MEASUREMENT)
    with refused("job-mismatch", "other"):
        await guest_for(stage, job.id, agent="other", secrets=[]).attest(tpm=False)
    with refused("secret-not-granted"):
        await guest_for(stage, job.id, secrets=["more"]).attest(tpm=False)
    with refused("unknown-job"):
        await begin(stage, "0" * 32)
    await begin(stage, job.id)


async def test_an_expired_or_cancelled_job_never_begins_and_loses_its_keys(stage):
    broker = stage.broker
    late, unwanted, begun = [
        await broker.create_job(AGENT, inputs=INPUTS, lifetime=60) for _ in range(3)
    ]
    await broker.cancel_job(unwanted.id)
    running = await begin(stage, begun.id)
    with pytest.raises(BadInput, match="has begun"):
        await broker.cancel_job(begun.id)
    stage.clock.ahead += 61
    for job, code in ((late, "job-expired"), (unwanted, "job-cancelled")):
        with refused(code):
            await begin(stage, job.id)
    await running.attest(tpm=False)
    await broker.tidy()
    assert await sealed_labels(broker) == [f"job/{begun.id}"]
    states = {job.id: job.state for job in await broker.jobs()}
    assert states == {late.id: "expired", unwanted.id: "cancelled", begun.id: "running"}


async def test_a_policy_can_demand_a_job(stage):
    await stage.broker.allow(msgspec.structs.replace(relaying(), job=True))
    await begin_job(stage)
    with refused("job-required", "job create"):
        await begin(stage)
    assert (await stage.holder.standing())["code"] == "job-required"


@pytest.mark.parametrize(("policy", "own"), [(None, 2), (2, None), (2, 9), (9, 2)])
async def test_each_job_has_the_tighter_budget_and_no_fresh_lease_escapes_it(stage, policy, own):
    await stage.allow(max_requests=policy)
    earlier_token = stage.token
    for _ in range(2):
        guest = await begin_job(stage, max_requests=own)
        assert [await stage.outcome() for _ in range(3)] == [200, 200, "budget-spent"]
    await guest.attest(tpm=False)
    assert await stage.outcome() == "budget-spent"
    with refused("job-required", "budgets --reset"):
        await token_of(await begin(stage))
    for named, code in ((guest.job, "job-used"), ("f" * 32, "unknown-job")):
        with refused(code):
            await begin(stage, named)
    assert {(each.requests, each.max_requests) for each in await stage.broker.budgets()} == {(2, 2)}

    stage.token = earlier_token  # of a run that began before any job did
    assert await stage.outcome() == 200
    await stage.broker.reset_budget(AGENT, "key", MEASUREMENT)
    await stage.lease()
    assert await stage.outcome() == 200


async def test_a_jobs_budget_counts_bytes_too(stage):
    await begin_job(stage, max_bytes=100)
    assert await stage.outcome(data=b"x" * 60) == 200
    assert await stage.outcome(data=b"x" * 60) == "budget-spent"


async def test_revoking_a_job_stops_its_run_and_any_lease_that_it_could_hide_behind(stage):
    bystander = await begin_job(stage)
    guest = await begin_job(stage)
    disguised = await begin(stage)
    ended = await stage.broker.revoke("job", guest.job, "it leaks")
    assert {guest.lease["id"], disguised.lease["id"]} <= {*ended}
    assert await stage.outcome() == "job-revoked"
    with refused("job-revoked", "it leaks"):
        await guest.attest(tpm=False)
    with refused("job-required", "needs a job"):
        await begin(stage)
    await bystander.attest(tpm=False)
    assert (await stage.broker.job(guest.job)).state == "revoked"
    await stage.broker.unrevoke("job", guest.job)
    await begin(stage)
    assert (await stage.broker.job(guest.job)).state == "never-closed"


async def test_a_job_that_is_revoked_before_it_begins_stops_nothing_else(stage):
    job = await stage.broker.create_job(AGENT, measurement=MEASUREMENT)
    assert await stage.broker.revoke("job", job.id) == []
    with refused("job-revoked"):
        await begin(stage, job.id)
    with pytest.raises(BadInput, match="no such job"):
        await stage.broker.revoke("job", "0" * 32)


async def test_rotation_keeps_a_job_and_a_restore_keeps_receipts_but_revives_no_job(
    on_sqlite, tmp_path
):
    stage = on_sqlite
    done = await begin_job(stage)
    await close(done)
    job = await stage.broker.create_job(AGENT, inputs=INPUTS)
    await stage.broker.rotate_master_key()
    back_up(stage.folder, tmp_path / "backup")
    assert INPUT_KEY.encode() not in (tmp_path / "backup").read_bytes()
    guest = guest_for(stage, job.id)
    assert order_in(await first_answer(guest), guest)["inputs"]["/in"]["key"] == INPUT_KEY

    (copy := tmp_path / "restored").mkdir(0o700)
    shutil.copy(stage.folder / "master.key", copy)
    await restore(tmp_path / "backup", copy)
    async with open_broker(copy) as restored:
        assert (await restored.job(job.id)).state == "cancelled"
        assert await sealed_labels(restored) == []
        receipts = [json.loads(await each.receipt(done.job)) for each in (restored, stage.broker)]
    assert receipts[0]["payload"] == receipts[1]["payload"]


async def test_unusable_terms_are_refused_and_make_no_job(stage):
    for terms, words in [
        ({"args": ["a\0b"]}, "NUL"),
        ({"args": ["\udcff"]}, "UTF-8"),
        ({"args": "one string"}, "list"),
        ({"args": ["x" * 1024] * 128}, "131,072 bytes"),
        ({"measurement": "abc"}, "64 hex digits"),
        ({"inputs": {"in": INPUTS["/in"]}}, "path of a folder"),
        ({"inputs": {"/in": SealedInput("ab", "k")}}, "64 hex digits"),
        ({"inputs": {"/in": SealedInput("ab" * 32, f"{INPUT_KEY} ")}}, "one word"),
        ({"outputs": {f"/{number}": ["r"] for number in range(65)}}, "up to 64"),
        ({"outputs": {"/out": []}}, "1 to 16"),
        ({"max_requests": -1}, "max_requests"),
        ({"lifetime": float("nan")}, "366 days"),
        ({"lifetime": 0}, "366 days"),
    ]:
        with pytest.raises(BadInput, match=words) as caught:
            await stage.broker.create_job(AGENT, **terms)
        assert INPUT_KEY not in str(caught.value)
    assert await stage.broker.jobs() == []
