import pytest

from attest.broker import open_broker, serve
from attest.collateral.archive import write_archive
from attest.snp.tee import AmdVerifier
from enclave.host.simulation import AMD_FILE, load_vendor, simulated_amd
from tests.attest.broker.attestation.cloud import Cloud
from tests.attest.broker.hardware import LOOPBACK, hardware_site
from tests.attest.broker.harness import (
    Clock,
    Site,
)
from tests.postgres import on_chosen_store
from tests.vms import amd


@pytest.fixture
async def cloud(sqlite_folder, machine):
    """Its broker is simulated, and learns of AMD only after it was made, as an old one would."""
    identity = (sqlite_folder / "identity.json").read_bytes()
    (sqlite_folder / AMD_FILE).write_bytes(amd().to_json())
    assert (await simulated_amd(sqlite_folder)).root == amd().root
    assert (sqlite_folder / "identity.json").read_bytes() == identity
    folder, intel, clock = on_chosen_store(sqlite_folder), load_vendor(sqlite_folder), Clock()
    async with open_broker(folder, clock=clock) as broker, serve(broker, LOOPBACK) as server:
        await broker.import_collateral(intel.collateral(tdx=True).to_json())
        yield Cloud(Site(folder, broker, server, clock, machine), intel)


@pytest.fixture
async def hardware(sqlite_folder, machine, monkeypatch):
    """Its broker is for hardware, with the simulators' roots built in."""
    monkeypatch.setattr(AmdVerifier, "vendor_root", amd().root)
    async with hardware_site(sqlite_folder, machine) as site:
        intel = load_vendor(sqlite_folder)
        collateral = [intel.collateral(tdx=True), amd().collateral()]
        await site.broker.import_collateral(write_archive(collateral))
        yield Cloud(site, intel)
