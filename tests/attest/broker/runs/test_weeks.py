"""What a run of weeks needs of the broker."""

import random

import pytest

from attest.broker.store import relay
from attest.broker.store.relay import Bought
from attest.receipts import MAX_CALLS, open_interim_receipt
from tests.attest.broker.harness import AGENT
from tests.attest.broker.runs.support import close, receipt_of
from tests.attest.broker.runs.test_orders import allow, start

pytestmark = pytest.mark.slow

ASKED = '{"secret":"key","host":"a.test","method":"POST","path":"/"}'


async def test_a_long_runs_calls_are_folded_and_its_receipt_stays_the_same(stage):
    guest = await start(stage, await stage.broker.create_order(AGENT))
    lease, store, chance = guest.lease["id"], stage.broker.core.store, random.Random(3)
    assert relay.KEPT_CALLS >= MAX_CALLS

    def call(db, first):
        for number in range(first, first + relay.FOLD_AFTER + 1):
            done = chance.choice(['{"status":200,"refusal":null}', '{"refusal":"budget-spent"}'])
            model = Bought("key", "model", chance.choice("ab"), 3, chance.randrange(9), 1)
            bought = chance.choice([Bought(), Bought("key", "tool", "search"), model])
            relay.note_call(db, lease, f"{number:x}", number // 3, ASKED, done, bought)

    async def so_far():
        data = await stage.broker.interim_receipt(lease)
        seen = open_interim_receipt(data, stage.broker.identity).observed
        return seen.calls, seen.calls_unlisted, seen.models, seen.tools

    for first in (0, 10_000):
        await store.write(lambda db, first=first: call(db, first))
        before = await so_far()
        await stage.broker.tidy()
        assert await so_far() == before
        [(rows,)] = await store.read(lambda db: db.all("SELECT COUNT(*) FROM run_calls"))
        assert rows < 2 * relay.KEPT_CALLS + 10
    await close(guest)
    seen = (await receipt_of(stage.broker, lease)).observed
    assert (seen.calls, seen.calls_unlisted, seen.models, seen.tools) == before
    assert len(seen.calls) + seen.calls_unlisted == 2 * (relay.FOLD_AFTER + 1)


async def test_one_lease_and_its_relay_token_last_six_weeks_of_renewals_sweeps_and_rotations(stage):
    day = 86400.0
    await allow(stage, renew=day, lifetime=3 * day, audiences=("vault",))
    guest = await start(stage, await stage.broker.create_order(AGENT))
    first = guest.lease["id"]
    for number in range(21):
        stage.clock.ahead += 2 * day
        await guest.attest(tpm=False)
        await stage.broker.tidy()
        if number == 10:
            await stage.broker.rotate_token_key()
        assert await stage.outcome() == 200
        assert await guest.token_for("vault")
    tables = "leases", "burnt", "relay_tokens", "samples"
    count = "SELECT " + ", ".join(f"(SELECT COUNT(*) FROM {table})" for table in tables)
    assert await stage.broker.core.store.read(lambda db: db.all(count)) == [(1, 1, 1, 1)]
    await close(guest)
    seen = (await receipt_of(stage.broker, first)).observed
    assert (seen.closed - seen.started).days == 42
