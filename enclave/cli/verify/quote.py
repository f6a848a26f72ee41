"""`enclave verify quote`: judge an SGX or TDX quote offline."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from attest.base.files import read_limited
from attest.base.inputs import decode_binary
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
from enclave.cli.verify.common import (
    accepted_tcb,
    add_trust_options,
    parse_time,
    read_root,
    tcb_remedy,
    unreadable_is_bad_input,
)

MAX_FILE_BYTES = 16 * MAX_QUOTE_BYTES  # room for spaced-out hex in UTF-16


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the quote, its collateral, and what to trust."""
    parser.add_argument("quote", type=Path, metavar="FILE", help="raw, hex or base64")
    parser.add_argument(
        "--collateral", type=Path, metavar="FILE", help="a collateral.json, or a broker's export"
    )
    parser.add_argument("--at", metavar="ISO", help="judge as of this time (default: now)")
    add_trust_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the verdict, with the quote's fields even if it is refused."""
    at = parse_time(arguments.at)
    accepted = accepted_tcb(arguments)
    root = read_root(arguments.root) if arguments.root else INTEL_ROOT
    raw = decode_binary(read_limited(arguments.quote, MAX_FILE_BYTES, "the quote"), "the quote")
    with unreadable_is_bad_input():
        claimed = parse_quote(raw)

    outcome: VerifiedQuote | Problem
    try:
        collateral = _collateral(arguments.collateral, claimed, root)
        outcome = verify_quote(raw, collateral, at=at, root=root, accept_tcb=accepted)
    except Problem as problem:
        outcome = problem

    authentic = isinstance(outcome, VerifiedQuote | TcbRefused)
    verdict = _verdict(outcome, accepted, simulated=root != INTEL_ROOT)
    fields = _fields(claimed, outcome)
    if arguments.json:
        labels = {"verified": authentic, "simulated": root != INTEL_ROOT, "at": at.isoformat()}
        show_json(verdict | labels | fields)
    else:
        _describe(verdict, fields, authentic=authentic, simulated=root != INTEL_ROOT)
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


def _verdict(
    outcome: VerifiedQuote | Problem, accepted: Sequence[str], *, simulated: bool
) -> dict[str, object]:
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


def _fields(claimed: UnverifiedQuote, outcome: VerifiedQuote | Problem) -> dict[str, object]:
    fields = {name: getattr(claimed, name) for name in Report.__struct_fields__}
    fields |= dict.fromkeys(["fmspc", "ppid", "tcb_status", "advisory_ids"])
    fields |= {"report_data": claimed.report_data.hex(), "quote_version": claimed.version}
    with suppress(Refused):  # a quote need not carry a PCK certificate
        fields |= {"fmspc": claimed.fmspc, "ppid": claimed.ppid}
    if isinstance(outcome, VerifiedQuote | TcbRefused):
        fields |= {"tcb_status": outcome.tcb_status, "advisory_ids": outcome.advisory_ids}
    return fields


def _describe(
    verdict: dict[str, object], fields: dict[str, object], *, authentic: bool, simulated: bool
) -> None:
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
