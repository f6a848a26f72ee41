"""Replays a firmware event log, and holds it against the PCR values that a TPM signed."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from attest.errors import Refused
from attest.tpm.events import NO_ACTION, Event, parse_events
from attest.tpm.secure_boot import SECURE_BOOT_PCR, secure_boot_state
from attest.tpm.structures import HASHES, Pcrs, digest

_STARTUP_LOCALITY = b"StartupLocality\0"
_LOCALITIES = (b"\x00", b"\x03", b"\x04")
_HCRTM_EVENT = 0x80000010
_HCRTM_LOCALITY = 4

# Some firmware extends these two after it has handed its log over.
_EXIT_PCR = 5
_EXIT_EVENTS = (b"Exit Boot Services Invocation", b"Exit Boot Services Returned with Success")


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
        banks = [bank for bank in self.pcrs if SECURE_BOOT_PCR in pcrs.get(bank, {})]
        return secure_boot_state(self.events, banks)

    def _mismatches(self, actual: Pcrs) -> list[tuple[str, int]]:
        return [
            (bank, index)
            for bank, values in actual.items()
            for index, replayed in self.pcrs.get(bank, {}).items()
            if index in values and not _explains(bank, index, replayed, values[index])
        ]


def replay_event_log(log: bytes) -> UnverifiedEventLog:
    """Compute the PCR values that a log implies, or raise Refused if it cannot be read."""
    events = parse_events(log)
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
