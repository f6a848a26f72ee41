"""credential add, list and remove; rotate token-key and master-key."""

from pathlib import Path

from attest.base.files import replacing
from attest.broker.service import open_broker
from enclave.cli.broker.common import (
    Arguments,
    Commands,
    command,
    connect,
    folder,
    group,
    report,
    when,
)
from enclave.cli.output import table


def register(commands: Commands) -> None:
    credential = group(commands, "credential", "manage who may use the admin listener")
    parser = command(credential, "add", "make a named credential", _add)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--read-only", action="store_true", help="for auditors and Prometheus")
    command(credential, "list", "show the credentials' names", _list)
    parser = command(credential, "remove", "withdraw a credential", _remove)
    parser.add_argument("name", metavar="NAME")

    rotate = group(commands, "rotate", "replace a key")
    parser = command(rotate, "token-key", "sign result tokens with a new key", _rotate_token_key)
    parser.add_argument("--withdraw-old", action="store_true", help="void the tokens already out")
    command(rotate, "master-key", "seal the store anew", _rotate_master_key, remote=False)


async def _add(arguments: Arguments) -> None:
    async with connect(arguments) as admin:
        # The file first: a credential that cannot be written must not come to exist.
        with replacing(arguments.output, 0o600) as file:
            made = await admin.add_credential(arguments.name, read_only=arguments.read_only)
            file.write(made.to_json())
    text = f"Wrote {arguments.output}. Use it with --admin URL --credential FILE."
    report(arguments, text, file=str(arguments.output))


async def _list(arguments: Arguments) -> None:
    async with connect(arguments) as admin:
        credentials = await admin.credentials()
    rows = [
        (each.name, "read-only" if each.read_only else "full", when(each.created))
        for each in credentials
    ]
    text = table(["name", "access", "made"], rows, "No credentials.")
    report(arguments, text, credentials=credentials)


async def _remove(arguments: Arguments) -> None:
    async with connect(arguments) as admin:
        await admin.remove_credential(arguments.name)
    report(arguments, f"Removed {arguments.name}.")


async def _rotate_token_key(arguments: Arguments) -> None:
    async with connect(arguments) as admin:
        key_id = await admin.rotate_token_key(withdraw_old=arguments.withdraw_old)
    report(arguments, f"Tokens are now signed with key {key_id}.", key=key_id)


async def _rotate_master_key(arguments: Arguments) -> None:
    async with open_broker(folder(arguments)) as broker:
        key_id, retired = await broker.rotate_master_key()
    text = f"The store is now sealed under master key {key_id}. Earlier backups need the old key"
    text += f", now in {retired}: move it off this machine." if retired else "."
    report(arguments, text, key=key_id, retired=retired and str(retired))
