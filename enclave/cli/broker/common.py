"""What the broker's commands share: finding the broker, and showing a result."""

import argparse
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from attest.base.documents import parse_duration
from attest.base.files import read_limited
from attest.base.inputs import decode_certificates, decode_text
from attest.base.net.proxy import Proxy
from attest.broker.admin import Admin
from attest.broker.admin.access import AdminCredential
from attest.broker.remote import remote_admin
from attest.broker.service import open_broker
from attest.errors import BadInput
from enclave.base.home import state_folder
from enclave.base.private_paths import remember
from enclave.cli.output import show, show_json

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = object

Arguments = argparse.Namespace

MAX_CA_BYTES = 1024 * 1024
MAX_CREDENTIAL_BYTES = 4096


def group(commands: Commands, name: str, summary: str) -> Commands:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    return parser.add_subparsers(metavar="COMMAND", required=True)


def command(
    commands: Commands,
    name: str,
    summary: str,
    function: Callable[[Arguments], Awaitable[int | None]],
    *,
    remote: bool = True,
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(command=function)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    where = parser.add_argument_group("which broker", argument_default=argparse.SUPPRESS)
    where.add_argument("--dir", help="its folder (default: broker, under ENCLAVE_HOME)")
    if remote:
        where.add_argument("--admin", metavar="URL", help="its admin listener, in place of --dir")
        where.add_argument("--credential", metavar="FILE", help="the credential for --admin")
    return parser


def folder(arguments: Arguments) -> Path:
    if arguments.admin is not None or arguments.credential is not None:
        raise BadInput("This works only on the broker's own machine.", "Leave out --admin.")
    if arguments.dir == "":
        raise BadInput("--dir is empty.", "Name a folder, or leave it out.")
    return Path(arguments.dir) if arguments.dir else state_folder() / "broker"


@asynccontextmanager
async def connect(arguments: Arguments, proxy: Proxy | None = None) -> AsyncIterator[Admin]:
    if arguments.admin is None and arguments.credential is None:
        async with open_broker(folder(arguments), proxy=proxy) as broker:
            yield broker
    elif arguments.admin and arguments.credential and arguments.dir is None:
        yield remote_admin(arguments.admin, AdminCredential.load(Path(arguments.credential)))
    else:
        raise BadInput("Give either --dir, or both --admin and --credential.")


def report(arguments: Arguments, text: str, **fields: object) -> None:
    if arguments.json:
        show_json({"ok": True, **msgspec.to_builtins(fields, str_keys=True)})
    else:
        show(text)


def when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def duration(typed: str) -> float:
    """As in a policy file, where a bare number is seconds."""
    try:
        return parse_duration(float(typed))
    except ValueError:
        return parse_duration(typed)


def read_ca(path: Path | None) -> str | None:
    if path is None:
        return None
    found = decode_certificates(read_limited(path, MAX_CA_BYTES, "the CA"), "the CA")
    return "".join(map(ssl.DER_cert_to_PEM_cert, found))


def read_credential(what: str) -> str:
    text = (decode_text(read_private(what, MAX_CREDENTIAL_BYTES)) or "").strip()
    if not 0 < len(text) <= MAX_CREDENTIAL_BYTES:
        raise BadInput(f"Stdin held no {what}.", "Pipe it in.")
    return text


def read_private(prompt: str, limit: int) -> bytes:
    """A value from stdin, unseen if it is typed. Up to a few bytes past `limit` are read."""
    if sys.stdin is None:
        return b""
    if not sys.stdin.isatty():
        remember("/dev/stdin", "secret")
        return sys.stdin.buffer.read(limit + 8)
    from getpass import getpass

    try:
        return getpass(f"{prompt}: ").encode(errors="surrogateescape")
    except EOFError:
        return b""
