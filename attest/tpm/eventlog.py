"""Replays a firmware event log, and holds it against the PCR values that a TPM signed.

The format is that of the TCG PC Client Platform Firmware Profile, section 10. An old log has one
SHA-1 digest for each event. A crypto-agile log starts with one event in the old format, which lists
the hash algorithms of the rest.
"""

import struct
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from attest.errors import Refused
from attest.tpm.structures import BANKS, HASHES, PCR_COUNT, Pcrs, Reader, digest

MAX_EVENT_LOG_BYTES = 1024 * 1024
MAX_EVENTS = 10_000
NO_ACTION = 0x03  # the type of an event that is logged but not extended into a PCR

_AGILE_SIGNATURE = b"Spec ID Event03\0"
_SPEC_VERSION_BYTES = 8
_MAX_ALGORITHMS = 16

_STARTUP_LOCALITY = b"StartupLocality\0"
_LOCALITIES = (b"\x00", b"\x03", b"\x04")
_HCRTM_EVENT = 0x80000010
_HCRTM_LOCALITY = 4

# Some firmware extends these two after it has handed its log over.
_EXIT_PCR = 5
_EXIT_EVENTS = (b"Exit Boot Services Invocation", b"Exit Boot Services Returned with Success")

_SECURE_BOOT_PCR = 7
_DRIVER_CONFIG = 0x80000001
_SEPARATOR_BYTES = 4
_SEPARATORS = (b"\x00" * 4, b"\xff" * 4)  # any other value reports an error in the firmware
_DEBUGGER = b"UEFI Debug Mode"

# UEFI_VARIABLE_DATA is a GUID, the lengths of the name and of the value, the name and the value.
_GUID = bytes.fromhex("61dfe48bca93d211aa0d00e098032b8c")  # EFI_GLOBAL_VARIABLE
_NAME = "SecureBoot".encode("utf-16-le")
_NAME_OFFSET = 32
_HEADER = _GUID + struct.pack("<QQ", len(_NAME) // 2, 1) + _NAME
_STATES = {_HEADER + b"\x00": False, _HEADER + b"\x01": True}
_ABSENT = _GUID + struct.pack("<QQ", len(_NAME) // 2, 0) + _NAME
_CONTRADICTIONS = (_HEADER + b"\x00", _ABSENT, _DEBUGGER, _DEBUGGER + b"\x00")


class Event(NamedTuple):
    """Replay authenticates `pcr`, `digests` and the order within a PCR, and nothing else."""

    pcr: int
    digests: dict[str, bytes]
    untrusted_type: int  # never authenticated
    untrusted_data: bytes  # authenticated only where a digest is of this very data
    raw: bytes  # the whole event, as it is in the log

    def extends(self, bank: str) -> bool:
        return self.untrusted_type != NO_ACTION and bank in self.digests


class UnverifiedEventLog(NamedTuple):
    """What a log says. Anyone can write a log: only `check_against` makes it evidence."""

    events: Sequence[Event]
    startup_locality: int
    pcrs: Pcrs  # those that the log extends

    @property
    def secure_boot(self) -> bool | None:
        return self._secure_boot_in(self.pcrs)

    def check_against(self, quoted: Pcrs) -> bool | None:
        """Refuse unless the log explains each quoted PCR that it names. Return Secure Boot."""
        if not any(quoted.get(bank, {}).keys() & self.pcrs[bank].keys() for bank in self.pcrs):
            raise Refused(
                "event-log-mismatch",
                "The event log extends none of the PCRs that were quoted.",
                f"Quote a bank that the log has: {', '.join(self.pcrs) or 'it has none'}.",
            )
        if wrong := self._mismatches(quoted):
            names = ", ".join(f"{bank}:{index}" for bank, index in wrong)
            raise Refused(
                "event-log-mismatch",
                f"The event log does not replay to the quoted value of PCR {names}.",
                "The log was changed, or is from another boot. If the operating system extends "
                "such a PCR after boot, name it to `enclave verify tpm --moved-pcr`.",
            )
        return self._secure_boot_in(quoted)

    def explaining(self, current: Pcrs) -> bytes | None:
        """The log without the PCRs that have moved on since boot; None if no use remains."""
        moved = {index for _, index in self._mismatches(current)}
        logged = {index for bank in current for index in self.pcrs.get(bank, {})}
        return self.without(moved) if logged - moved else None

    def without(self, moved: Collection[int]) -> bytes:
        """The log less the events of these PCRs, of which it then says nothing."""
        return b"".join(
            event.raw
            for event in self.events
            if event.pcr not in moved or event.untrusted_type == NO_ACTION
        )

    def _secure_boot_in(self, pcrs: Pcrs) -> bool | None:
        """What every bank shows, or None if that is not one clear answer."""
        banks = [bank for bank in self.pcrs if _SECURE_BOOT_PCR in pcrs.get(bank, {})]
        answers = {_secure_boot(self.events, bank) for bank in banks}
        return answers.pop() if len(answers) == 1 else None

    def _mismatches(self, actual: Pcrs) -> list[tuple[str, int]]:
        return [
            (bank, index)
            for bank, values in actual.items()
            for index, replayed in self.pcrs.get(bank, {}).items()
            if index in values and not _explains(bank, index, replayed, values[index])
        ]


def replay_event_log(log: bytes) -> UnverifiedEventLog:
    """Compute the PCR values that a log implies, or raise Refused if it cannot be read."""
    events = _parse_events(log)
    locality = _startup_locality(events)
    pcrs: dict[str, dict[int, bytes]] = {}
    for bank, algorithm in HASHES.items():
        values: dict[int, bytes] = {}
        for event in events:
            if event.extends(bank):
                start = (locality if event.pcr == 0 else 0).to_bytes(algorithm.digest_size)
                values[event.pcr] = digest(bank, values.get(event.pcr, start) + event.digests[bank])
        if values:
            pcrs[bank] = dict(sorted(values.items()))
    return UnverifiedEventLog(events, locality, pcrs)


def _parse_events(log: bytes) -> list[Event]:
    reader = _reader(log)
    events = [_read_event(reader, log, None)]
    digest_sizes = _declared_digest_sizes(events[0])
    # A log copied out of firmware memory is followed by the unused rest of its area.
    end = len(log.rstrip(b"\x00\xff"))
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


def _startup_locality(events: Iterable[Event]) -> int:
    """PCR 0 starts as the number of the locality from which the TPM was started."""
    declared: list[bytes] = []
    implied = 0
    for event in events:
        if event.pcr != 0:
            continue
        if event.untrusted_type == _HCRTM_EVENT:
            implied = _HCRTM_LOCALITY
        if event.untrusted_type == NO_ACTION and event.untrusted_data.startswith(_STARTUP_LOCALITY):
            declared.append(event.untrusted_data.removeprefix(_STARTUP_LOCALITY))
    if not declared:
        return implied
    if len(declared) > 1 or declared[0] not in _LOCALITIES:
        raise Refused(
            "malformed-event-log",
            "Cannot read the event log: it must give one start-up locality, of 0, 3 or 4.",
        )
    return declared[0][0]


def _explains(bank: str, index: int, replayed: bytes, actual: bytes) -> bool:
    if replayed != actual and index == _EXIT_PCR:
        for text in _EXIT_EVENTS:
            replayed = digest(bank, replayed + digest(bank, text))
    return replayed == actual


def _secure_boot(events: Sequence[Event], bank: str) -> bool | None:
    """The state of Secure Boot, from the events of PCR 7.

    Whoever controls the operating system can extend PCR 7 further, and can rewrite the type and the
    data of any event without upsetting the replay. So hiding the firmware's events and appending
    others must not work. Firmware measures its configuration and then a separator, before it runs
    anything else. We therefore read from the start of the PCR up to that separator, skip nothing,
    and know each event by data that its digest covers, never by its type.

    Firmware measures the variable again if it changes later in the boot, as when someone deletes
    the platform key in the setup menu. Such an event can be disguised, but its digest is a
    constant.
    """
    measured = [event for event in events if event.pcr == _SECURE_BOOT_PCR and event.extends(bank)]
    state = _state_at_separator(measured, bank)
    contradictions = {digest(bank, data) for data in _CONTRADICTIONS}
    if state and any(event.digests[bank] in contradictions for event in measured):
        return None
    return state


def _state_at_separator(measured: Sequence[Event], bank: str) -> bool | None:
    readings: list[Event] = []
    for event in measured:
        data = event.untrusted_data
        if event.digests[bank] != digest(bank, data) or data.startswith(_DEBUGGER):
            return None
        if len(data) == _SEPARATOR_BYTES:
            # The type proves nothing, but a wrong one shows that the log was tampered with.
            is_sole = [reading.untrusted_type for reading in readings] == [_DRIVER_CONFIG]
            is_sound = is_sole and data in _SEPARATORS
            return _STATES.get(readings[0].untrusted_data) if is_sound else None
        if data.startswith(_GUID) and data.startswith(_NAME, _NAME_OFFSET):
            readings.append(event)
    return None
