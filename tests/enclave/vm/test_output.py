"""The host's own count of a VM's output."""

from unittest.mock import Mock

import pytest

from enclave.config import Limits
from enclave.jail import defaults
from enclave.run.vm.streams import Streams


@pytest.mark.parametrize(("limits", "passed"), [(Limits(), 5), (Limits(output=10), 1)])
def test_only_the_default_limit_starts_afresh_each_period(monkeypatch, limits, passed):
    monkeypatch.setattr(defaults, "OUTPUT", 10)
    monkeypatch.setattr(defaults, "OUTPUT_PERIOD", 0.0)
    run = Mock()
    run.plan.bundle.config.limits = limits
    admit = Streams(run, {}, Mock())._admitter(Mock())
    assert sum(bool(admit(bytes(10))) for _ in range(5)) == passed
    assert admit(bytes(21)) == b""
