"""platforms list, confirm and remove."""

from attest.broker.admin import Admin
from attest.broker.admin.platforms import PlatformStatus
from enclave.cli.broker.common import Arguments, Commands, report, when
from enclave.cli.output import table


def register(commands: Commands) -> None:
    """Add the commands to `enclave broker`."""
    platforms = commands.group("platforms", "confirm the SGX platforms that may get secrets")
    platforms.add("list", "show which are confirmed, and which wait", _list)
    parser = platforms.add("confirm", "admit platforms that you know to be yours", _confirm)
    parser.add_argument("ppids", nargs="+", metavar="PPID")
    parser.add_argument("--why", default="", metavar="TEXT", help="a remark to keep with them")
    parser = platforms.add("remove", "take a confirmation back", _remove)
    parser.add_argument("ppids", nargs="+", metavar="PPID")


async def _list(arguments: Arguments, admin: Admin) -> None:
    platforms, simulated = await admin.platforms(), (await admin.identify()).simulated
    rows = [
        (each.ppid, each.state, _quoted(each), ", ".join(each.claimed_by), each.why)
        for each in platforms
    ]
    heads = ["ppid", "state", "quoted by", "claimed by", "why"]
    lines = [table(heads, rows, "No platform is known.")]
    if simulated:
        lines.append("SIMULATED: this broker admits them all. One for hardware would not.")
    elif any(each.state in ("waiting", "claimed") for each in platforms):
        lines.append(
            "Check a PPID against your own record of the machine, "
            "then run: enclave broker platforms confirm PPID"
        )
    report(arguments, "\n".join(lines), platforms=platforms, simulated=simulated)


def _quoted(platform: PlatformStatus) -> str:
    if (quoted := platform.quoted) is None:
        return ""
    return f"{quoted.agent} on {quoted.host or 'no enrolled host'}, {when(quoted.seen)}"


async def _confirm(arguments: Arguments, admin: Admin) -> None:
    await admin.confirm_platforms(arguments.ppids, arguments.why)
    report(arguments, f"Confirmed {', '.join(arguments.ppids)}.")


async def _remove(arguments: Arguments, admin: Admin) -> None:
    await admin.remove_platforms(arguments.ppids)
    report(arguments, f"Removed {', '.join(arguments.ppids)}.")
