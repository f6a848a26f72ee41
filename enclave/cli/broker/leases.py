"""leases and revoke."""

import typing

from attest.broker.admin import Admin
from attest.broker.admin.leases import LeaseStatus
from attest.broker.store.revocations import RevocationKind
from attest.errors import BadInput
from enclave.cli.broker.common import Arguments, report, report_with_warnings, when
from enclave.cli.output import table
from enclave.cli.subcommands import command, flag, one_of, option


@command("leases", "show running agents, and the versions they hold")
@flag("--all", "also those that ended in the last hour")
async def _leases(arguments: Arguments, admin: Admin) -> None:
    leases = await admin.leases(ended=arguments.all)
    heads = ["lease", "agent", "state", "host", "renewed", "secrets", "measurement"]
    text = table(heads, map(_row, leases), "No leases.")
    await report_with_warnings(arguments, admin, text, leases=leases)


def _row(lease: LeaseStatus) -> tuple[object, ...]:
    held = ", ".join(
        f"{name} v{version}{' (old)' if name in lease.outdated else ''}"
        for name, version in lease.held.items()
    )
    renewed = when(lease.renewed)
    return lease.id, lease.agent, lease.state, lease.host, renewed, held, lease.measurement


@command("revoke", "stop running agents, and refuse new ones")
@one_of(
    option("--lease", "ID", "one run; the same code can start again"),
    option("--job", "ID", "a job's run; its code then needs a job to run"),
    option("--order", "ID", "a standing order's runs, as `order revoke` does"),
    option("--measurement", "HEX", "this code, anywhere"),
    option("--host", "NAME", "anything on this enrolled host"),
    option("--platform", "PPID", "anything on this SGX platform"),
    flag("--list", "show what is revoked"),
    required=True,
)
@option("--reason", None, "for the audit log, and shown to the host", default="")
@flag("--undo", "lift the revocation")
async def _revoke(arguments: Arguments, admin: Admin) -> None:
    if arguments.list:
        revocations = await admin.revocations()
        rows = [(each.kind, each.subject, when(each.created), each.reason) for each in revocations]
        text = table(["kind", "subject", "since", "reason"], rows, "Nothing is revoked.")
        report(arguments, text, revocations=revocations)
    elif arguments.lease is not None:
        if arguments.undo:
            raise BadInput("A revoked lease cannot come back.", "Start the agent again.")
        await admin.revoke_lease(arguments.lease, arguments.reason)
        report(arguments, "Revoked the lease.", leases=[arguments.lease])
    else:
        [kind] = [k for k in typing.get_args(RevocationKind) if getattr(arguments, k) is not None]
        subject = getattr(arguments, kind)
        if arguments.undo:
            await admin.unrevoke(kind, subject)
            report(arguments, f"The {kind} is no longer revoked.")
        else:
            ended = await admin.revoke(kind, subject, arguments.reason)
            report(arguments, f"Revoked the {kind}, ending {len(ended)} lease(s).", leases=ended)
