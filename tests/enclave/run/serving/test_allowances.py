"""An allowance that a long run has used up comes back."""

import asyncio
from types import SimpleNamespace

import pytest

from enclave.base import tasks
from enclave.config import Limits
from enclave.events.network import EVENTS_PERIOD, MAX_EVENTS, NetworkEvent, NetworkUsage, Reporter
from enclave.events.recorder import MAX_OF_A_KIND, Recorder
from enclave.events.report import Report
from enclave.jail import defaults
from enclave.services.limits.enforcer import LimitEnforcer
from tests.enclave.export.support import LISTEN, bundle_of


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(tasks, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


async def test_the_audit_stream_hears_of_denials_again_each_hour_and_the_report_stays_small(clock):
    recorder, heard = Recorder("run", bundle_of(simulated=True).config), []
    recorder.on_event = heard.append
    gateway = Reporter(recorder.network, NetworkUsage())
    for hour in range(3):
        for name in ["always", "always", *(f"n{hour}-{n}" for n in range(MAX_EVENTS))]:
            gateway(NetworkEvent(False, "lookup", f"{name}.example", None, "no rule allows it"))
        hosts = [event.host for event in heard if event.kind == "lookup"]
        assert len(hosts) == (hour + 1) * MAX_OF_A_KIND
        assert hosts.count("always.example") == hour + 1
        clock.now += EVENTS_PERIOD
    report = await recorder.finish(Report(outcome="exited", exit_code=0))
    assert len(report.denials) == MAX_OF_A_KIND
    assert report.denials_left_out == 3 * (MAX_EVENTS - 1) + 1 - MAX_OF_A_KIND


@pytest.mark.parametrize(
    ("listen", "chosen", "second_day"),
    [(LISTEN, None, b"12345678"), (LISTEN, 10, b"12"), ((), None, b"12")],
)
async def test_only_a_services_default_limit_on_output_is_for_each_day(
    clock, monkeypatch, listen, chosen, second_day
):
    monkeypatch.setattr(defaults, "OUTPUT", 10)
    stream, endings = SimpleNamespace(), []
    run = SimpleNamespace(
        jail=SimpleNamespace(spec=SimpleNamespace(limits=Limits(output=chosen))),
        service=lambda _: SimpleNamespace(gateway=SimpleNamespace(restrict=lambda *_: None)),
        console=SimpleNamespace(stdout=stream, stderr=stream),
        halt=endings.append,
    )
    async with LimitEnforcer(SimpleNamespace(bundle=bundle_of(listen=listen))).serving(run):
        assert stream.admit(b"12345678") == b"12345678"
        clock.now += defaults.OUTPUT_PERIOD
        assert stream.admit(b"12345678") == second_day
        stream.admit(b"123")
        await asyncio.sleep(0)
    assert [ending.outcome for ending in endings] == ["output-limit"]
