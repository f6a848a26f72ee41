"""The `enclave_sim` fixture. Pytest loads this file at every start, so it imports little."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from enclave.testing import Simulator


def pytest_addoption(parser: pytest.Parser) -> None:
    """Let the command line or the configuration choose the backend of a whole pytest run."""
    meaning = "the backend on which `enclave_sim` runs agents: sim (default) or gramine-direct"
    parser.getgroup("enclave").addoption("--enclave-backend", metavar="B", help=meaning)
    parser.addini("enclave_backend", meaning, default="sim")


@pytest.fixture(scope="session")
def enclave_sim(
    tmp_path_factory: pytest.TempPathFactory, pytestconfig: pytest.Config
) -> "Simulator":
    """Runs a manifest against an embedded, simulated broker: `enclave_sim.run("enclave.toml")`."""
    from enclave.testing import Simulator

    folder = tmp_path_factory.mktemp("enclave")
    backend = pytestconfig.getoption("enclave_backend") or pytestconfig.getini("enclave_backend")
    return Simulator(folder, root=pytestconfig.rootpath, backend=backend)
