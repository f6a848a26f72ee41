"""A run of a host that the owner has removed cannot close late."""

from attest.wire import kbs
from tests.attest.broker.harness import refused
from tests.attest.broker.runs.support import last_word


async def test_another_machine_with_a_removed_hosts_name_closes_none_of_its_runs(site, unenrolled):
    guest, broker = await site.running(), site.broker
    late = last_word(guest) | {"late": True}
    site.clock.ahead += 7200  # so that the removal finds no live lease to end
    await broker.remove_host("node-1")
    with refused("unenrolled-tpm", "node-1"):
        await guest.ask(kbs.CLOSE_PATH, late, {})

    await unenrolled.enrol(site.server.url, await broker.join_token(), name="node-1")
    with refused("unenrolled-tpm", "node-1"):
        await guest.ask(kbs.CLOSE_PATH, late, {})

    await broker.remove_host("node-1")
    await site.machine.enrol(site.server.url, await broker.join_token(), name="node-1")
    assert (await guest.ask(kbs.CLOSE_PATH, late, {}))["countersignature"]
