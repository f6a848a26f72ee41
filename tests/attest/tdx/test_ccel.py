"""Event logs and registers of real trust domains."""

import json
import struct
from contextlib import suppress
from random import Random

import pytest

from attest.errors import Refused
from attest.tdx import is_ccel, replay_ccel
from attest.tdx.launch import rtmr1, rtmr2
from attest.tpm import MAX_EVENT_LOG_BYTES, replay_event_log
from tests.attest.sgx.support import mutated, refusal
from tests.attest.snp.support import Case, cases_in, signed_quote, verify


@pytest.fixture
def log(vectors):
    case = Case(vectors / "ccel" / "ovmf-trustee")
    return case.read("ccel.bin")[: case.expected["log_length"]]


def test_every_real_ccel_gives_its_expected_result(vectors, capsys):
    for case in cases_in(vectors / "ccel"):
        code, shown = verify(capsys, "eventlog", case.folder / "ccel.bin")
        expected = case.expected
        assert (code, shown["rtmrs"], shown["events"]) == (0, expected["rtmrs"], expected["events"])
        if case.has("quote.bin"):
            log, quote = replay_ccel(case.read("ccel.bin")), signed_quote(case.read("quote.bin"))
            if expected["verdict"] == "accept":
                log.check_against(quote.rtmrs)
            else:
                wrong = ", ".join(f"RTMR{index}" for index in expected["mismatched_rtmrs"])
                assert refusal(log.check_against, quote.rtmrs).cause.endswith(f"of {wrong}.")


def test_the_command_holds_a_log_against_a_verified_quote(vectors, capsys):
    case, other = Case(vectors / "ccel" / "quote-gcp-cos-113"), vectors / "ccel" / "gcp-trustee"
    dcap = Case(vectors / "dcap" / "tdx-00806f050000-uptodate-go-tdx-guest")
    words = ["quote", case.folder / "quote.bin", *dcap.options(collateral="collateral.json")]
    words += ["--accept-tcb", "any", "--eventlog"]
    code, shown = verify(capsys, *words, case.folder / "ccel.bin")
    assert (code, "event log replays" in shown["reason"]) == (0, True), shown
    code, shown = verify(capsys, *words, other / "ccel.bin")
    assert (code, shown["code"]) == (1, "event-log-mismatch")


def test_no_tpms_log_passes_for_a_ccel(vectors):
    for case in cases_in(vectors / "eventlog"):
        assert not is_ccel(replay_event_log(case.read("eventlog.bin"))), case.name
        assert refusal(replay_ccel, case.read("eventlog.bin")).code == "malformed-event-log"


@pytest.mark.parametrize("padding", [b"\0" * 99, b"\xff" * 99, b"\xff" * 9 + b"\0" * 90])
@pytest.mark.parametrize("header_index", [b"\0", b"\1"])
def test_padding_and_the_headers_index_change_nothing(log, padding, header_index):
    assert replay_ccel(header_index + log[1:] + padding).rtmrs == replay_ccel(log).rtmrs


def test_only_events_for_an_rtmr_are_extended(log):
    def with_event(index, kind):
        return log + struct.pack("<IIIH48sI", index, kind, 1, 0x0C, b"\1" * 48, 0)

    before = replay_ccel(log).rtmrs
    assert replay_ccel(with_event(1, 3)).rtmrs == replay_ccel(with_event(0, 6)).rtmrs == before
    assert replay_ccel(with_event(4, 6)).rtmrs[3] != before[3]
    assert refusal(replay_ccel, with_event(5, 6)).code == "malformed-event-log"
    assert "limit" in refusal(replay_ccel, log + bytes(MAX_EVENT_LOG_BYTES)).cause


def test_no_mutation_crashes_the_replay_or_changes_a_digest_unseen(log):
    def digests(replayed):
        return [(event.pcr, event.digests) for event in replayed.events]

    random, honest, passed = Random(3), replay_ccel(log), 0
    for _ in range(400):
        with suppress(Refused):
            changed = replay_ccel(mutated(log, random))
            changed.check_against(honest.rtmrs)
            assert digests(changed) == digests(honest)
            passed += 1
    assert 0 < passed < 400


def test_rtmrs_one_and_two_are_computed_as_real_machines_do(vectors):
    cases = [case for case in cases_in(vectors / "launch") if "rtmr1" in case.expected]
    assert cases
    for case in cases:
        given, quote = json.loads(case.read("inputs.json")), signed_quote(case.read("quote.bin"))
        names = "kernel_authenticode", "cmdline_sha384", "initrd_sha384"
        kernel, command_line, initrd = (bytes.fromhex(given[name]) for name in names)
        computed = rtmr1(kernel).hex(), rtmr2(command_line, initrd).hex()
        assert computed == (case.expected["rtmr1"], case.expected["rtmr2"]) == quote.rtmrs[1:3]
        assert quote.mrtd == given["mrtd_by_page_order"][case.expected["mrtd_page_order"]]
