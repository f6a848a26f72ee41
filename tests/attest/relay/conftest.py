import shutil

import pytest

from enclave.host.simulation import init_simulated_broker
from tests.attest.relay.support import staged
from tests.postgres import on_chosen_store


@pytest.fixture(scope="session")
def _template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay") / "broker"
    init_simulated_broker(folder)
    return folder


@pytest.fixture
async def stage(_template, tmp_path):
    async with staged(on_chosen_store(shutil.copytree(_template, tmp_path / "broker"))) as stage:
        yield stage
