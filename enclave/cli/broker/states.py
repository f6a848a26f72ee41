"""state show and restore; and `--after`, by which a job or an order names its predecessor."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from attest.broker.admin import Admin
from attest.broker.store.states import State
from attest.errors import BadInput
from enclave.cli.broker.common import Arguments, report, when
from enclave.cli.output import say, table
from enclave.cli.subcommands import command, option


@command("state show", "list the checkpoints that are kept for a job or an order")
@option("id", "ID")
async def _show(arguments: Arguments, admin: Admin) -> None:
    _report(arguments, await admin.state(arguments.id))


@command("state restore", "end the run, and say from which checkpoint the next one goes on")
@option("id", "ID", "its job's or its order's")
@option("--checkpoint", "N", "one that `state show` lists (default: the current one)", type=int)
@option("--from", "DIR", "the host's folder: take its last one", type=Path, dest="source")
@option("--key", "FILE", "your age key, as for `enclave seal`", type=Path)
async def _restore(arguments: Arguments, admin: Admin) -> None:
    from enclave.cli.seal import owner_key
    from enclave.owner.checkpoints import chosen, key_of, require_signed, statement_in

    state, statement = await admin.state(arguments.id), None
    head = state.head if arguments.checkpoint is None else chosen(state, arguments.checkpoint)
    if arguments.source:
        if arguments.checkpoint is not None:
            raise BadInput("--from takes the host's last checkpoint.", "Leave out --checkpoint.")
        if not (found := statement_in(arguments.source, state.id)):
            cause = f"{arguments.source} holds no checkpoint of this state."
            raise BadInput(cause, f"Name the folder that has {state.id}.state.")
        statement, head = found[0], found[1].head
        require_signed(statement, await admin.identify())
    key = key_of(head, owner_key(arguments.key, create=False)) if head else None
    await admin.restore_state(arguments.id, head.name if head else "", key, statement)
    _report(arguments, await admin.state(arguments.id))


def _report(arguments: Arguments, state: State) -> None:
    rows = [
        (
            f"{each.number}{', current' if each is state.head else ''}",
            when(each.time),
            "at the end" if each.final else "while running",
            each.lease,
        )
        for each in state.history
    ]
    lines = [
        f"State {state.id}, written by {state.holder}.",
        *([f"{state.successor} takes it over when it begins."] if state.successor else []),
        *(["It is suspended until `enclave broker state restore`."] if state.suspended else []),
        *([f"Its checkpoints have been {failing(state)}."] if state.failing else []),
        table(["checkpoint", "committed", "made", "lease"], rows, "No checkpoints."),
    ]
    report(arguments, "\n".join(lines), state=state)


def failing(state: State) -> str:
    """Since when and why its checkpoints fail, or "" if they do not."""
    if not state.failing:
        return ""
    return f"FAILING since {when(state.failing.since)} ({state.failing.code}): see the host's log"


async def predecessor(arguments: Arguments, admin: Admin) -> Callable[[str], Awaitable[None]]:
    """Check `--after`, and return what gives that state to the job or order that is then made."""
    if arguments.after is None:
        return _nothing
    from enclave.cli.seal import owner_key
    from enclave.owner.checkpoints import key_of

    after = arguments.after.strip().lower()
    if not arguments.output:
        raise BadInput("--after needs the folders that go on.", "Add --output PATH for each.")
    if not (head := (await admin.state(after)).head):
        raise BadInput(
            f"{after} has no checkpoint.",
            f"If it left an output, go on from that with --input PATH=FILE --from-job {after}.",
        )
    key = key_of(head, owner_key(arguments.key, create=False))

    async def hand_over(new: str) -> None:
        # If this fails, the new id is never printed, so no host can run it.
        await admin.continue_state(new, after, head.name, key)
        made = "at its run's end" if head.final else "before its run ended: later writes are lost"
        say(f"enclave: it goes on from checkpoint {head.number} of {when(head.time)}, made {made}.")

    return hand_over


async def _nothing(_: str) -> None:
    pass
