"""All that is worth auditing in a run passes through its recorder, on the event loop's thread."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from msgspec.structs import asdict, replace

from enclave.base.tasks import Period
from enclave.config import BundleConfig
from enclave.contract.layout import BROKER_ADDRESS
from enclave.events.masking import NameMasker
from enclave.events.network import EVENTS_PERIOD, NetworkEvent
from enclave.events.report import Event, Kind, Observer, Report, one_line

if TYPE_CHECKING:
    from enclave.events.changes import Change
    from enclave.events.stream import Stream

# Distinct events of one kind from one observer. So a flood crowds out no other kind.
# The report has a run's first ones, and the audit stream the first of each period.
MAX_OF_A_KIND = 100


class Recorder:
    """A repeated event is recorded once a period. Names are masked before anything shows them."""

    def __init__(self, run: str, config: BundleConfig) -> None:
        self._run, self._config = run, config
        self.limits: dict[str, float] = asdict(config.limits)  # or, once known, those in force
        self.masker = NameMasker(config)
        self._seen: set[Event] = set()  # before masking, which can make two alike
        self._reported: set[Event] = set()  # likewise
        self._events: dict[Event, Change | None] = {}
        self._counts: Counter[tuple[Observer, Kind]] = Counter()
        self._period, self._recent = Period(EVENTS_PERIOD), Counter[tuple[Observer, Kind]]()
        self._stream: Stream | None = None
        self.on_event: Callable[[Event], None] = self.audit  # is given each one, masked

    def network(self, event: NetworkEvent) -> None:
        kind: Kind = "unreachable" if event.kind == "broker" else event.kind
        if event.allowed and kind == "connect":
            kind = "connected"
        crowded = kind == "limit" and event.port and (event.host, event.port) != BROKER_ADDRESS
        name = "connections" if crowded else ""
        told = Event(kind, "gateway", event.reason, event.host, event.port, name=name)
        if event.kind == "broker":  # the operator chose its address
            self.record_unmasked(told)
        else:
            self.record(told)

    def limit(self, name: str, reason: str) -> None:
        """`name` is the key under [limits]. Keep running totals out of `reason`."""
        self.record(Event("limit", "runner", reason, name=name))

    def record(self, event: Event, folder: str = "") -> None:
        """`folder` is the one that would have to be given, for a refused file."""
        self._keep(event, self.masker.event(event), folder)

    def record_unmasked(self, event: Event) -> None:
        """For an event whose names the host chose, and so hold no secret."""
        self._keep(event, event)

    def _keep(self, event: Event, masked: Event, folder: str = "") -> None:
        if self._period.has_passed():
            self._seen.clear()
            self._recent.clear()
        if event in self._seen:
            return
        source = event.observer, event.kind
        self._recent[source] += 1
        if self._recent[source] == MAX_OF_A_KIND + 1:
            reason = f"further `{event.kind}` events from the {event.observer} are left out"
            self.record(Event("flood", "runner", reason, name=event.kind))
        if self._recent[source] > MAX_OF_A_KIND:
            self._counts[source] += 1
            return
        self._seen.add(event)
        reason, host, path = map(one_line, (masked.reason, masked.host, masked.path))
        shown, change = replace(masked, reason=reason, host=host, path=path), None
        # A change spells out the host or the folder, so none is made from a masked one.
        is_whole = masked.host == event.host and f"{masked.path}/".startswith(f"{folder}/")
        if is_whole and event.is_denial:
            from enclave.events.changes import change_for  # a clean run never imports the parser

            change = change_for(shown, self._config, self.limits, folder)
        if event not in self._reported:
            self._counts[source] += 1
            if self._counts[source] <= MAX_OF_A_KIND:
                self._reported.add(event)
                self._events[shown] = change
        self.on_event(_explained(shown, change))

    def audit(self, event: Event) -> None:
        """Write an event that is already masked to the audit stream, if there is one."""
        if self._stream:
            self._stream.event(event)

    @contextmanager
    def recording(self, sink: BinaryIO | None, simulated: bool, **facts: object) -> Iterator[None]:
        """Stream to `sink`. Even a run that is cancelled gets its last record."""
        if sink is not None:
            from enclave.events.stream import Stream

            self._stream = Stream(sink, self._run, self._config.agent.name, simulated=simulated)
            self._stream.started(facts)
            for event, change in self._events.items():  # from while it waited in a pool
                self._stream.event(_explained(event, change))
        try:
            yield
        finally:
            self._end(None)

    async def finish(self, report: Report) -> Report:
        """End the stream, and add the denials to the report."""
        stream = self._end(report)
        return replace(
            report,
            denials=self._denials(),
            denials_left_out=self._left_out(),
            audit_trouble=await stream.flushed() if stream else "",
        )

    def _end(self, report: Report | None) -> "Stream | None":
        stream, self._stream = self._stream, None
        if stream:
            stream.ended(report, self._left_out())
        return stream

    def _left_out(self) -> int:
        return sum(max(0, count - MAX_OF_A_KIND) for count in self._counts.values())

    def _denials(self) -> tuple[Event, ...]:
        denials = {event: change for event, change in self._events.items() if event.is_denial}
        if not denials:
            return ()
        from enclave.events.changes import reconciled

        seen = {_subject(e) for e in denials if e.observer != "guest"}
        return tuple(
            _explained(event, change)
            for event, change in reconciled(denials).items()
            if event.observer != "guest" or _subject(event) not in seen
        )


def _subject(event: Event) -> tuple[object, ...]:
    return event.kind, event.host, event.port, event.name


def _explained(event: Event, change: "Change | None") -> Event:
    return replace(event, allow=change.toml()) if change else event
