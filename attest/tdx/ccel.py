"""Replays a trust domain's event log (CCEL), and holds it against the RTMRs of a quote.

It is a crypto-agile TPM log with SHA-384 digests, in which index 0 means MRTD, and index n RTMR
n-1 (UEFI specification, "Confidential Computing").
"""

from collections.abc import Sequence
from typing import NamedTuple

from attest.errors import Refused
from attest.evidence.runner import extended
from attest.tpm.eventlog import NO_ACTION, Event, UnverifiedEventLog, replay_event_log

RTMR_COUNT = 4

_BANK = "sha384"
_RTMR_INDICES = range(1, RTMR_COUNT + 1)


class UnverifiedCcel(NamedTuple):
    """What a log says. Anyone can write a log: only `check_against` makes it evidence."""

    events: Sequence[Event]  # without the header; each `pcr` is an index as above
    rtmrs: tuple[str, ...]

    def check_against(self, quoted: Sequence[str]) -> None:
        """Refuse unless the log replays to these RTMRs, which begin at RTMR0."""
        if wrong := [f"RTMR{n}" for n, value in enumerate(quoted) if value != self.rtmrs[n]]:
            raise Refused(
                "event-log-mismatch",
                f"The CCEL does not replay to the quoted value of {', '.join(wrong)}.",
                "The log was changed or is from another boot, or the guest extended that register.",
            )


def is_ccel(log: UnverifiedEventLog) -> bool:
    """Tell a CCEL from a TPM's log, whose header has index 0 and whose firmware extends PCR 0."""
    indices = log.pcrs.get(_BANK, {}).keys()
    only_rtmrs = list(log.pcrs) == [_BANK] and indices <= set(_RTMR_INDICES)
    return only_rtmrs or (log.events[0].untrusted_type == NO_ACTION and log.events[0].pcr == 1)


def replay_ccel(data: bytes) -> UnverifiedCcel:
    """Compute the RTMRs that a log implies, or raise Refused if it cannot be read."""
    log = replay_event_log(data)
    measured = [event for event in log.events if event.untrusted_type != NO_ACTION]
    if not is_ccel(log) or any(e.pcr > RTMR_COUNT or _BANK not in e.digests for e in measured):
        raise Refused(
            "malformed-event-log",
            "This is not a CCEL: each of its events must have a SHA-384 digest, for an RTMR.",
            "Give the trust domain's /sys/firmware/acpi/tables/data/CCEL.",
        )
    replayed = log.pcrs.get(_BANK, {})
    rtmrs = tuple(replayed.get(index, extended(_BANK)).hex() for index in _RTMR_INDICES)
    return UnverifiedCcel(log.events[1:], rtmrs)
