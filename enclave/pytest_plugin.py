"""The `enclave_sim` fixture. Pytest loads this file at every start, so it imports little."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from enclave.testing import Simulator


@pytest.fixture(scope="session")
def enclave_sim(
    tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config
) -> "Simulator":
    """Runs a manifest against an embedded, simulated broker: `enclave_sim.run("enclave.toml")`."""
    from enclave.testing import Simulator

    return Simulator(tmp_path_factory.mktemp("enclave"), root=pytestconfig.rootpath)
