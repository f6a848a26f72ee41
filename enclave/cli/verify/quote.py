"""`enclave verify quote`: judge an SGX or TDX quote offline."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from attest.base.files import read_limited
from attest.collateral import MAX_ARCHIVE_BYTES, read_archive
from attest.errors import BadInput, Problem, Refused
from attest.sgx import (
    INTEL_ROOT,
    MAX_QUOTE_BYTES,
    Collateral,
    Report,
    TcbRefused,
    UnverifiedQuote,
    VerifiedQuote,
    parse_quote,
    verify_quote,
)
from attest.sgx.endorsements import authenticate
from enclave.cli.main import REFUSED, UNUSABLE_INPUT
from enclave.cli.output import say, show, show_json
from enclave.cli.subcommands import command, file_option
from enclave.cli.verify.common import (
    accept_tcb_option,
    accepted_tcb,
    at_option,
    parse_time,
    read_binary,
    read_root,
    root_option,
    tcb_remedy,
    unreadable_is_bad_input,
)

MAX_FILE_BYTES = 16 * MAX_QUOTE_BYTES  # room for spaced-out hex in UTF-16

_Outcome = VerifiedQuote | Problem
_Fields = dict[str, object]


@command("quote", "an SGX or TDX quote, against Intel's collateral")
@file_option("quote", "raw, hex or base64")
@file_option("--collateral", "a collateral.json, or a broker's export")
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

    outcome: _Outcome
    try:
        collateral = _collateral(arguments.collateral, claimed, root)
        outcome = verify_quote(raw, collateral, at=at, root=root, accept_tcb=accepted)
    except Problem as problem:
        outcome = problem

    authentic, simulated = isinstance(outcome, VerifiedQuote | TcbRefused), root != INTEL_ROOT
    verdict = _verdict(outcome, accepted, simulated)
    fields = _fields(claimed, outcome)
    if arguments.json:
        labels = {"verified": authentic, "simulated": simulated, "at": at.isoformat()}
        show_json(verdict | labels | fields)
    else:
        _describe(verdict, fields, authentic, simulated)
    if isinstance(outcome, Problem):
        return REFUSED if isinstance(outcome, Refused) else UNUSABLE_INPUT
    return 0


def _collateral(path: Path | None, claimed: UnverifiedQuote, root: bytes) -> Collateral:
    if path is None:
        raise BadInput("Nothing can be verified without collateral.", "Add --collateral FILE.")
    choices = read_archive(read_limited(path, MAX_ARCHIVE_BYTES, "the collateral"))
    if len(choices) == 1:
        return choices[0]
    for collateral in choices:
        if authenticate(collateral, root).family == claimed.family:
            return collateral
    raise Refused("no-collateral", f"{path} has no collateral for {claimed.family}.")


def _verdict(outcome: _Outcome, accepted: Sequence[str], simulated: bool) -> _Fields:
    if isinstance(outcome, VerifiedQuote):
        under = "a SIMULATED root, not Intel's" if simulated else "Intel's root"
        return {"ok": True, "reason": f"The quote is authentic under {under}."}
    verdict = {"ok": False, "reason": outcome.cause, "remedy": outcome.remedy}
    if not isinstance(outcome, Refused):
        return verdict
    if isinstance(outcome, TcbRefused):
        verdict["remedy"] = tcb_remedy(outcome, accepted)
    elif outcome.code == "collateral-expired":
        verdict["remedy"] = f"{outcome.remedy} To judge an old quote as of its day, pass --at."
    return verdict | {"code": outcome.code}


def _fields(claimed: UnverifiedQuote, outcome: _Outcome) -> _Fields:
    fields = {name: getattr(claimed, name) for name in Report.__struct_fields__}
    fields |= dict.fromkeys(["fmspc", "ppid", "tcb_status", "advisory_ids"])
    fields |= {"report_data": claimed.report_data.hex(), "quote_version": claimed.version}
    with suppress(Refused):  # a quote need not carry a PCK certificate
        fields |= {"fmspc": claimed.fmspc, "ppid": claimed.ppid}
    if isinstance(outcome, VerifiedQuote | TcbRefused):
        fields |= {"tcb_status": outcome.tcb_status, "advisory_ids": outcome.advisory_ids}
    return fields


def _describe(verdict: _Fields, fields: _Fields, authentic: bool, simulated: bool) -> None:
    if verdict["ok"]:
        show(f"OK. {verdict['reason']}")
    else:
        refused = "refused: " if "code" in verdict else ""
        say(f"enclave: {refused}{verdict['reason']}\n{verdict['remedy']}".strip())
        show("Authentic, but not accepted:" if authentic else "UNVERIFIED. The quote only claims:")
    for name, value in fields.items():
        if isinstance(value, tuple):
            value = f"\n{'':17}".join(value) or "none"
        if value is not None:
            show(f"  {name:<15}{str(value).lower() if isinstance(value, bool) else value}")
    if simulated:
        show("SIMULATED: the root given is not Intel's, so this says nothing about any hardware.")
