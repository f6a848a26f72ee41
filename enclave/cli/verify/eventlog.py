"""`enclave verify eventlog`: replay a firmware event log into the PCR values that it implies."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from attest.tpm import Pcrs, replay_event_log
from attest.tpm.pcr_files import pcrs_to_json
from enclave.cli.output import show, show_json
from enclave.cli.verify.common import read_binary, unreadable_is_bad_input

_SECURE_BOOT = {True: "on", False: "off", None: "not known"}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the log's file."""
    parser.add_argument("log", type=Path, metavar="FILE", help="raw, hex or base64")


def run(arguments: argparse.Namespace) -> int:
    """Print the PCR values that the log implies."""
    with unreadable_is_bad_input():
        log = replay_event_log(read_binary(arguments.log, "the event log"))
    reason = (
        f"Replayed {len(log.events)} events. A log proves nothing alone: "
        "`enclave verify tpm --eventlog` holds it against a quote."
    )
    details = {"events": len(log.events), "startup_locality": log.startup_locality}
    report(reason, log.pcrs, log.secure_boot, details, as_json=arguments.json)
    return 0


def report(
    reason: str,
    pcrs: Pcrs,
    secure_boot: bool | None,
    details: Mapping[str, object],
    *,
    as_json: bool,
) -> None:
    """Print a boot's state. `details` are for programs; `reason` tells people as much."""
    if as_json:
        state = {"secure_boot": secure_boot, "pcrs": pcrs_to_json(pcrs)}
        show_json({"ok": True, "reason": reason, **details, **state})
        return
    show(f"OK. {reason}\n  Secure Boot: {_SECURE_BOOT[secure_boot]}")
    for bank, values in pcrs.items():
        show(f"  {bank}:")
        for index, value in values.items():
            show(f"    {index:>2}: {value.hex()}")
