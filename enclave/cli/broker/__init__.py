"""`enclave broker`: set up and operate the owner's key service.

A command whose function takes `admin` is given the broker, from its folder or over its admin
listener. Any other works only on the broker's own machine.
"""

import argparse
import asyncio
import inspect
from typing import Any

from attest.broker.admin import Admin
from attest.errors import BadInput
from enclave.base.home import state_folder
from enclave.cli.broker.common import connect
from enclave.cli.options import chosen_proxy
from enclave.cli.subcommands import commands_in

# The modules that declare commands, in the order of the help.
_MODULES = (
    *("lifecycle", "secrets", "allow", "policy", "hosts", "jobs", "orders", "states", "leases"),
    *("budgets", "approvals", "collateral", "audit", "access", "clients"),
)
_GROUPS = {
    "secret": "keep agents' secrets",
    "policy": "read, replace and try out the policy",
    "hosts": "manage enrolled hosts and trusted TPM vendors",
    "platforms": "confirm the SGX platforms that may get secrets",
    "job": "order single runs",
    "order": "let a host restart a service, with standing orders",
    "state": "see and restore the checkpoints of sealed folders",
    "collateral": "manage Intel's revocation lists and TCB info",
    "credential": "manage who may use the admin listener",
    "client": "manage the callers of services that are no agents",
    "rotate": "replace a key",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add every subcommand."""
    groups = {"": parser.add_subparsers(metavar="COMMAND", required=True)}
    for command in commands_in(__name__, _MODULES):
        if (name := command.name.rpartition(" ")[0]) not in groups:
            about = _GROUPS[name]
            group = groups[""].add_parser(name, help=about, description=about, allow_abbrev=False)
            groups[name] = group.add_subparsers(metavar="COMMAND", required=True)
        own = command.add_parser(groups[name])
        takes_admin = "admin" in inspect.signature(command.function).parameters
        own.set_defaults(command=command.function, takes_admin=takes_admin)
        own.add_argument("--json", action="store_true", help="print one JSON object")
        where = own.add_argument_group("which broker", argument_default=argparse.SUPPRESS)
        where.add_argument("--dir", help="its folder (default: broker, under ENCLAVE_HOME)")
        if takes_admin:
            where.add_argument(
                "--admin", metavar="URL", help="its admin listener, in place of --dir"
            )
            where.add_argument("--credential", metavar="FILE", help="the credential for --admin")
        command.add_options(own)
    # So that they may also come before the command's name.
    for option in ("--dir", "--admin", "--credential"):
        parser.add_argument(option, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    """Run the subcommand that was chosen, and return its exit code."""
    running = _connected(arguments) if arguments.takes_admin else arguments.command(arguments)
    return asyncio.run(running) or 0


async def _connected(arguments: argparse.Namespace) -> Any:
    if getattr(arguments, "dev", False):
        return await arguments.command(arguments, await _development_brokers(arguments))
    proxy = chosen_proxy(arguments) if "proxy" in arguments else None
    async with connect(arguments, proxy) as admin:
        return await arguments.command(arguments, admin)


async def _development_brokers(arguments: argparse.Namespace) -> Admin:
    from enclave.dev.approvals import running_brokers
    from enclave.dev.home import DevelopmentHome

    if {arguments.dir, arguments.admin, arguments.credential} != {None}:
        raise BadInput("--dev names the broker.", "Leave out --dir, --admin and --credential.")
    return await running_brokers(DevelopmentHome(state_folder()).running)
