"""`enclave broker`: set up and operate the owner's key service."""

import argparse
import asyncio

from enclave.cli.broker import (
    access,
    allow,
    audit,
    budgets,
    collateral,
    hosts,
    jobs,
    leases,
    lifecycle,
    platforms,
    policy,
    secrets,
    warnings,
)


def configure(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    groups = (
        *(lifecycle, secrets, allow, policy, hosts, platforms, jobs, leases),
        *(budgets, collateral, warnings, audit, access),
    )
    for group in groups:
        group.register(commands)
    # So that they may also come before the command's name.
    parser.add_argument("--dir", help=argparse.SUPPRESS)
    parser.add_argument("--admin", help=argparse.SUPPRESS)
    parser.add_argument("--credential", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    code: int | None = asyncio.run(arguments.command(arguments))
    return code or 0
