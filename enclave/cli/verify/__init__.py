"""`enclave verify`: a subcommand for each kind of evidence."""

import argparse

from enclave.cli.subcommands import commands_in


def configure(parser: argparse.ArgumentParser) -> None:
    """Add every subcommand."""
    kinds = parser.add_subparsers(metavar="KIND", required=True)
    for command in commands_in(__name__, ("receipt", "service", "quote", "vm", "tpm")):
        kind = command.add_parser(kinds)
        command.add_options(kind)
        kind.add_argument("--json", action="store_true", help="print one JSON object")
        kind.set_defaults(verify=command.function)


def run(arguments: argparse.Namespace) -> int:
    """Judge the evidence, and return the exit code. Refused may be raised instead."""
    return arguments.verify(arguments) or 0
