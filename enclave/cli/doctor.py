"""`enclave doctor`: check what this machine has for the jail, the TPM and each backend."""

import argparse

import msgspec

from enclave.backends import BACKENDS, get_backend
from enclave.cli.output import show, show_json
from enclave.host.tpm.checks import checks as tpm_checks
from enclave.jail.checks import checks as jail_checks

_ESSENTIAL = "The jail, which every run needs"


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the options of `enclave doctor`."""
    parser.epilog = "Exits with 0 if this machine can confine an agent, and 1 if it cannot."
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Print every check, and return 1 if the jail cannot be built."""
    groups = {_ESSENTIAL: jail_checks(), "TPM attestation": tpm_checks()}
    for name in BACKENDS:
        groups |= get_backend(name).checks()
    ok = all(check.ok for check in groups[_ESSENTIAL])
    if arguments.json:
        found = [check for group in groups.values() for check in group]
        show_json({"ok": ok, "checks": msgspec.to_builtins(found)})
    else:
        for title, group in groups.items():
            show(title)
            for check in group:
                show(f"  {'ok' if check.ok else 'NO'}  {check.name}: {check.detail}")
                if check.remedy:
                    show(f"      {check.remedy}")
    return 0 if ok else 1
