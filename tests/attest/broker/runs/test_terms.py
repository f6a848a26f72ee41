"""A job holds its run to what the owner ordered, and keeps the order private."""

import json

import msgspec
import pytest

from attest.broker.runs.jobs import SealedInput
from attest.broker.store.jobs import RESUME_SECONDS
from attest.errors import BadInput
from attest.wire import kbs, statements
from tests.attest.broker.harness import AGENT, MEASUREMENT, OTHER_MEASUREMENT, grant, refused
from tests.attest.broker.runs.support import (
    begin,
    begin_job,
    close,
    last_word,
    receipt_of,
    sealed_labels,
)

IN, OUT = {"/in": "ab" * 32}, {"/out": "cd" * 32}
SEALED = {"inputs": {"/in": SealedInput(IN["/in"], "key")}, "outputs": {"/out": ["age1a"]}}


async def test_code_that_is_allowed_later_cannot_take_a_job(stage):
    job = await stage.broker.create_job(AGENT, **SEALED)
    await stage.broker.allow(grant(measurements=(OTHER_MEASUREMENT,), tpm=False, secrets=()))
    with refused("job-mismatch", OTHER_MEASUREMENT):
        await begin(stage, job.id, measurement=OTHER_MEASUREMENT)
    await begin(stage, job.id)


async def test_the_owner_must_name_the_code_unless_the_policy_leaves_no_choice(stage):
    broker, other = stage.broker, grant(measurements=(OTHER_MEASUREMENT,), secrets=())
    with pytest.raises(BadInput, match="allows no code for nobody"):
        await broker.create_job("nobody")
    await broker.allow(other)
    with pytest.raises(BadInput, match=f"{OTHER_MEASUREMENT}, {MEASUREMENT}"):
        await broker.create_job(AGENT)
    await broker.allow(msgspec.structs.replace(other, expires=broker.core.now()))
    assert (await broker.create_job(AGENT)).measurement == MEASUREMENT
    signer = {"mrsigner": "5e" * 32, "product": 1, "min_svn": 1}
    await broker.allow(grant(measurements=None, secrets=(), **signer))
    with pytest.raises(BadInput, match="any code from signer 5e5e"):
        await broker.create_job(AGENT)
    assert (await broker.create_job(AGENT, measurement=MEASUREMENT)).measurement == MEASUREMENT
    assert len(await broker.jobs()) == 2


async def test_arguments_are_in_no_table_answer_or_receipt_and_are_erased(stage):
    guest = await begin_job(stage, args=["--patient", "canary-4711"])
    assert await stage.outcome("GET", "/v1/files/canary-4711") == 200
    await close(guest)
    rows = await stage.broker.core.store.read(lambda db: db.all("SELECT * FROM jobs"))
    status, receipt = await stage.broker.job(guest.job), await receipt_of(stage.broker, guest.job)
    assert "canary-4711" not in repr([rows, status, receipt])
    assert (status.argument_count, await sealed_labels(stage.broker)) == (2, [f"job/{guest.job}"])
    stage.clock.ahead += RESUME_SECONDS + 1
    await stage.broker.tidy()
    assert await sealed_labels(stage.broker) == []


async def test_a_closing_statement_names_the_jobs_files_and_no_others(stage):
    guest = await begin_job(stage, **SEALED)
    for inputs, outputs in [
        ({"/in": "ee" * 32}, OUT),
        ({}, OUT),
        (IN | {"/more": "ee" * 32}, OUT),
        (IN, OUT | {"/more": "ee" * 32}),
        (IN, {}),
    ]:
        with refused("bad-closing", "job"):
            await close(guest, inputs=inputs, outputs=outputs)
    await close(guest, inputs=IN, failures=["The host took no output."])
    for files in ({"inputs": IN}, {"outputs": OUT}):
        with refused("bad-closing", "job"):
            await close(stage.holder, **files)


async def test_a_statement_that_no_receipt_could_hold_does_not_close_a_run(stage, monkeypatch):
    await close(stage.holder)  # so that the header's usual form is cached
    guest = await begin_job(stage)
    with monkeypatch.context() as patch:
        patch.setattr(statements, "canonical_json", lambda value: json.dumps(value).encode())
        request = last_word(guest, failures=["\ud800"])
    with refused("bad-closing", "surrogate"):
        await guest.ask(kbs.CLOSE_PATH, request, {})
    await close(guest)
