"""secret set, list, delete and source."""

from pathlib import Path

from attest.base.secret_text import MAX_SAVED_BYTES
from attest.broker.admin import Admin
from attest.broker.store.secrets import SecretStatus
from attest.broker.vault import VaultSource
from attest.errors import BadInput
from enclave.cli.broker.common import (
    Arguments,
    Commands,
    read_ca,
    read_credential,
    read_private,
    report,
    when,
)
from enclave.cli.output import table


def register(commands: Commands) -> None:
    """Add these commands to `enclave broker`."""
    secret = commands.group("secret", "keep agents' secrets")
    parser = secret.add("set", "store a new version; the value comes on stdin", _set)
    parser.add_argument("secret", metavar="AGENT/NAME")
    # Caught here, because argparse would repeat a stray value in its error.
    parser.add_argument("stray", nargs="*", help="nothing: a value is never an argument")
    parser.add_argument(
        "--raw", action="store_true", help="keep every byte, even a single line's end"
    )
    secret.add("list", "show names and versions, never values", _list)
    parser = secret.add("delete", "erase a secret's value", _delete)
    parser.add_argument("secret", metavar="AGENT/NAME")
    parser = secret.add("source", "take values from Vault; its token comes on stdin", _source)
    parser.add_argument("url", metavar="URL|store", help="Vault's address, or the broker's store")
    parser.add_argument("--mount", default="secret", help="the KV v2 engine (default: %(default)s)")
    parser.add_argument(
        "--prefix", default="enclave", help="the path above AGENT/NAME (default: %(default)s)"
    )
    parser.add_argument("--ca", type=Path, metavar="FILE", help="Vault's own CA")


async def _source(arguments: Arguments, admin: Admin) -> None:
    source = None
    if arguments.url.lower() != "store":
        source = VaultSource(
            url=arguments.url,
            token=read_credential("Vault token"),
            mount=arguments.mount.strip("/"),
            prefix=arguments.prefix.strip("/"),
            ca=read_ca(arguments.ca),
        )
    await admin.set_secret_source(source)
    url = source.url if source else None
    report(arguments, f"Secrets now come from {url or 'the store'}.", url=url)


async def _set(arguments: Arguments, admin: Admin) -> None:
    if arguments.stray or "=" in arguments.secret:
        raise BadInput(
            "A value on the command line is visible to other users, and stays in your history.",
            "Pipe it in: enclave broker secret set AGENT/NAME < FILE",
        )
    agent, name = _split(arguments.secret)
    value = read_private(f"Value of {agent}/{name}", MAX_SAVED_BYTES)
    version = await admin.set_secret(agent, name, value, raw=arguments.raw)
    report(arguments, f"Set {agent}/{name}, version {version}.", version=version)


async def _list(arguments: Arguments, admin: Admin) -> None:
    secrets = await admin.secrets()
    rows = [(f"{each.agent}/{each.name}", _version(each), when(each.changed)) for each in secrets]
    report(arguments, table(["secret", "version", "set"], rows, "No secrets."), secrets=secrets)


def _version(secret: SecretStatus) -> str:
    if secret.vault_version in (None, secret.version):
        return str(secret.version)
    return f"{secret.version} ({secret.vault_version} in Vault)"


async def _delete(arguments: Arguments, admin: Admin) -> None:
    await admin.delete_secret(*_split(arguments.secret))
    report(
        arguments, f"Deleted {arguments.secret}. Agents that hold it stop at their next renewal."
    )


def _split(typed: str) -> tuple[str, str]:
    agent, slash, name = typed.partition("/")
    if not slash:
        raise BadInput("A secret is named AGENT/NAME.", "Use the names in the agent's manifest.")
    return agent, name
