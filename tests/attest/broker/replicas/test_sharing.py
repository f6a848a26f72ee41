"""Three replicas are one broker."""

import asyncio
import os
from contextlib import AsyncExitStack

import aiohttp
import pytest

from attest.broker import open_broker
from attest.broker.store.platforms import CollateralTable
from attest.errors import Refused
from enclave.host.simulation import load_vendor
from tests.attest.broker.harness import AGENT, MEASUREMENT, VALUE, grant, refused
from tests.attest.broker.replicas.support import verified_records
from tests.attest.relay.support import Stage, staged

pytestmark = pytest.mark.slow


async def test_any_replica_serves_any_step(sites):
    await sites[2].broker.allow(grant(audiences=("vault",)))
    guest = sites[0].guest()
    for first in range(3):
        addresses = [sites[(first + step) % 3].server.address for step in range(3)]
        guest.address = addresses[0]
        await guest.challenge()
        guest.address = addresses[1]
        await guest.submit(guest.evidence())
        guest.address = addresses[2]
        assert await guest.secret() == VALUE
        assert await guest.secret(headers={"Authorization": f"Bearer {guest.token}"}) == VALUE
        assert await guest.token_for("vault")
    assert len(await sites[1].broker.leases()) == 1


async def test_a_host_begins_to_enrol_at_one_replica_and_ends_at_another(
    sites, unenrolled, monkeypatch
):
    from attest.client import connection

    urls, fetch = [site.server.url for site in sites[:2]], connection.fetch
    monkeypatch.setattr(connection, "fetch", lambda _, *a, **k: fetch(urls.pop(), *a, **k))
    await unenrolled.enrol(urls[0], await sites[2].broker.join_token())
    assert not urls
    assert await sites[2].guest(unenrolled).attest()


async def test_a_race_for_a_nonce_has_one_winner_and_the_chain_stays_whole(sites):
    for _ in range(10):
        guest = sites[0].guest()
        await guest.challenge()
        evidence, copies = guest.evidence(), [site.guest() for site in sites * 3]
        for copy in copies:
            copy.cookie = guest.cookie
        outcomes = await asyncio.gather(
            *(copy.submit(evidence) for copy in copies), return_exceptions=True
        )
        assert [each.code for each in outcomes if each != {"key": 1}] == ["nonce-reused"] * 8
    records = await verified_records(sites[1].broker)
    assert sum(each["action"] == "attest" and "refusal" not in each for each in records) == 10


async def test_a_cap_on_leases_holds_across_replicas(sites):
    await sites[0].broker.allow(grant(max_leases=2))
    outcomes = await asyncio.gather(*(s.running() for s in sites * 3), return_exceptions=True)
    assert sum(not isinstance(each, Refused) for each in outcomes) == 2


async def test_the_very_next_request_to_any_replica_meets_a_revocation(sites):
    guests = [await site.running() for site in sites]
    await sites[0].broker.revoke("measurement", MEASUREMENT)
    for guest in guests:
        with refused("measurement-revoked"):
            await guest.secret()


async def test_collateral_that_one_replica_takes_is_in_force_at_all(sites):
    guest, taker = await sites[1].running(), sites[0].broker.core
    worse = load_vendor(sites[0].folder).collateral(evaluation=2, revoked=[guest.machine.platform])
    caches = await taker.store.read(taker.collateral)
    await caches.of("intel").add(worse, taker.now())  # as a refresh does
    with refused("revoked-platform"):
        await guest.secret()


async def test_a_slow_replica_cannot_put_older_collateral_back(sites, monkeypatch):
    vendor, put = load_vendor(sites[0].folder), CollateralTable.put

    async def overtaken(*arguments):
        monkeypatch.undo()
        await sites[1].broker.import_collateral(vendor.collateral(evaluation=3).to_json())
        return await put(*arguments)

    monkeypatch.setattr(CollateralTable, "put", overtaken)
    with refused("collateral-rollback"):
        await sites[0].broker.import_collateral(vendor.collateral(evaluation=2).to_json())
    assert [held.evaluation for held in await sites[2].broker.collateral()] == [3]


async def test_the_master_key_rotates_under_running_replicas(shared, monkeypatch, tmp_path):
    old, new = (shared / "master.key").read_text(), os.urandom(32).hex()
    (shared / "master.key").rename(keys := tmp_path / "keys")
    monkeypatch.setenv("ENCLAVE_MASTER_KEY_FILE", str(keys))
    async with open_broker(shared) as one, open_broker(shared) as other:
        keys.write_text(f"{new},{old}")
        await one.rotate_master_key()
        keys.write_text(new)
        assert (await other.secret_source.read(AGENT, "key", None)).value == VALUE


@pytest.fixture
async def relays(shared):
    async with staged(shared) as first, AsyncExitStack() as stack:
        others = [Stage(shared, first.upstream) for _ in range(2)]
        for other in others:
            stack.push_async_callback(other.stop)
            await other.start()
            other.token = first.token
        yield [first, *others]


async def test_relays_share_one_budget(relays):
    await relays[0].allow(max_requests=7)
    outcomes = await asyncio.gather(*(relay.outcome() for relay in relays * 6))
    assert sorted(outcomes, key=str) == [200] * 7 + ["budget-spent"] * 11
    assert len(relays[0].upstream.seen) == 7


async def test_a_revocation_cuts_the_open_streams_of_every_relay(relays):
    upstream = relays[0].upstream
    upstream.reply = upstream.stream
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(relay.request()) for relay in relays]
        await relays[0].broker.revoke("measurement", MEASUREMENT)
        for stream in streams:
            with pytest.raises(aiohttp.ClientPayloadError):
                await stream.read()
    codes = [record["refusal"]["code"] for record in await relays[0].ended(3)]
    assert codes == ["measurement-revoked"] * 3
