"""approvals, approve, deny and webhook."""

import msgspec

from attest.broker.admin import Admin
from attest.broker.leases.webhook import Webhook
from attest.broker.store.approvals import Approval, HeldRequest
from attest.errors import BadInput, Refused
from enclave.cli.broker.common import Arguments, read_ca, read_credential, report, when
from enclave.cli.subcommands import command, file_option, flag, one_of, option

_LISTED_CHARACTERS = 4000  # a longer request is shown only when it is asked for by its id
_dev = flag("--dev", "ask the development brokers of this machine's running agents")
_reason = option("--reason", None, "for the audit log; the agent does not see it", default="")


@command("approvals", "show the calls that wait for you, exactly as they would be sent")
@option("id", "ID", "only this one, however long", nargs="?")
@_dev
async def _approvals(arguments: Arguments, admin: Admin) -> None:
    waiting = await admin.approvals()
    if arguments.id is not None:
        await admin.held_request(arguments.id)  # which says why it does not wait, if it does not
        waiting = [each for each in waiting if each.id == arguments.id.strip().lower()]
    blocks, listed = [], []
    for approval in waiting:
        try:
            held = await admin.held_request(approval.id)
        except Refused as refusal:
            if refusal.code != "read-only":
                continue  # it was answered just now
            held = None
        blocks.append(_describe(approval, held, whole=arguments.id is not None))
        request = {"request": held and held.text, "salt": held and held.salt}
        listed.append(msgspec.structs.asdict(approval) | request)
    dev = " --dev" if arguments.dev else ""
    advice = f"Answer with `enclave broker approve{dev} ID` or `enclave broker deny{dev} ID`."
    text = "\n\n".join([*blocks, advice]) if blocks else "No call is waiting."
    report(arguments, text, approvals=listed)


def _describe(approval: Approval, held: HeldRequest | None, *, whole: bool) -> str:
    run = f"job {approval.job}" if approval.job else f"lease {approval.lease}"
    lines = [
        f"{approval.id}  {approval.agent}/{approval.secret}, {run}",
        f"  Waiting since {when(approval.created)}, and denied at {when(approval.expires)}.",
    ]
    if approval.repeats:
        lines.append(f"  A REPEAT: this run has made the same call, under {approval.repeats}.")
    if held is None:
        lines.append(f"  {_call(approval)}. A read-only credential is shown no more.")
    elif whole or len(held.text) <= _LISTED_CHARACTERS:
        # The margin keeps the agent's text from passing for ours.
        lines += [f"  | {line}" for line in held.text.split("\n")]
    else:
        size = f"{len(held.text):,} characters"
        lines.append(f"  {_call(approval)}. Read its {size} by adding its id to this command.")
    return "\n".join(lines)


def _call(approval: Approval) -> str:
    tool = f", the tool {approval.tool}" if approval.tool else ""
    return f"{approval.method} {approval.host}{approval.path}{tool}"


@command("approve", "let a waiting call be made, once")
@option("id", "ID")
@_reason
@_dev
async def _approve(arguments: Arguments, admin: Admin) -> None:
    approval = await admin.approve(arguments.id, arguments.reason)
    report(arguments, f"Approved {_call(approval)}.", approval=approval)


@command("deny", "refuse a waiting call")
@option("id", "ID")
@_reason
@_dev
async def _deny(arguments: Arguments, admin: Admin) -> None:
    approval = await admin.deny(arguments.id, arguments.reason)
    report(arguments, f"Denied {_call(approval)}.", approval=approval)


@command("webhook", "show or change where waiting calls are announced")
@one_of(
    flag("--set", "announce them to the URL on stdin"),
    flag("--off", "announce them nowhere"),
)
@file_option("--ca", "with --set, trust this CA in place of the system's")
async def _webhook(arguments: Arguments, admin: Admin) -> None:
    if arguments.ca and not arguments.set:
        raise BadInput("--ca goes with --set.", "Add --set, and give the URL again.")
    if arguments.set:
        origin = await admin.set_webhook(Webhook(read_credential("URL"), read_ca(arguments.ca)))
    else:
        origin = await (admin.set_webhook(None) if arguments.off else admin.webhook())
    text = f"Waiting calls are announced to {origin}." if origin else "No webhook is set."
    report(arguments, text, origin=origin)
