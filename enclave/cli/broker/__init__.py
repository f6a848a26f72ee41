"""`enclave broker`: set up and operate the owner's key service."""

import argparse
import asyncio
import importlib

from enclave.cli.broker.common import Commands

# The modules that register commands, in the order of the help.
_MODULES = (
    *("lifecycle", "secrets", "allow", "policy", "hosts", "platforms", "jobs", "leases"),
    *("budgets", "collateral", "warnings", "audit", "access"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add every subcommand."""
    commands = Commands(parser)
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}").register(commands)
    # So that they may also come before the command's name.
    for option in ("--dir", "--admin", "--credential"):
        parser.add_argument(option, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    """Run the subcommand that was chosen, and return its exit code."""
    code: int | None = asyncio.run(arguments.command(arguments))
    return code or 0
