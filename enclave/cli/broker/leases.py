"""leases and revoke."""

import typing

from attest.broker.admin import Admin
from attest.broker.admin.leases import LeaseStatus
from attest.broker.store.revocations import RevocationKind
from attest.errors import BadInput
from enclave.cli.broker.common import Arguments, Commands, report, when
from enclave.cli.broker.warnings import report_with_warnings
from enclave.cli.output import table


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    parser = commands.add("leases", "show running agents, and the versions they hold", _leases)
    parser.add_argument("--all", action="store_true", help="also those that ended in the last hour")

    parser = commands.add("revoke", "stop running agents, and refuse new ones", _revoke)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--lease", metavar="ID", help="one run; the same code can start again")
    what.add_argument("--job", metavar="ID", help="a job's run; its code then needs a job to run")
    what.add_argument("--measurement", metavar="HEX", help="this code, anywhere")
    what.add_argument("--host", metavar="NAME", help="anything on this enrolled host")
    what.add_argument("--platform", metavar="PPID", help="anything on this SGX platform")
    what.add_argument("--list", action="store_true", help="show what is revoked")
    parser.add_argument("--reason", default="", help="for the audit log, and shown to the host")
    parser.add_argument("--undo", action="store_true", help="lift the revocation")


async def _leases(arguments: Arguments, admin: Admin) -> None:
    leases = await admin.leases(ended=arguments.all)
    await report_with_warnings(arguments, admin, _table(leases), leases=leases)


def _table(leases: list[LeaseStatus]) -> str:
    heads = ["lease", "agent", "state", "host", "renewed", "secrets", "measurement"]
    rows = [
        (
            each.id,
            each.agent,
            each.state,
            each.host,
            when(each.renewed),
            _held(each),
            each.measurement,
        )
        for each in leases
    ]
    return table(heads, rows, "No leases.")


def _held(lease: LeaseStatus) -> str:
    return ", ".join(
        f"{name} v{version}{' (old)' if name in lease.outdated else ''}"
        for name, version in lease.held.items()
    )


async def _revoke(arguments: Arguments, admin: Admin) -> None:
    if arguments.list:
        await _list(arguments, admin)
    elif arguments.lease is not None:
        if arguments.undo:
            raise BadInput("A revoked lease cannot come back.", "Start the agent again.")
        await admin.revoke_lease(arguments.lease, arguments.reason)
        report(arguments, "Revoked the lease.", leases=[arguments.lease])
    else:
        [(kind, subject)] = [
            (kind, subject)
            for kind in typing.get_args(RevocationKind)
            if (subject := getattr(arguments, kind)) is not None
        ]
        if arguments.undo:
            await admin.unrevoke(kind, subject)
            report(arguments, f"The {kind} is no longer revoked.")
        else:
            ended = await admin.revoke(kind, subject, arguments.reason)
            report(arguments, f"Revoked the {kind}, ending {len(ended)} lease(s).", leases=ended)


async def _list(arguments: Arguments, admin: Admin) -> None:
    revocations = await admin.revocations()
    rows = [(each.kind, each.subject, when(each.created), each.reason) for each in revocations]
    text = table(["kind", "subject", "since", "reason"], rows, "Nothing is revoked.")
    report(arguments, text, revocations=revocations)
