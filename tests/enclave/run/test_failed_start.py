"""A guest whose service cannot start gives its lease back, so that another run can have it."""

import importlib.util
import sys
from unittest.mock import MagicMock

import pytest

from enclave.guest.failures import Failure


@pytest.mark.parametrize(
    ("error", "code"), [(Failure("host-failed", "No."), "host-failed"), (OSError(), "guest-failed")]
)
def test_the_lease_is_given_back_if_the_service_cannot_start(monkeypatch, error, code):
    parts, spec = MagicMock(), importlib.util.find_spec("enclave.guest.supervisor")
    for name in ("child", "calls", "closing", "console", "handshake", "renewal", "serving", "tee"):
        monkeypatch.setitem(sys.modules, f"enclave.guest.{name}", parts)  # some need a guest
    spec.loader.exec_module(supervisor := importlib.util.module_from_spec(spec))
    for name in ("RunnerLink", "stop", "os", "_service", "_open_sealed", "_Ending"):
        monkeypatch.setattr(supervisor, name, getattr(parts, name))
    parts._service().start.side_effect, parts.stop.side_effect = error, SystemExit
    with pytest.raises(SystemExit):
        supervisor.supervise({"secrets": []}, b"", parts.child, (parts.server, {}, None))
    parts.give_back.assert_called_once_with(parts.Attester())
    parts.child.start.assert_not_called()
    assert parts.stop.call_args.args[0].code == code
