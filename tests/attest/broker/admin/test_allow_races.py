"""`allow` edits the policy outside its transaction, while other changes go on."""

import asyncio

import pytest

from attest.errors import Refused
from attest.policy import edit, parse_policy
from tests.attest.broker.harness import OTHER_MEASUREMENT, grant


async def test_many_at_once_each_edit_once_and_lose_nothing(site, monkeypatch):
    edits, with_grant = [], edit.with_grant
    monkeypatch.setattr(edit, "with_grant", lambda *given: edits.append(1) or with_grant(*given))
    agents = {f"agent-{number}" for number in range(8)}
    await asyncio.gather(*(site.broker.allow(grant(agent=agent)) for agent in agents))
    assert {each.agent for each in parse_policy(await site.broker.policy()).grants} >= agents
    assert len(edits) == len(agents)


async def test_code_that_is_revoked_during_the_edit_is_not_allowed(site, monkeypatch):
    loop, with_grant, before = (
        asyncio.get_running_loop(),
        edit.with_grant,
        await site.broker.policy(),
    )

    def revoking(*given):
        revoked = site.broker.revoke("measurement", OTHER_MEASUREMENT)
        asyncio.run_coroutine_threadsafe(revoked, loop).result()
        return with_grant(*given)

    monkeypatch.setattr(edit, "with_grant", revoking)
    with pytest.raises(Refused, match="revoked"):
        await site.broker.allow(grant(measurements=(OTHER_MEASUREMENT,)))
    assert await site.broker.policy() == before
