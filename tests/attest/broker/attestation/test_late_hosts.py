"""A host that the owner has removed can neither close a run late nor finish attesting."""

import pytest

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


@pytest.mark.parametrize("successor", ["another TPM", "no platform", "no approval"])
async def test_a_host_that_is_replaced_while_it_attests_gains_no_lease(
    site, unenrolled, monkeypatch, successor
):
    broker, verify = site.broker, site.broker.core.platforms.verify
    machine, changes = {
        "another TPM": (unenrolled, {"ppid": site.machine.platform.ppid}),
        "no platform": (site.machine, {"ppid": None}),
        "no approval": (site.machine, {"ek_certificate": None}),
    }[successor]

    async def replace_then_verify(*arguments):
        await broker.remove_host("node-1")
        await machine.enrol(site.server.url, await broker.join_token(), name="node-1", **changes)
        return await verify(*arguments)

    monkeypatch.setattr(broker.core.platforms, "verify", replace_then_verify)
    with refused("unenrolled-tpm", "node-1 has just been removed"):
        await site.running()
