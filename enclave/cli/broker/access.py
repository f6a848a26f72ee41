"""credential add, list and remove; rotate token-key and master-key."""

from attest.base.files import replacing
from attest.broker.admin import Admin
from attest.broker.service import open_broker
from enclave.cli.broker.common import Arguments, folder, report, when
from enclave.cli.output import table
from enclave.cli.subcommands import command, file_option, flag, option


@command("credential add", "make a named credential")
@option("name", "NAME")
@file_option("-o --output", required=True)
@flag("--read-only", "for auditors and Prometheus")
async def _add(arguments: Arguments, admin: Admin) -> None:
    # The file first: a credential that cannot be written must not come to exist.
    with replacing(arguments.output, 0o600) as file:
        made = await admin.add_credential(arguments.name, read_only=arguments.read_only)
        file.write(made.to_json())
    text = f"Wrote {arguments.output}. Use it with --admin URL --credential FILE."
    report(arguments, text, file=str(arguments.output))


@command("credential list", "show the credentials' names")
async def _list(arguments: Arguments, admin: Admin) -> None:
    credentials = await admin.credentials()
    rows = [(c.name, "read-only" if c.read_only else "full", when(c.created)) for c in credentials]
    text = table(["name", "access", "made"], rows, "No credentials.")
    report(arguments, text, credentials=credentials)


@command("credential remove", "withdraw a credential")
@option("name", "NAME")
async def _remove(arguments: Arguments, admin: Admin) -> None:
    await admin.remove_credential(arguments.name)
    report(arguments, f"Removed {arguments.name}.")


@command("rotate token-key", "sign result tokens with a new key")
@flag("--withdraw-old", "void the tokens already out")
@option("--algorithm", "ES256|RS256", "default: the present key's", type=str.upper)
async def _rotate_token_key(arguments: Arguments, admin: Admin) -> None:
    key_id = await admin.rotate_token_key(
        withdraw_old=arguments.withdraw_old, algorithm=arguments.algorithm
    )
    report(arguments, f"Tokens are now signed with key {key_id}.", key=key_id)


@command("rotate master-key", "seal the store anew")
async def _rotate_master_key(arguments: Arguments) -> None:
    async with open_broker(folder(arguments)) as broker:
        key_id, retired = await broker.rotate_master_key()
    text = f"The store is now sealed under master key {key_id}. Earlier backups need the old key"
    text += f", now in {retired}: move it off this machine." if retired else "."
    report(arguments, text, key=key_id, retired=retired and str(retired))
