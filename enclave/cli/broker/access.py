"""credential add, list and remove; rotate token-key and master-key."""

from pathlib import Path

from attest.base.files import replacing
from attest.broker.admin import Admin
from attest.broker.service import open_broker
from enclave.cli.broker.common import Arguments, Commands, folder, report, when
from enclave.cli.output import table


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    credential = commands.group("credential", "manage who may use the admin listener")
    parser = credential.add("add", "make a named credential", _add)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--read-only", action="store_true", help="for auditors and Prometheus")
    credential.add("list", "show the credentials' names", _list)
    parser = credential.add("remove", "withdraw a credential", _remove)
    parser.add_argument("name", metavar="NAME")

    rotate = commands.group("rotate", "replace a key")
    parser = rotate.add("token-key", "sign result tokens with a new key", _rotate_token_key)
    parser.add_argument("--withdraw-old", action="store_true", help="void the tokens already out")
    rotate.add_local("master-key", "seal the store anew", _rotate_master_key)


async def _add(arguments: Arguments, admin: Admin) -> None:
    # The file first: a credential that cannot be written must not come to exist.
    with replacing(arguments.output, 0o600) as file:
        made = await admin.add_credential(arguments.name, read_only=arguments.read_only)
        file.write(made.to_json())
    text = f"Wrote {arguments.output}. Use it with --admin URL --credential FILE."
    report(arguments, text, file=str(arguments.output))


async def _list(arguments: Arguments, admin: Admin) -> None:
    credentials = await admin.credentials()
    rows = [
        (each.name, "read-only" if each.read_only else "full", when(each.created))
        for each in credentials
    ]
    text = table(["name", "access", "made"], rows, "No credentials.")
    report(arguments, text, credentials=credentials)


async def _remove(arguments: Arguments, admin: Admin) -> None:
    await admin.remove_credential(arguments.name)
    report(arguments, f"Removed {arguments.name}.")


async def _rotate_token_key(arguments: Arguments, admin: Admin) -> None:
    key_id = await admin.rotate_token_key(withdraw_old=arguments.withdraw_old)
    report(arguments, f"Tokens are now signed with key {key_id}.", key=key_id)


async def _rotate_master_key(arguments: Arguments) -> None:
    async with open_broker(folder(arguments)) as broker:
        key_id, retired = await broker.rotate_master_key()
    text = f"The store is now sealed under master key {key_id}. Earlier backups need the old key"
    text += f", now in {retired}: move it off this machine." if retired else "."
    report(arguments, text, key=key_id, retired=retired and str(retired))
