"""secret set, list, delete and source."""

from attest.base.secret_text import MAX_SAVED_BYTES
from attest.broker.admin import Admin
from attest.broker.store.secrets import SecretStatus
from attest.broker.vault import AppRole, Kubernetes, VaultSource
from attest.errors import BadInput
from enclave.cli.broker.common import (
    Arguments,
    read_ca,
    read_credential,
    read_private,
    report,
    when,
)
from enclave.cli.output import table
from enclave.cli.subcommands import command, file_option, flag, one_of, option


@command("secret set", "store a new version; the value comes on stdin")
@option("secret", "AGENT/NAME")
# Caught here, because argparse would repeat a stray value in its error.
@option("stray", None, "nothing: a value is never an argument", nargs="*")
@flag("--raw", "keep every byte, even a single line's end")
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


@command("secret list", "show names and versions, never values")
async def _list(arguments: Arguments, admin: Admin) -> None:
    secrets = await admin.secrets()
    rows = [(f"{each.agent}/{each.name}", _version(each), when(each.changed)) for each in secrets]
    report(arguments, table(["secret", "version", "set"], rows, "No secrets."), secrets=secrets)


def _version(secret: SecretStatus) -> str:
    if secret.vault_version in (None, secret.version):
        return str(secret.version)
    return f"{secret.version} ({secret.vault_version} in Vault)"


@command("secret delete", "erase a secret's value")
@option("secret", "AGENT/NAME")
async def _delete(arguments: Arguments, admin: Admin) -> None:
    await admin.delete_secret(*_split(arguments.secret))
    report(
        arguments, f"Deleted {arguments.secret}. Agents that hold it stop at their next renewal."
    )


@command("secret source", "take values from Vault; a token or secret id comes on stdin")
@option("url", "URL|store", "Vault's address, or the broker's store")
@option("--mount", None, "the KV v2 engine (default: %(default)s)", default="secret")
@option("--prefix", None, "the path above AGENT/NAME (default: %(default)s)", default="enclave")
@file_option("--ca", "Vault's own CA")
@one_of(
    option("--approle", "ROLE_ID", "log in by AppRole"),
    option("--kubernetes", "ROLE", "log in with the broker's service account"),
)
@option("--auth-mount", "PATH", "where that method is enabled, if not under its own name")
async def _source(arguments: Arguments, admin: Admin) -> None:
    source = None
    if arguments.url.lower() != "store":
        login = _login(arguments)
        source = VaultSource(
            url=arguments.url,
            token="" if login else read_credential("Vault token"),
            login=login,
            mount=arguments.mount.strip("/"),
            prefix=arguments.prefix.strip("/"),
            ca=read_ca(arguments.ca),
        )
    await admin.set_secret_source(source)
    url = source.url if source else None
    report(arguments, f"Secrets now come from {url or 'the store'}.", url=url)


def _login(arguments: Arguments) -> AppRole | Kubernetes | None:
    mount = (arguments.auth_mount or "").strip("/").removeprefix("auth/")
    if arguments.approle is not None:
        secret_id = read_credential("secret id")
        return AppRole(role_id=arguments.approle, secret_id=secret_id, mount=mount or "approle")
    if arguments.kubernetes is not None:
        return Kubernetes(role=arguments.kubernetes, mount=mount or "kubernetes")
    if mount:
        raise BadInput("--auth-mount is for a login.", "Add --approle or --kubernetes.")
    return None


def _split(typed: str) -> tuple[str, str]:
    agent, slash, name = typed.partition("/")
    if not slash:
        raise BadInput("A secret is named AGENT/NAME.", "Use the names in the agent's manifest.")
    return agent, name
