"""The host's listening sockets at which callers reach an agent."""

import os
import socket
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from attest.base.net.hosts import as_address, authority
from attest.errors import BadInput, Unavailable

MAX_PUBLISHED = 64
_FIRST_FROM_SYSTEMD = 3
_FORMS = "Write ADDRESS:PORT:PORT, like 127.0.0.1:8443:8000 or [::]:443:8000, or systemd:PORT."


class Published(NamedTuple):
    """A listening socket of the host, and the port of [[listen]] to which its callers go."""

    socket: socket.socket
    port: int

    @property
    def address(self) -> tuple[str, int]:
        host, port = self.socket.getsockname()[:2]
        return host, port


Publish = str | tuple[socket.socket, int]


def open_ports(
    wanted: Sequence[Publish], held: ExitStack, ports: Collection[int] | None = None
) -> list[Published]:
    """Bind each, until `held` closes. A given socket is copied, so it stays its owner's.

    `ports` are those that the manifest listens on, if they are known.
    """
    if isinstance(wanted, str):
        raise BadInput("`publish` is one string.", "Give a list.")
    if len(wanted) > MAX_PUBLISHED:
        raise BadInput(f"At most {MAX_PUBLISHED} ports can be published, not {len(wanted)}.")
    published = []
    for each in wanted:
        source, port = _split(each) if isinstance(each, str) else each
        if ports is not None and port not in ports:
            listed = ", ".join(map(str, sorted(ports)))
            raise BadInput(
                f"The manifest has no [[listen]] for port {port}.",
                f"Publish one of its ports, as the last number: {listed}."
                if ports
                else "Add one, with the port on which the agent's server listens, and rebuild.",
            )
        listener = held.enter_context(_listener(source, each))
        listener.setblocking(False)
        published.append(Published(listener, port))
    return published


def _split(text: str) -> tuple[str, int]:
    source, _, port = text.strip().rpartition(":")
    return source, _port(port, f"--publish {text!r}", _FORMS, lowest=1)


def _port(digits: str, given: str, forms: str, lowest: int) -> int:
    is_number = digits.isascii() and digits.isdigit() and len(digits) <= 5
    if not (is_number and lowest <= int(digits) < 65536):
        raise BadInput(f"{given} lacks a port from {lowest} to 65535.", forms)
    return int(digits)


def _listener(source: str | socket.socket, given: Publish) -> socket.socket:
    if not isinstance(source, str):
        return _copy(source.fileno(), "The socket to publish")
    kind, _, name = source.partition(":")
    if kind == "systemd":
        return _copy(_from_systemd(name), "The socket from systemd")
    return listen_at(source, f"--publish {given!r}", _FORMS)


def listen_at(
    source: str, given: str, forms: str = "Write it like 127.0.0.1:8080."
) -> socket.socket:
    """Bind ADDRESS:PORT. `given` names the option, for errors."""
    host, _, port = source.rpartition(":")
    if host == "localhost":
        host = "127.0.0.1"
    # There is no default, because the usual one would open the port to the whole network.
    if not (address := as_address(host.removeprefix("[").removesuffix("]"))):
        raise BadInput(f"{given} does not begin with an IP address.", forms)
    at = str(address), _port(port, given, forms, lowest=0)
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        return socket.create_server(at, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise Unavailable(
            f"Cannot listen on {authority(*at)}: {os.strerror(error.errno or 0)}.",
            "Choose a free port from 1024 up on an address of this machine, or port 0 for any.",
        ) from None


def _from_systemd(name: str) -> int:
    """sd_listen_fds(3). With no name, there must be just one."""
    count = os.environ.get("LISTEN_FDS", "")
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or not count.isdecimal():
        raise BadInput(
            "systemd passed this process no socket.",
            "Start the service through its .socket unit, with `enclave` itself in ExecStart.",
        )
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    found = [n for n, each in enumerate(names) if each == name] if name else range(int(count))
    if len(found) != 1:
        raise BadInput(
            f"systemd passed {len(found)} sockets{f' named {name!r}' if name else ''}, not one.",
            "Give each its own unit and FileDescriptorName, and write systemd:NAME:PORT.",
        )
    return _FIRST_FROM_SYSTEMD + found[0]


def _copy(descriptor: int, what: str) -> socket.socket:
    with ExitStack() as unless_fit:
        try:
            unless_fit.callback(os.close, number := os.dup(descriptor))
            copy = socket.socket(fileno=number)
        except OSError as error:
            raise BadInput(f"{what} cannot be used: {error.strerror}.") from None
        unless_fit.pop_all()
    is_tcp = copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM
    if not (is_tcp and copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)):
        copy.close()
        raise BadInput(
            f"{what} is not a listening TCP socket.",
            "In a .socket unit, give ListenStream a port and leave Accept=no.",
        )
    return copy
