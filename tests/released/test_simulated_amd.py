"""A simulated broker that the release made can come to trust a simulated AMD."""

import pytest

from enclave.host.simulation import simulated_amd


@pytest.mark.slow
async def test_an_old_broker_gains_a_simulated_amd_and_keeps_its_identity(site):
    identity = (site.broker / "identity.json").read_bytes()
    vendor = await simulated_amd(site.broker)
    assert (await simulated_amd(site.broker)).root == vendor.root
    assert (site.broker / "identity.json").read_bytes() == identity
    held = site.json("broker collateral list")["collateral"]
    assert [each["tee"] for each in held] == ["sgx", "snp"]
    site.json("broker audit")
