"""budgets."""

from attest.broker.admin import Admin
from attest.errors import BadInput
from enclave.cli.broker.common import Arguments, Commands, report
from enclave.cli.output import table


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    parser = commands.add("budgets", "show or reset what relayed secrets have spent", _budgets)
    parser.add_argument("--reset", metavar="AGENT/NAME", help="start this secret's budgets afresh")
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--measurement", metavar="HEX", help="with --reset, only this code's")
    whose.add_argument("--job", metavar="ID", help="with --reset, only this job's")


async def _budgets(arguments: Arguments, admin: Admin) -> None:
    if arguments.reset is not None:
        return await _reset(arguments, admin)
    if arguments.measurement is not None or arguments.job is not None:
        raise BadInput("--measurement and --job go with --reset.", "Add --reset AGENT/NAME.")
    budgets = await admin.budgets()
    rows = [
        (
            f"{each.agent}/{each.name}",
            _share(each.requests, each.max_requests),
            _share(each.bytes, each.max_bytes),
            each.holder,
        )
        for each in budgets
    ]
    heads = ["secret", "requests", "bytes", "job or measurement"]
    return report(arguments, table(heads, rows, "Nothing is spent."), budgets=budgets)


async def _reset(arguments: Arguments, admin: Admin) -> None:
    agent, slash, name = arguments.reset.partition("/")
    if not slash:
        raise BadInput("--reset takes AGENT/NAME.", "See `enclave broker budgets`.")
    holder = arguments.measurement if arguments.job is None else arguments.job
    count = await admin.reset_budget(agent, name, holder)
    report(arguments, f"Reset {count} budget(s) of {agent}/{name}.", reset=count)


def _share(spent: int, limit: int | None) -> str:
    return f"{spent:,}" if limit is None else f"{spent:,} of {limit:,}"
