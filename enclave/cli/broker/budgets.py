"""`budgets`: what relayed secrets have spent."""

from collections.abc import Iterator

from attest.base.net.relayed import period_text
from attest.broker.admin import Admin
from attest.broker.admin.budgets import Spending
from attest.errors import BadInput
from enclave.cli.broker.common import Arguments, report, when
from enclave.cli.output import table
from enclave.cli.subcommands import command, one_of, option

_HEADS = ("secret", "requests", "bytes", "tokens", "period", "job or measurement")


@command("budgets", "show or reset what relayed secrets have spent")
@option("--reset", "AGENT/NAME", "start this secret's budgets afresh")
@one_of(
    option("--measurement", "HEX", "with --reset, only this code's"),
    option("--job", "ID", "with --reset, only this job's"),
)
async def _budgets(arguments: Arguments, admin: Admin) -> None:
    holder = arguments.measurement if arguments.job is None else arguments.job
    if arguments.reset is not None:
        agent, slash, name = arguments.reset.partition("/")
        if not slash:
            raise BadInput("--reset takes AGENT/NAME.", "See `enclave broker budgets`.")
        count = await admin.reset_budget(agent, name, holder)
        return report(arguments, f"Reset {count} budget(s) of {agent}/{name}.", reset=count)
    if holder is not None:
        raise BadInput("--measurement and --job go with --reset.", "Add --reset AGENT/NAME.")
    budgets = await admin.budgets()
    cells = [_cells(each) for each in budgets]
    heads = [head for head in _HEADS if any(row[head] for row in cells)]
    shown = table(heads, ([row[head] for head in heads] for row in cells), "Nothing is spent.")
    head, *rows = shown.split("\n")
    lines = [head]
    for row, each in zip(rows, budgets, strict=True):
        lines += [row, *(f"  {detail}" for detail in _details(each))]
    return report(arguments, "\n".join(lines), budgets=budgets)


def _cells(each: Spending) -> dict[str, str]:
    renews = f", until {when(each.renews)}" if each.renews else ""
    values = (
        f"{each.agent}/{each.name}",
        _share(each.requests, each.max_requests),
        _share(each.bytes, each.max_bytes),
        _share(each.tokens, each.max_tokens) if each.tokens or each.max_tokens is not None else "",
        f"{period_text(each.per)}{renews}" if each.per else "",
        each.holder,
    )
    return dict(zip(_HEADS, values, strict=True))


def _details(each: Spending) -> Iterator[str]:
    for model, use in each.models.items():
        reserved = f", {use.unreported_tokens:,} unreported" if use.unreported_tokens else ""
        tokens = f"{use.input_tokens:,} tokens in, {use.output_tokens:,} out{reserved}"
        yield f"model {model}: {use.calls:,} call(s), {tokens}"
    for tool, calls in each.tools.items():
        yield f"tool {tool}: {calls:,} call(s)"
    for verb, counts in ("approved", each.approved), ("denied", each.denied):
        for actor, calls in counts.items():
            yield f"{verb} by {actor}: {calls:,} call(s)"
    if each.expired:
        yield f"not approved and made in time: {each.expired:,} call(s)"


def _share(spent: int, limit: int | None) -> str:
    return f"{spent:,}" if limit is None else f"{spent:,} of {limit:,}"
