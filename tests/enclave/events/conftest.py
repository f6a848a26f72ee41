import pytest

from enclave.events.hook import GuestReports
from enclave.events.recorder import Recorder
from enclave.jail.address_plan import AddressBook, NetworkPlan
from tests.enclave.events.support import parsed


@pytest.fixture
def config(tmp_path):
    return parsed(tmp_path)


@pytest.fixture
def recorder(config):
    return Recorder("0123", config)


@pytest.fixture
def hear(config, recorder):
    """Takes a datagram as if it came from the guest."""
    plan = NetworkPlan(config.network)
    return GuestReports(config, plan, AddressBook(plan).host_at, recorder).hear
