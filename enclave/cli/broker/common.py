"""What the broker's commands share: finding the broker, and showing a result."""

import argparse
import ssl
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec

from attest.base.documents import parse_duration
from attest.base.files import read_limited
from attest.base.inputs import decode_certificates
from attest.base.net.proxy import Proxy
from attest.base.text import as_text
from attest.broker.admin import Admin
from attest.broker.admin.access import AdminCredential
from attest.broker.remote import remote_admin
from attest.broker.service import open_broker
from attest.errors import BadInput
from enclave.base.home import state_folder
from enclave.base.private_paths import remember
from enclave.cli.options import chosen_proxy
from enclave.cli.output import show, show_json

Arguments = argparse.Namespace
_Command = Callable[[Arguments], Awaitable[int | None]]

duration = partial(parse_duration, unit_optional=True)  # a bare number is seconds, as in a policy

MAX_CA_BYTES = 1024 * 1024
MAX_CREDENTIAL_BYTES = 4096


class Commands:
    """The subcommands of `enclave broker`, or of one of its groups."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def group(self, name: str, summary: str) -> "Commands":
        """Add a command that has subcommands."""
        return Commands(self._parser(name, summary))

    def add(
        self, name: str, summary: str, function: Callable[[Arguments, Admin], Awaitable[int | None]]
    ) -> argparse.ArgumentParser:
        """Add a command that is given the broker, from its folder or over its admin listener."""

        async def connected(arguments: Arguments) -> int | None:
            proxy = chosen_proxy(arguments) if "proxy" in arguments else None
            async with connect(arguments, proxy) as admin:
                return await function(arguments, admin)

        parser, where = self._command(name, summary, connected)
        where.add_argument("--admin", metavar="URL", help="its admin listener, in place of --dir")
        where.add_argument("--credential", metavar="FILE", help="the credential for --admin")
        return parser

    def add_local(self, name: str, summary: str, function: _Command) -> argparse.ArgumentParser:
        """Add a command that works only on the broker's own machine."""
        return self._command(name, summary, function)[0]

    def _command(
        self, name: str, summary: str, function: _Command
    ) -> tuple[argparse.ArgumentParser, argparse._ArgumentGroup]:
        parser = self._parser(name, summary)
        parser.set_defaults(command=function)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        where = parser.add_argument_group("which broker", argument_default=argparse.SUPPRESS)
        where.add_argument("--dir", help="its folder (default: broker, under ENCLAVE_HOME)")
        return parser, where

    def _parser(self, name: str, summary: str) -> argparse.ArgumentParser:
        return self._parsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)


def folder(arguments: Arguments) -> Path:
    """The broker's folder, for a command that cannot work remotely."""
    if arguments.admin is not None or arguments.credential is not None:
        raise BadInput("This works only on the broker's own machine.", "Leave out --admin.")
    if arguments.dir == "":
        raise BadInput("--dir is empty.", "Name a folder, or leave it out.")
    return Path(arguments.dir) if arguments.dir else state_folder() / "broker"


@asynccontextmanager
async def connect(arguments: Arguments, proxy: Proxy | None = None) -> AsyncIterator[Admin]:
    """The broker that --dir, or --admin and --credential, name."""
    if arguments.admin is None and arguments.credential is None:
        async with open_broker(folder(arguments), proxy=proxy) as broker:
            yield broker
    elif arguments.admin and arguments.credential and arguments.dir is None:
        yield remote_admin(arguments.admin, AdminCredential.load(Path(arguments.credential)))
    else:
        raise BadInput("Give either --dir, or both --admin and --credential.")


def report(arguments: Arguments, text: str, **fields: object) -> None:
    """Print `text` or, with --json, the `fields`."""
    if arguments.json:
        show_json({"ok": True, **msgspec.to_builtins(fields, str_keys=True)})
    else:
        show(text)


def when(seconds: float) -> str:
    """A Unix time in ISO 8601, in UTC."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def read_ca(path: Path | None) -> str | None:
    """The certificates in the file that --ca names, as PEM."""
    if path is None:
        return None
    found = decode_certificates(read_limited(path, MAX_CA_BYTES, "the CA"), "the CA")
    return "".join(map(ssl.DER_cert_to_PEM_cert, found))


def read_credential(what: str) -> str:
    """One word of text from stdin, such as a token."""
    text = as_text(read_private(what, MAX_CREDENTIAL_BYTES), f"The {what} on stdin").strip()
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
