"""`enclave verify`: each kind of evidence is a module here, with `configure` and `run`."""

import argparse
import importlib

KINDS = {
    "receipt": "a run's receipt, against its broker, bundle, inputs and outputs",
    "quote": "an SGX or TDX quote, against Intel's collateral",
    "tpm": "a TPM quote, against its key, nonce and PCR values",
    "eventlog": "replay a firmware event log into PCR values",
    "ek": "a TPM's endorsement certificate, against its vendor's roots",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add a subcommand for each kind of evidence."""
    kinds = parser.add_subparsers(metavar="KIND", required=True)
    for name, summary in KINDS.items():
        module = importlib.import_module(f"{__name__}.{name}")
        kind = kinds.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.configure(kind)
        kind.add_argument("--json", action="store_true", help="print one JSON object")
        kind.set_defaults(verify=module.run)


def run(arguments: argparse.Namespace) -> int:
    """Judge the evidence, and return the exit code."""
    code: int = arguments.verify(arguments)
    return code
