"""init, serve, backup and restore."""

import asyncio
import gc
import logging
import re
import signal
from pathlib import Path

from attest.broker import backup
from attest.broker.folder import IDENTITY_FILE, init_broker
from attest.broker.sealing import MasterKeys
from attest.broker.service import open_broker
from attest.errors import BadInput
from attest.files import allow_more_open_files
from attest.identity import BrokerIdentity
from attest.net.connect_to import ConnectTo
from enclave.cli.broker.common import Arguments, Commands, command, folder, report
from enclave.cli.proxy import add_proxy_options, chosen_proxy

DEFAULT_LISTEN = "127.0.0.1:8443"
_SIMULATED = "SIMULATED: it trusts made-up platforms, so it hides nothing from a host."


def register(commands: Commands) -> None:
    parser = command(commands, "init", "make a broker, and its identity.json", _init, remote=False)
    parser.add_argument(
        "--simulated", action="store_true", help="trust simulated platforms only, for good"
    )
    parser = command(commands, "serve", "answer enclaves until stopped", _serve, remote=False)
    parser.add_argument(
        "--listen",
        metavar="HOST:PORT",
        default=DEFAULT_LISTEN,
        help="for hosts and enclaves; port 0 picks one (default: %(default)s)",
    )
    parser.add_argument("--admin-listen", metavar="HOST:PORT", help="for remote admin and metrics")
    parser.add_argument(
        "--relay-listen", metavar="HOST:PORT", help="for the relay alone; --listen also relays"
    )
    parser.add_argument(
        "--connect-to",
        action="append",
        metavar="HOST:PORT:HOST:PORT",
        help="reroute a relayed host, as in curl",
    )
    parser.add_argument(
        "--public-url", metavar="URL", help="where other services find it; the tokens' issuer"
    )
    add_proxy_options(parser)
    parser = command(commands, "backup", "copy the store to one file", _backup, remote=False)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser = command(commands, "restore", "make a broker from a backup", _restore, remote=False)
    parser.add_argument("file", type=Path, metavar="FILE")


async def _init(arguments: Arguments) -> None:
    home = folder(arguments)
    if arguments.simulated:
        from enclave.simulation import init_simulated_broker

        identity = init_simulated_broker(home, own_key=False)
    else:
        identity = init_broker(home, simulation=None)
    key_file = MasterKeys(home).own_file
    notes = [f"Master key: {key_file} (keep a copy apart from backups)"] * key_file.exists()
    if not identity.simulated:
        notes.append("Next: `enclave broker collateral source` and `enclave broker hosts trust`.")
    _report_made(arguments, "Made", identity, notes)


async def _restore(arguments: Arguments) -> None:
    identity = await backup.restore(arguments.file, folder(arguments))
    note = "Repeat any revocation or change of policy that came after the backup."
    _report_made(arguments, "Restored", identity, [note])


def _report_made(arguments: Arguments, verb: str, made: BrokerIdentity, notes: list[str]) -> None:
    path = folder(arguments) / IDENTITY_FILE
    lines = [
        f"{verb} a {'simulated' if made.simulated else 'hardware'} broker in {path.parent}",
        f"Identity:   {path} (public; for `enclave build --broker`)",
        *notes,
        *[_SIMULATED] * made.simulated,
    ]
    fields = {"identity": str(path), "fingerprint": made.fingerprint, "simulated": made.simulated}
    report(arguments, "\n".join(lines), **fields)


async def _backup(arguments: Arguments) -> None:
    backup.back_up(folder(arguments), arguments.file)
    text = f"Wrote {arguments.file}. Restoring it takes today's master key, which is not in it."
    report(arguments, text, file=str(arguments.file))


async def _serve(arguments: Arguments) -> None:
    from attest.broker.server import serve

    listen = _address(arguments.listen)
    admin_listen = None if arguments.admin_listen is None else _address(arguments.admin_listen)
    relay_listen = None if arguments.relay_listen is None else _address(arguments.relay_listen)
    connect_to = [ConnectTo.parse(text) for text in arguments.connect_to or ()]
    allow_more_open_files()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with (
        open_broker(folder(arguments), proxy=chosen_proxy(arguments)) as broker,
        serve(
            broker,
            listen,
            admin_listen,
            public_url=arguments.public_url,
            relay_listen=relay_listen,
            connect_to=connect_to,
        ) as server,
    ):
        simulated = broker.identity.simulated
        lines = [f"Listening on {server.url}"]
        lines += [f"Relay on {server.relay_url}"] * bool(relay_listen)
        lines += [f"Admin on {server.admin_url}"] * bool(admin_listen) + [_SIMULATED] * simulated
        fields = {"url": server.url, "admin_url": server.admin_url, "issuer": server.issuer}
        report(
            arguments, "\n".join(lines), simulated=simulated, relay_url=server.relay_url, **fields
        )
        gc.freeze()  # the collector need not walk the imported modules again and again
        await stop.wait()


def _address(typed: str) -> tuple[str, int]:
    """A port alone is on loopback: listening more widely has to be asked for."""
    match = re.fullmatch(
        r"(?:https://)?(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})/?", typed.strip()
    )
    if not match or int(match[3]) > 65535:
        raise BadInput(f"{typed!r} is not an address.", "Write it like 0.0.0.0:8443 or [::]:8443.")
    return match[1] or match[2] or "127.0.0.1", int(match[3])
