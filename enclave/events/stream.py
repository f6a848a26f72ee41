"""A run's events as OCSF, one JSON object a line. docs/reference/denials.md lists the classes."""

import asyncio
import json
import re
import time
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, BinaryIO

import msgspec

from attest.base import ocsf
from attest.base.files import write_all
from attest.base.net.hosts import as_address
from enclave.events.report import Event, Report, cause_of, one_line

FORMAT = 1  # of what is under `unmapped`
FLUSH_SECONDS = 5.0

_FILE, _FINDING, _NETWORK, _DNS, _LIFECYCLE = 1001, 2004, 4001, 4003, 6002
_ALLOWED, _DENIED = 1, 2  # both action_id and disposition_id
_CLASSES = {  # and activities
    "started": (_LIFECYCLE, 3),
    "ended": (_LIFECYCLE, 4),  # stop
    "connected": (_NETWORK, 1),  # open
    "unreachable": (_NETWORK, 4),  # fail
    **dict.fromkeys(("connect", "address", "tls", "udp"), (_NETWORK, 5)),  # refuse
    "lookup": (_DNS, 1),  # query
    "read": (_FILE, 2),
    "write": (_FILE, 3),  # update
    **dict.fromkeys(("socket", "program"), (_FILE, 14)),  # open
    **dict.fromkeys(("limit", "relay", "caller", "drift", "flood"), (_FINDING, 1)),  # create
    "withdrawn": (_LIFECYCLE, 8),  # update
}
_SEVERITIES = {"drift": ocsf.HIGH, "flood": ocsf.MEDIUM}
_LABEL = "[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"  # OCSF's host names have no underscore


class Stream:
    """A thread does the writing, so that a reader who stalls cannot hold up the run's limits."""

    def __init__(self, sink: BinaryIO, run: str, agent: str, *, simulated: bool) -> None:
        self._run, self._agent, self._simulated = run, agent, simulated
        self._app = {"name": agent, "uid": run, "vendor_name": "unknown"}
        self._sequence = 0
        self._lines: SimpleQueue[bytes | None] = SimpleQueue()
        self._error: Future[str] = Future()
        self._error.set_running_or_notify_cancel()
        Thread(target=self._write, args=(sink,), name="audit stream", daemon=True).start()

    def started(self, facts: dict[str, object]) -> None:
        record = self._record("started", "runner", facts)
        self._send(record | {"message": "The run started.", "app": self._app})

    def event(self, event: Event) -> None:
        class_uid, _ = _CLASSES[event.kind]
        usual = ocsf.MEDIUM if event.is_denial else ocsf.INFORMATIONAL
        facts = {k: v for k in ("host", "port", "name", "allow") if (v := getattr(event, k))}
        record = self._record(event.kind, event.observer, facts, _SEVERITIES.get(event.kind, usual))
        record |= {"message": str(event), **self._subject(class_uid, event)}
        if event.is_denial or class_uid == _NETWORK:
            verdict = _DENIED if event.is_denial else _ALLOWED
            record |= {"action_id": verdict, "disposition_id": verdict}
            record["metadata"]["profiles"] = ["security_control"]
        if class_uid != _FINDING:  # whose status is that of an investigation
            failed = event.is_denial or event.kind == "unreachable"
            record["status_id"] = ocsf.FAILURE if failed else ocsf.SUCCESS
        self._send(record)

    def ended(self, report: Report | None, left_out: int) -> None:
        """No report means that the run was cancelled, or that the runner failed."""
        facts: dict[str, object] = {"left_out": left_out}
        outcome, observer = (report.outcome, report.observer) if report else ("abandoned", "runner")
        if report:
            facts |= {"exit_code": report.exit_code, "code": one_line(report.code)}
            facts |= {"job": report.job, "closed": report.closed}
            facts |= {"lease": report.lease, "usage": msgspec.to_builtins(report.usage)}
        record = self._record("ended", observer, facts)
        record |= {
            "message": one_line(report.reason if report else "") or "The run ended.",
            "app": self._app,
            "status_id": ocsf.SUCCESS if report and not report.exit_code else ocsf.FAILURE,
            "status_code": outcome,
        }
        self._send(record)
        self._lines.put(None)

    async def flushed(self) -> str:
        """After `ended`: why the stream is incomplete, or "" if it is whole."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._error), FLUSH_SECONDS)
        except TimeoutError:
            return f"its reader did not take it within {FLUSH_SECONDS:g} s"

    def _record(
        self, kind: str, observer: str, facts: dict[str, Any], severity: int = ocsf.INFORMATIONAL
    ) -> dict[str, Any]:
        self._sequence += 1
        record = ocsf.base_event(
            *_CLASSES[kind],
            time.time(),
            severity,
            simulated=self._simulated,
            uid=f"{self._run}-{self._sequence}",
            correlation_uid=self._run,
            sequence=self._sequence,
            event_code=kind,
            log_provider=observer,
        )
        return record | {"unmapped": {"format": FORMAT, "agent": self._agent, **facts}}

    def _subject(self, class_uid: int, event: Event) -> dict[str, Any]:
        is_name = re.fullmatch(rf"{_LABEL}(?:\.{_LABEL})*", event.host)
        if class_uid == _NETWORK:
            key = "ip" if as_address(event.host) else "hostname" if is_name else "name"
            return {"dst_endpoint": {key: event.host, "port": event.port}}
        if class_uid == _DNS:
            return {"query": {"hostname": event.host}} if is_name else {}
        if class_uid == _FILE:
            return {
                "file": {"path": event.path, "name": event.path.rpartition("/")[2], "type_id": 0},
                "actor": {"app_name": self._agent, "app_uid": self._run},
                "device": {"uid": self._run, "type_id": 6},  # virtual: the jail
            }
        if class_uid == _FINDING:
            uid = f"{self._run}-{self._sequence}"
            return {"finding_info": {"uid": uid, "title": str(event), "types": [event.kind]}}
        return {"app": self._app}

    def _send(self, record: dict[str, Any]) -> None:
        self._lines.put(json.dumps(record, separators=(",", ":")).encode() + b"\n")  # all ASCII

    def _write(self, sink: BinaryIO) -> None:
        cause = ""
        try:
            for line in iter(self._lines.get, None):
                write_all(sink, line)
        except Exception as error:  # noqa: BLE001 (the sink can be any caller's object)
            cause = cause_of(error)
        self._error.set_result(cause)
