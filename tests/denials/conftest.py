import pytest

from enclave.denials.hook import GuestReports
from enclave.gateway import NetworkPlan
from enclave.gateway.plan import AddressBook
from enclave.run.audit import Recorder
from tests.denials.support import parsed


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
    return GuestReports(None, config, plan, AddressBook(plan).host_at, recorder.record).hear
