"""Splits a firmware event log into events (TCG PC Client Platform Firmware Profile, section 10).

An old log has one SHA-1 digest for each event. A crypto-agile log starts with one event in the
old format, which lists the hash algorithms of the rest.
"""

from typing import NamedTuple

from attest.tpm.structures import BANKS, HASHES, PCR_COUNT, Reader, digest

MAX_EVENT_LOG_BYTES = 1024 * 1024
MAX_EVENTS = 10_000
NO_ACTION = 0x03  # the type of an event that is logged but not extended into a PCR

_AGILE_SIGNATURE = b"Spec ID Event03\0"
_SPEC_VERSION_BYTES = 8
_MAX_ALGORITHMS = 16


class Event(NamedTuple):
    """Replay authenticates `pcr`, `digests` and the order within a PCR, and nothing else."""

    pcr: int
    digests: dict[str, bytes]
    untrusted_type: int  # never authenticated
    untrusted_data: bytes  # authenticated only where `data_is_covered`
    raw: bytes  # the whole event, as it is in the log

    def data_is_covered(self, bank: str) -> bool:
        return self.digests.get(bank) == digest(bank, self.untrusted_data)

    def extends(self, bank: str) -> bool:
        return self.untrusted_type != NO_ACTION and bank in self.digests


def parse_events(log: bytes) -> list[Event]:
    """The events of a log in either format, or a refusal."""
    reader = _reader(log)
    events = [_read_event(reader, log, None)]
    digest_sizes = _declared_digest_sizes(events[0])
    # A log copied out of firmware memory is followed by the unused rest of its area.
    end = min(len(log.rstrip(b"\x00")), len(log.rstrip(b"\xff")))
    if end == 0:
        raise reader.malformed("it holds nothing but padding")
    while reader.position < end:
        if len(events) == MAX_EVENTS:
            raise reader.malformed(f"it has more than the limit of {MAX_EVENTS:,} events")
        events.append(_read_event(reader, log, digest_sizes))
    return events


def _reader(data: bytes) -> Reader:
    return Reader(
        data, "malformed-event-log", "the event log", limit=MAX_EVENT_LOG_BYTES, order="little"
    )


def _read_event(reader: Reader, log: bytes, digest_sizes: dict[int, int] | None) -> Event:
    start = reader.position
    pcr, kind = reader.number(4), reader.number(4)
    if pcr >= PCR_COUNT and kind != NO_ACTION:
        raise reader.malformed(f"the event at byte {start} names PCR {pcr}, which does not exist")
    if digest_sizes is None:
        digests = {"sha1": reader.take(HASHES["sha1"].digest_size)}
    else:
        digests = _read_digests(reader, digest_sizes)
    data = reader.sized(4)
    return Event(pcr, digests, kind, data, log[start : reader.position])


def _read_digests(reader: Reader, digest_sizes: dict[int, int]) -> dict[str, bytes]:
    found: dict[int, bytes] = {}
    for _ in range(reader.number(4)):
        algorithm = reader.number(2)
        if algorithm in found or algorithm not in digest_sizes:
            raise reader.malformed(
                f"the digest at byte {reader.position} is repeated, or of an undeclared algorithm"
            )
        found[algorithm] = reader.take(digest_sizes[algorithm])
    return {BANKS[algorithm]: value for algorithm, value in found.items() if algorithm in BANKS}


def _declared_digest_sizes(first: Event) -> dict[int, int] | None:
    if first.untrusted_type != NO_ACTION or not first.untrusted_data.startswith(_AGILE_SIGNATURE):
        return None
    reader = _reader(first.untrusted_data)
    reader.take(len(_AGILE_SIGNATURE) + _SPEC_VERSION_BYTES)
    count = reader.number(4)
    if not 0 < count <= _MAX_ALGORITHMS:
        raise reader.malformed(f"its header declares {count} hash algorithms")
    sizes = {reader.number(2): reader.number(2) for _ in range(count)}
    for algorithm, bank in BANKS.items():
        if algorithm in sizes and sizes[algorithm] != HASHES[bank].digest_size:
            raise reader.malformed(f"its header gives {bank} the wrong size")
    return sizes
