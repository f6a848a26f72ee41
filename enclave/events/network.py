"""What the gateway tells the runner."""

from collections.abc import Callable
from typing import Literal

import msgspec

from enclave.base.tasks import Period

EVENTS_PERIOD = 3600.0  # seconds, after which an event is news again
MAX_EVENTS = 256  # distinct ones in a period, of each kind, so that none crowds out another
OTHER_SERVER = "the TLS handshake asks for another server, "  # a name of the agent's follows
ADDRESSES_ONLY = "the gateway gives only addresses, and no rule can allow "  # a kind of record

Kind = Literal["connect", "unreachable", "broker", "lookup", "address", "tls", "limit"]


class NetworkEvent(msgspec.Struct, frozen=True):
    """`host` and `reason` are printable ASCII, but the agent may have chosen parts of them."""

    allowed: bool  # by the rules: an "unreachable" or "broker" event is allowed, yet failed
    kind: Kind
    host: str
    port: int | None  # None for a look-up
    reason: str


class NetworkUsage(msgspec.Struct):
    """Running totals. Traffic with the broker is not the agent's, and is left out."""

    connections: int = 0
    peak_connections: int = 0  # open at once, or being dialled
    bytes_sent: int = 0
    bytes_received: int = 0
    blocked: int = 0  # every blocked query and connection, repeats included
    unreported: int = 0  # events dropped for being past MAX_EVENTS


class Reporter:
    """Passes each distinct event on once a period, so that a flood fills no memory or log."""

    def __init__(self, on_event: Callable[[NetworkEvent], None], usage: NetworkUsage) -> None:
        self._on_event = on_event
        self._usage = usage
        self._seen: dict[tuple[bool, Kind], set[NetworkEvent]] = {}
        self._period = Period(EVENTS_PERIOD)

    def __call__(self, event: NetworkEvent) -> None:
        if self._period.has_passed():
            self._seen.clear()
        self._usage.blocked += not event.allowed
        seen = self._seen.setdefault((event.allowed, event.kind), set())
        if event in seen:
            return
        if len(seen) < MAX_EVENTS:
            seen.add(event)
            self._on_event(event)
        else:
            self._usage.unreported += 1


def escaped(raw: bytes) -> str:
    """An agent's bytes as text that is safe to show."""
    return raw[:255].decode("latin-1").encode("unicode_escape").decode()
