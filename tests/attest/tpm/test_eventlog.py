import hashlib
import struct

import pytest

from attest.errors import Refused
from attest.tpm import MAX_EVENT_LOG_BYTES, replay_event_log, verify_tpm_quote
from attest.tpm.eventlog import MAX_EVENTS
from enclave.testing import extend_pcr
from tests.attest.tpm.support import (
    ACTION,
    END,
    NO_ACTION,
    OFF,
    ON,
    SEPARATOR,
    UNUSED,
    VARIABLE,
    arguments_of,
    event,
    log_of,
    mutations,
    quote_of,
    refused,
    secure_boot_variable,
    sha256,
)

SECURE = [event(7, VARIABLE, ON), event(7, SEPARATOR, END)]
INSECURE = [event(7, VARIABLE, OFF), event(7, SEPARATOR, END)]
FIRMWARE = event(0, 8, b"version")


def state_of(*events):
    """Secure Boot's state when the TPM really holds what this log replays to."""
    log = replay_event_log(log_of(*events))
    return log.check_against(log.pcrs)


def test_a_log_is_held_against_a_real_quote(tpm, identity):
    for measured in (OFF, END):
        extend_pcr(tpm.tcti, 7, sha256(measured))
    quote = arguments_of(quote_of(tpm, identity))
    assert verify_tpm_quote(**quote, event_log=log_of(*INSECURE)).secure_boot is False
    with refused("event-log-mismatch", "sha256:7"):
        verify_tpm_quote(**quote, event_log=log_of(*SECURE))
    with refused("malformed-event-log"):
        verify_tpm_quote(**quote, event_log=b"")


def test_secure_boot_on_and_off():
    assert state_of(*SECURE) is True
    assert state_of(*INSECURE) is False


@pytest.mark.parametrize(
    ("firmware", "expected"),
    [
        (INSECURE, False),
        ([event(7, UNUSED, OFF), event(7, UNUSED, END)], None),
        ([event(7, ACTION, b"x", measured=OFF), event(7, ACTION, b"y", measured=END)], None),
        ([event(7, ACTION, END)], None),
    ],
    ids=["left as it was", "retyped", "retyped and rewritten", "only a retyped separator"],
)
def test_appended_events_do_not_turn_it_on_go_attestation_event_log_disclosure(firmware, expected):
    assert state_of(*firmware, *SECURE) is expected


@pytest.mark.parametrize(
    "events",
    [
        [event(7, VARIABLE, ON, measured=OFF), SECURE[1]],
        [event(7, NO_ACTION, ON), SECURE[1]],
        [event(6, VARIABLE, ON), SECURE[1]],
        [event(7, VARIABLE, secure_boot_variable(b"\1", guid="00" * 16)), SECURE[1]],
        [event(7, VARIABLE, secure_boot_variable(b"")), SECURE[1]],
        [event(7, VARIABLE, secure_boot_variable(b"\2")), SECURE[1]],
        [event(7, ACTION, b"UEFI Debug Mode"), *SECURE],
        [INSECURE[0], *SECURE],
        [SECURE[0], event(7, SEPARATOR, b"\1\0\0\0")],
        [SECURE[0]],
    ],
    ids=[
        "data that the digest does not cover",
        "never extended",
        "in another PCR",
        "another vendor's variable",
        "an absent variable",
        "an unknown value",
        "a debugger",
        "two readings",
        "a firmware error",
        "no separator",
    ],
)
def test_secure_boot_is_not_known_from(events):
    assert state_of(*events) is None


@pytest.mark.parametrize(
    "later", [OFF, secure_boot_variable(b""), b"UEFI Debug Mode"], ids=["off", "gone", "debugger"]
)
def test_what_firmware_measures_after_the_separator_cannot_be_disguised(later):
    assert state_of(*SECURE, event(7, ACTION, b"harmless"), event(7, VARIABLE, ON)) is True
    assert state_of(*SECURE, event(7, VARIABLE, later)) is None
    assert state_of(*SECURE, event(7, ACTION, b"harmless", measured=later)) is None


def test_an_unquoted_pcr_proves_nothing_go_attestation_cve_2022_0317():
    log = replay_event_log(log_of(FIRMWARE, *SECURE))
    assert log.check_against({"sha256": {0: log.pcrs["sha256"][0]}}) is None
    for quoted in ({"sha256": {16: bytes(32)}}, {"sha384": {7: bytes(48)}}, {}):
        with refused("event-log-mismatch", "none of the PCRs"):
            log.check_against(quoted)


def test_a_digest_in_an_unquoted_bank_covers_nothing():
    def both(kind, data, truly):
        digests = struct.pack("<H32sH48s", 0x0B, sha256(truly), 0x0C, hashlib.sha384(data).digest())
        return struct.pack("<III", 7, kind, 2) + digests + struct.pack("<I", len(data)) + data

    events = both(VARIABLE, ON, truly=OFF), both(SEPARATOR, END, truly=END)
    log = replay_event_log(log_of(*events, algorithms=[(0x0B, 32), (0x0C, 48)]))
    assert log.check_against({"sha384": log.pcrs["sha384"]}) is True
    assert log.check_against({"sha256": log.pcrs["sha256"]}) is None


@pytest.mark.parametrize("locality", [0, 3, 4])
def test_pcr_0_starts_from_the_locality(locality):
    declared = event(0, NO_ACTION, b"StartupLocality\0" + bytes([locality]))
    expected = sha256(locality.to_bytes(32) + sha256(b"version"))
    assert replay_event_log(log_of(declared, FIRMWARE)).pcrs == {"sha256": {0: expected}}


def test_exit_events_that_firmware_left_out_are_made_up_for():
    exits = [b"Exit Boot Services Invocation", b"Exit Boot Services Returned with Success"]
    logged = [*SECURE, event(5, SEPARATOR, END)]
    whole = replay_event_log(log_of(*logged, *[event(5, ACTION, text) for text in exits]))
    assert replay_event_log(log_of(*logged)).check_against(whole.pcrs) is True


@pytest.mark.parametrize("padding", [b"\0", b"\xff"])
def test_padding_after_a_log_is_ignored(padding):
    log = log_of(*SECURE)
    assert replay_event_log(log + padding * 999) == replay_event_log(log)


@pytest.mark.parametrize(
    ("log", "why"),
    [
        (bytes(64), "nothing but padding"),
        (log_of(FIRMWARE)[:-1], "cut short"),
        (log_of(event(24, ACTION, b"x")), "PCR 24"),
        (log_of(FIRMWARE, algorithms=[(0x0C, 48)]), "undeclared algorithm"),
        (log_of(FIRMWARE, algorithms=[(0x0B, 31)]), "wrong size"),
        (log_of(algorithms=[]), "declares 0"),
        (log_of(event(0, NO_ACTION, b"StartupLocality\0\2")), "locality"),
        (log_of(*[FIRMWARE] * MAX_EVENTS), "10,000 events"),
        (log_of(event(0, 8, b"x" * MAX_EVENT_LOG_BYTES)), "limit of 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_log_says_why(log, why):
    with refused("malformed-event-log", why):
        replay_event_log(log)


def test_no_damage_turns_secure_boot_on_or_crashes():
    log = log_of(FIRMWARE, *INSECURE, *SECURE)
    truth = replay_event_log(log).pcrs
    outcomes = set()
    for damaged in mutations(3, log, 4000):
        try:
            outcomes.add(replay_event_log(damaged).check_against(truth))
        except Refused as refusal:
            outcomes.add(refusal.code)
    assert outcomes == {False, None, "event-log-mismatch", "malformed-event-log"}
