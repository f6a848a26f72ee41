import pytest

from sim.sgx.vendor import Vendor
from tests.attest.sgx.support import NOW, load_case


@pytest.fixture(scope="session")
def vendor():
    return Vendor.create()


@pytest.fixture(scope="session")
def platform(vendor):
    return vendor.make_platform()


@pytest.fixture(scope="session")
def collateral(vendor):
    return vendor.collateral(at=NOW)


@pytest.fixture(scope="session")
def cases(vectors):
    """Every real quote, by name."""
    return {folder.name: load_case(folder) for folder in sorted((vectors / "dcap").iterdir())}
