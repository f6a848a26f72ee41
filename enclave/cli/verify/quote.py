"""`enclave verify quote`: judge an SGX or TDX quote offline."""

import argparse
from contextlib import suppress

from attest.errors import BadInput, Problem, Refused
from attest.sgx import (
    INTEL_ROOT,
    MAX_QUOTE_BYTES,
    Report,
    TcbRefused,
    UnverifiedQuote,
    VerifiedQuote,
    parse_quote,
    verify_quote,
)
from attest.tdx import replay_ccel
from enclave.cli.subcommands import command, file_option
from enclave.cli.verify.common import (
    accept_tcb_option,
    accepted_tcb,
    at_option,
    parse_time,
    read_binary,
    read_intel_collateral,
    read_root,
    root_option,
    unreadable_is_bad_input,
)
from enclave.cli.verify.verdict import Verdict

MAX_FILE_BYTES = 16 * MAX_QUOTE_BYTES  # room for spaced-out hex in UTF-16

_Outcome = VerifiedQuote | Problem
_Fields = dict[str, object]


@command("quote", "an SGX or TDX quote, against Intel's collateral")
@file_option("quote", "raw, hex or base64")
@file_option("--collateral", "a collateral.json, or a broker's export")
@file_option("--eventlog", "a trust domain's CCEL, which must replay to the quote's RTMRs")
@at_option
@accept_tcb_option
@root_option
def _quote(arguments: argparse.Namespace) -> int:
    """Print the verdict, with the quote's fields even if it is refused."""
    at = parse_time(arguments.at)
    accepted = accepted_tcb(arguments)
    root = read_root(arguments.root) if arguments.root else INTEL_ROOT
    raw = read_binary(arguments.quote, "the quote", MAX_FILE_BYTES)
    with unreadable_is_bad_input():
        claimed = parse_quote(raw)
        log = arguments.eventlog and replay_ccel(read_binary(arguments.eventlog, "the event log"))
    if log and not claimed.rtmrs:
        raise BadInput("An SGX quote has no event log.", "Leave --eventlog out.")

    outcome: _Outcome
    try:
        if log and claimed.rtmrs:
            log.check_against(claimed.rtmrs)
        collateral = read_intel_collateral(arguments.collateral, claimed, root)
        outcome = verify_quote(raw, collateral, at=at, root=root, accept_tcb=accepted)
    except Problem as problem:
        outcome = problem

    verdict = Verdict("quote", "Intel", root != INTEL_ROOT, at, _fields(claimed, outcome))
    if isinstance(outcome, Problem):
        return verdict.refuse(arguments, outcome, accepted)
    return verdict.accept(arguments, "The event log replays to its RTMRs." if log else "")


def _fields(claimed: UnverifiedQuote, outcome: _Outcome) -> _Fields:
    fields = {name: getattr(claimed, name) for name in Report.__struct_fields__}
    fields |= dict.fromkeys(["fmspc", "ppid", "tcb_status", "advisory_ids"])
    fields |= {"report_data": claimed.report_data.hex(), "quote_version": claimed.version}
    with suppress(Refused):  # a quote need not carry a PCK certificate
        fields |= {"fmspc": claimed.fmspc, "ppid": claimed.ppid}
    if isinstance(outcome, VerifiedQuote | TcbRefused):
        fields |= {"tcb_status": outcome.tcb_status, "advisory_ids": outcome.advisory_ids}
    return fields
