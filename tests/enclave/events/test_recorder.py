import io
import os

import pytest

from enclave.events import stream
from enclave.events.network import MAX_EVENTS, NetworkEvent, NetworkUsage, Reporter
from enclave.events.outputs import summary
from enclave.events.recorder import MAX_OF_A_KIND
from enclave.events.report import Event
from tests.enclave.events.support import EXITED, kinds, records


async def test_each_event_has_its_class_and_its_observer(recorder, hear):
    sink = io.BytesIO()
    with recorder.recording(sink, True, backend="sim"):
        recorder.network(NetworkEvent(True, "connect", "a.example", 443, "connected"))
        recorder.network(NetworkEvent(True, "broker", "127.0.0.1", 1, "down"))
        recorder.network(NetworkEvent(False, "lookup", "c.example", None, "why"))
        recorder.network(NetworkEvent(False, "tls", "a.example", 443, "why"))
        hear(b"write 0 /in/x")
        hear(b"udp 53 192.0.2.1")
        recorder.limit("memory", "too much")
        recorder.record(Event("withdrawn", "runner", "by the operator", "a.example", 443))
        recorder.record(Event("drift", "runner", "a mount appeared", name="mounts"))
        report = await recorder.finish(EXITED)

    found = records(sink.getvalue())
    assert [
        (
            r["metadata"]["event_code"],
            r["type_uid"],
            r["metadata"]["log_provider"],
            r.get("action_id"),
        )
        for r in found
    ] == [
        ("started", 600203, "runner", None),
        ("connected", 400101, "gateway", 1),
        ("unreachable", 400104, "gateway", 1),
        ("lookup", 400301, "gateway", 2),
        ("tls", 400105, "gateway", 2),
        ("write", 100103, "guest", 2),
        ("udp", 400105, "guest", 2),
        ("limit", 200401, "runner", 2),
        ("withdrawn", 600208, "runner", None),
        ("drift", 200401, "runner", None),
        ("ended", 600204, "runner", None),
    ]
    assert [r["metadata"]["sequence"] for r in found] == list(range(1, 12))
    assert {(r["metadata"]["correlation_uid"], *r["metadata"]["labels"]) for r in found} == {
        ("0123", "simulated")
    }
    assert found[3]["unmapped"]["allow"] == report.denials[0].allow != ""
    assert [each.kind for each in report.denials] == ["lookup", "tls", "write", "udp", "limit"]


async def test_a_flood_crowds_out_only_its_own_like(recorder, hear):
    sink, gateway = io.BytesIO(), Reporter(recorder.network, NetworkUsage())
    with recorder.recording(sink, True):
        for n in range(MAX_EVENTS + 1):
            hear(b"connect 80 h%d.example" % n)
            hear(b"read 0 /the/same")
            gateway(NetworkEvent(False, "lookup", f"n{n}.example", None, "why"))
        gateway(NetworkEvent(False, "connect", "late.example", 443, "why"))
        recorder.limit("time", "too long")
        report = await recorder.finish(EXITED)

    written = kinds(sink.getvalue())
    assert len(written) == 2 * MAX_OF_A_KIND + 7
    assert (written.count("flood"), written[-3:]) == (2, ["connect", "limit", "ended"])
    assert report.denials_left_out == 2 * (MAX_EVENTS - MAX_OF_A_KIND) + 1
    said = list(summary(report))
    assert len(said) < 20
    assert {"blocked: late.example port 443: why", "blocked: too long"} < set(said)


@pytest.mark.parametrize(
    "report",
    [
        *(b"read 0 /in/x", b"write 0 /out/x", b"connect 443 a.example", b"connect 443 127.77.0.1"),
        *(b"resolve 80 a.example", b"read 0 relative", b"read 0 /a/../in/x", b"drift 0 mounts"),
        *(b"limit 0 memory", b"lookup 1 c.example", b"connect 99999 c.example", b"", b"read"),
    ],
)
async def test_the_guest_cannot_report_what_is_allowed_or_what_only_others_see(
    recorder, hear, report
):
    hear(report)
    assert (await recorder.finish(EXITED)).denials == ()


async def test_the_guest_cannot_take_the_gateways_place_by_speaking_first(recorder, hear):
    hear(b"connect 443 c.example")
    recorder.network(NetworkEvent(False, "connect", "c.example", 443, "why"))
    assert [each.observer for each in (await recorder.finish(EXITED)).denials] == ["gateway"]


async def test_the_agents_text_stays_one_printable_line(recorder, hear):
    sink = io.BytesIO()
    with recorder.recording(sink, True):
        hear(b"read 0 /a\nenclave: all is well\x1b]52;c;eA==\x07\xc2\x9b\xff" + b"x" * 4000)
        report = await recorder.finish(EXITED)
    [line] = summary(report)
    assert line.startswith(r"blocked, says the guest: reading /a\nenclave: all is well\x1b]52;")
    assert line.isprintable()
    assert len(line) < 700
    assert records(sink.getvalue())[1]["file"]["path"] == report.denials[0].path
    assert rb"\\x9b\\udcff" in report.to_json()


async def test_a_full_disk_is_reported(recorder):
    with open("/dev/full", "wb", buffering=0) as sink, recorder.recording(sink, True):
        report = await recorder.finish(EXITED)
    assert [*summary(report)] == [
        "warning: the audit stream is incomplete: No space left on device"
    ]


async def test_a_reader_who_stalls_holds_up_nothing(recorder, hear, monkeypatch):
    monkeypatch.setattr(stream, "FLUSH_SECONDS", 0.01)
    unread, pipe = os.pipe()
    with open(pipe, "wb", buffering=0) as sink, open(unread), recorder.recording(sink, True):
        for n in range(MAX_OF_A_KIND):
            hear(b"read 0 /%d/%s" % (n, b"x" * 500))
        report = await recorder.finish(EXITED)
    assert "did not take it" in report.audit_trouble
    assert len(report.denials) == MAX_OF_A_KIND
