"""`enclave unseal`, for a checkpoint."""

import argparse
import asyncio
from typing import NamedTuple

import msgspec

from attest.broker.store.states import State
from attest.errors import BadInput, Problem
from enclave.base.home import state_folder
from enclave.cli.broker.common import connect, when
from enclave.cli.output import say, show, show_json
from enclave.owner.checkpoints import chosen, require_signed, statement_in, unseal_checkpoint
from enclave.owner.keys import OwnerKey
from enclave.owner.opening import UNVERIFIED
from enclave.owner.receipt_text import counted


class History(NamedTuple):
    """A job's checkpoints, and whether a broker vouches for them."""

    state: State
    verified: bool = True
    simulated: bool = False


def history_of(arguments: argparse.Namespace, job: str) -> History:
    """As the broker has it. With --dev or --unverified, the host's folder may say instead."""
    if not arguments.dev:
        try:
            return asyncio.run(_from_broker(arguments, job))
        except Problem:
            if not arguments.unverified:
                raise
    if not (found := statement_in(arguments.source, job)):
        raise BadInput(f"{arguments.source} holds no checkpoint of {job}.")
    statement, signed = found
    if arguments.dev:
        from enclave.dev.home import DevelopmentHome

        require_signed(statement, DevelopmentHome(state_folder()).identity())
    state = State(id=signed.state, holder=signed.job, history=[signed.head] if signed.head else [])
    return History(state, verified=arguments.dev, simulated=arguments.dev)


async def _from_broker(arguments: argparse.Namespace, job: str) -> History:
    async with connect(arguments) as admin:
        return History(await admin.state(job), simulated=(await admin.identify()).simulated)


def open_checkpoint(arguments: argparse.Namespace, key: OwnerKey, history: History) -> None:
    """Open the checkpoint that --checkpoint names, or else the current one, and say so."""
    (state, verified, simulated), typed = history, arguments.checkpoint
    if typed not in (None, "last") and not (typed.isdecimal() and len(typed) < 19):
        raise BadInput("--checkpoint takes a number, or `last`.", "See `broker state show`.")
    head = chosen(state, None if typed in (None, "last") else int(typed))
    opened = unseal_checkpoint(
        arguments.source, state.id, head, key, arguments.output, arguments.path, verified=verified
    )
    if state.suspended:
        say("enclave: warning: the broker was restored, so there may be later checkpoints.")
    if arguments.json:
        about = {"state": state.id, "number": head.number, "time": head.time, "final": head.final}
        facts = {"verified": verified, "simulated": simulated, "checkpoint": about}
        verdict = {"ok": True} if verified else {"ok": False, "code": "unverified"}
        show_json({**verdict, **msgspec.to_builtins(opened), **facts})
        return
    files, made = counted(opened.files, "file"), when(head.time)
    text = f"Unsealed {files} into {arguments.output}: checkpoint {head.number}, of {made}."
    show(text if verified else f"UNVERIFIED: {text} {UNVERIFIED}")
    if not head.final:
        say("enclave: warning: its agent was running, so its files are as after a power cut.")
    for line in opened.left_out:
        say("enclave: warning: left out: " + line.replace("\n", "\\n"))
    if simulated:
        say("enclave: SIMULATED: the host of this run could read everything.")
