"""ca; client add, list, revoke and resume."""

import time

from attest.base.files import replacing, write_whole
from attest.broker.admin import Admin
from attest.broker.admin.clients import CLIENT_LIFETIME, new_client_file
from attest.broker.store.callers import ClientStatus
from attest.policy import parse_policy
from enclave.cli.broker.common import Arguments, duration, report, when
from enclave.cli.output import table
from enclave.cli.subcommands import command, file_option, option


def _name(typed: str) -> str:
    """A manifest writes it with its kind."""
    return typed.strip().removeprefix("client:")


@command("ca", "give the root that services' certificates chain to, as PEM")
@file_option("-o --output", "default: print it")
async def _ca(arguments: Arguments, admin: Admin) -> None:
    root, simulated = await admin.services_root(), (await admin.identify()).simulated
    if arguments.output is None:
        return report(arguments, root.rstrip(), root=root, simulated=simulated)
    write_whole(arguments.output, root.encode())
    text = f"Wrote {arguments.output}{' (SIMULATED)' if simulated else ''}. Give it to curl's "
    text += "--cacert, and keep it out of the system's trust store."
    return report(arguments, text, file=str(arguments.output), simulated=simulated)


@command("client add", "make a caller's certificate and key, as one PEM file")
@option("name", "NAME", type=_name)
@file_option("-o --output", required=True)
@option("--lifetime", "TIME", "expire after this (365d)", type=duration, default=CLIENT_LIFETIME)
async def _add(arguments: Arguments, admin: Admin) -> None:
    # The file first: a client whose key cannot be written must not come to exist.
    with replacing(arguments.output, 0o600) as file:
        made = await new_client_file(admin, arguments.name, arguments.lifetime)
        file.write(made.pem.encode())
    new, caller = made.issued.status, f"client:{arguments.name}"
    lines = [
        f"Wrote {arguments.output}, for {made.issued.spiffe_id}.",
        f"Give it to curl's --cert. It holds a private key, and expires at {when(new.expires)}.",
    ]
    if not any(caller in grant.callers for grant in parse_policy(await admin.policy()).grants):
        lines.append(f'No service admits it yet: add "{caller}" to `allow` under [[listen]].')
    if any(
        old.name == new.name and old.number != new.number and _state(old) == "valid"
        for old in await admin.clients()
    ):
        lines.append(f"Earlier files of {new.name} stay valid: see `enclave broker client list`.")
    about = {"file": str(arguments.output), "spiffe_id": made.issued.spiffe_id, "client": new}
    report(arguments, "\n".join(lines), **about)


@command("client list", "show the clients' certificates")
async def _list(arguments: Arguments, admin: Admin) -> None:
    clients = await admin.clients()
    rows = [(c.name, str(c.number), _state(c), when(c.created), when(c.expires)) for c in clients]
    text = table(["name", "number", "state", "made", "expires"], rows, "No clients.")
    report(arguments, text, clients=clients)


@command("client revoke", "shut a client out of every service")
@option("name", "NAME", type=_name)
@option("--number", "N", "only this one of its certificates", type=int)
@option("--reason", "TEXT", "for the audit log", default="")
async def _revoke(arguments: Arguments, admin: Admin) -> None:
    numbers = await admin.revoke_client(arguments.name, arguments.number, arguments.reason)
    text = f"Revoked {len(numbers)} certificate(s) of {arguments.name}. "
    report(arguments, f"{text}Each service shuts it out at its next renewal.", numbers=numbers)


@command("client resume", "admit a client again, after a restore")
@option("name", "NAME", type=_name)
async def _resume(arguments: Arguments, admin: Admin) -> None:
    numbers = await admin.resume_client(arguments.name)
    text = f"Resumed {len(numbers)} certificate(s) of {arguments.name}. "
    report(arguments, f"{text}Each service admits it from its next renewal.", numbers=numbers)


def _state(client: ClientStatus) -> str:
    if client.revoked is not None:
        return "revoked"
    if time.time() >= client.expires:
        return "expired"
    return "suspended" if client.suspended else "valid"
