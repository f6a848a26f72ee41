"""What commit cdc18d9 kept of relayed calls, in a store that has since gained tokens."""

import pytest

from attest.broker import open_broker
from attest.broker.store import schema, spending
from attest.broker.store.spending import Account, Amounts
from attest.receipts import open_receipt
from tests.postgres import sql
from tests.released.test_formats import CLOSED_JOB, DATA, OPEN_JOB


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def test_old_spending_jobs_and_receipts_have_no_tokens_and_lose_nothing(
    site, store, request, monkeypatch
):
    if store == "postgres":  # in the old format, so that the migration runs there
        [(old,)] = sql(site.broker, "SELECT value FROM settings WHERE name = 'format'")
        with monkeypatch.context() as patch:
            patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[: int(old)])
            request.getfixturevalue("cluster").adopt(site.broker)
    async with open_broker(site.broker) as broker:
        [old] = await broker.budgets()
        assert (old.requests, old.tokens, old.max_tokens, old.models) == (1, 0, None, {})
        assert old.bytes > 0
        account = Account(old.agent, old.name, old.holder)
        await broker.core.store.write(lambda db: spending.charge(db, account, Amounts(1, 0, 42)))
        [new] = await broker.budgets()
        assert (new.requests, new.bytes, new.tokens) == (2, old.bytes, 42)
        assert (await broker.job(OPEN_JOB)).max_tokens is None
        assert await broker.approvals() == []
        released = open_receipt((DATA / "receipt.json").read_bytes(), broker.identity)
        assert open_receipt(await broker.receipt(CLOSED_JOB), broker.identity) == released
    assert (released.observed.models, released.observed.approvals) == ((), ())
