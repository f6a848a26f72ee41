"""What leaves a VM of a run's events and report."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from enclave.config import Agent, BundleConfig, Folder, NetworkRule
from enclave.events.report import Event, Report, RunUsage
from enclave.vm.disclosure import Disclosure

NAMED = [
    Event("lookup", "gateway", "no rule allows it", "private.example", allow='host = "private"'),
    Event("tls", "gateway", "it asks for another server, private.example", "api.example", 443),
    Event("connect", "guest", "no rule allows it", "api.example", 31337),
    Event("read", "guest", "it is not there", path="/in/private"),
    Event(
        "relay", "broker", "POST /private is not allowed", "api.example", 443, name="not-allowed"
    ),
    Event("limit", "guest", "private", name="Private text"),
]
FORGED = Report(
    outcome="lease-lost",
    exit_code=126,
    code="/in/private",
    reason="private",
    remedy="private",
    observer="guest",
    denials=tuple(NAMED),
)


def disclosure(files=(), **agent):
    broker = SimpleNamespace(simulated=False)
    config = BundleConfig(
        Agent("a", "a.py", **agent), broker, files=files, network=(NetworkRule("api.example"),)
    )
    return Disclosure(config)


@pytest.mark.parametrize("event", NAMED, ids=lambda event: event.kind)
def test_a_denial_leaves_whole_only_with_the_audit_hook(event):
    shown = disclosure().event(event)
    assert (shown.kind, shown.observer) == (event.kind, event.observer)
    assert "rivate" not in repr(shown)
    assert shown.port in (None, 443)
    assert disclosure(audit_hook=True).event(event) == event


def test_the_runners_own_words_about_a_limit_leave():
    event = Event("limit", "runner", "The run reached its time limit.", name="time")
    assert disclosure().event(event) == event


def test_the_guests_words_stay_behind_a_sealed_console_once_the_agent_has_run():
    sealed = disclosure(console="sealed")
    unclosed = Report(
        outcome="incomplete", exit_code=126, reason="Unclosed. private", closing_trouble="private"
    )
    for report in (FORGED, unclosed):
        assert b"private" not in sealed.report(report, started=True).to_json()
    assert sealed.report(FORGED, started=False).reason == "private"
    assert disclosure().report(FORGED, started=True).reason == "private"
    assert (
        sealed.report(replace(FORGED, code="lease-revoked"), started=True).code == "lease-revoked"
    )


def test_the_report_does_not_measure_sealed_files():
    usage = RunUsage(1.0, peak_memory=7, peak_disk=8192, peak_files=2, peak_open_files=9)
    report = Report(outcome="exited", exit_code=0, usage=usage)
    sealed = disclosure((Folder("/in", "read", sealed=True),), audit_hook=True)
    for started in (True, False):
        assert sealed.report(report, started=started).usage == RunUsage(1.0, peak_memory=7)
    assert disclosure().report(report, started=True).usage == usage
