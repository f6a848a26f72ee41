"""Binds the runner's listeners in the jail's network namespace, which has loopback alone.

The sockets are made inside and sent out. The runner's user owns the jail's user namespace, and so
may bind low ports and add routes there. Nobody has to enter a namespace, or fork.
"""

import ipaddress
import os
import socket
import struct
from collections.abc import Sequence

from attest.errors import BadInput, Unavailable
from enclave.contract.service import PEERS_INSIDE
from enclave.jail.spec import Listen

MAX_LISTENERS = 900  # the jail makes them all at once, within the usual 1,024 descriptors

_IP_FREEBIND = 15
_LOOPBACK_INDEX = 1
_FAMILIES: dict[int, int] = {4: socket.AF_INET, 6: socket.AF_INET6}
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def sockets_needed(listeners: Sequence[Listen]) -> list[tuple[int, int]]:
    """The family and type of a routing socket, and of one for each listener."""
    if len(listeners) > MAX_LISTENERS:
        raise BadInput(
            f"A jail takes {MAX_LISTENERS} listeners at most, not {len(listeners)}.",
            "Replace network rules for single hosts with a wildcard.",
        )
    return [(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_CLOEXEC)] + [
        (_FAMILIES[_address(each).version], _type(each)) for each in listeners
    ]


def _type(listener: Listen) -> int:
    kind = socket.SOCK_DGRAM if listener.udp else socket.SOCK_STREAM
    return kind if listener.inherited else kind | socket.SOCK_CLOEXEC


def bind_listeners(
    listeners: Sequence[Listen], sockets: Sequence[socket.socket]
) -> dict[Listen, socket.socket]:
    """Set up the `sockets` that `sockets_needed` asked for."""
    routing, *unbound = sockets
    bound = dict(zip(listeners, unbound, strict=True))
    # A wildcard holds its port on every address, and a listener on one address must go before it.
    wide = {each.port for each in listeners if _address(each).is_unspecified}
    shared = wide & {each.port for each in listeners if each.address.startswith(PEERS_INSIDE)}
    with routing:
        for listener, each in bound.items():
            address = _address(listener)
            try:
                if not (address.is_loopback or address.is_unspecified):
                    _route_to_loopback(routing, address)
                each.setblocking(False)
                each.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
                if each.family == socket.AF_INET6:
                    each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                if listener.port in shared:
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                each.bind((listener.address, listener.port))
                if not listener.udp:
                    each.listen(socket.SOMAXCONN)
            except OSError as error:
                raise Unavailable(
                    f"Cannot listen on {address} port {listener.port} in the jail: "
                    f"{error.strerror}.",
                    "Use an ordinary unicast address in the network rule.",
                ) from None
    return bound


def _route_to_loopback(routing: socket.socket, address: _Address) -> None:
    """As `ip route replace local ADDRESS dev lo`.

    An address on the interface would make getaddrinfo's AI_ADDRCONFIG drop the other family.
    """
    new_route, request_ack_replace_create = 24, 0x505
    local_table, static, host_scope, local_type = 255, 4, 254, 2
    destination, interface = 1, 4
    route = bytes((_FAMILIES[address.version], address.max_prefixlen, 0, 0))
    route += struct.pack("<4BI", local_table, static, host_scope, local_type, 0)
    route += struct.pack("<2H", 4 + len(address.packed), destination) + address.packed
    route += struct.pack("<2HI", 8, interface, _LOOPBACK_INDEX)
    header = struct.pack("<I2H2I", 16 + len(route), new_route, request_ack_replace_create, 0, 0)
    # Naming the kernel as the recipient makes it judge our rights, not those of the socket's maker.
    routing.sendto(header + route, (0, 0))
    (result,) = struct.unpack_from("<i", routing.recv(4096, socket.MSG_DONTWAIT), 16)
    if result:
        raise OSError(-result, os.strerror(-result))


def _address(listener: Listen) -> _Address:
    if not 0 < listener.port < 65536:
        raise BadInput(f"A jail cannot listen on port {listener.port}.", "Use 1 to 65535.")
    try:
        return ipaddress.ip_address(listener.address)
    except ValueError:
        raise BadInput(f"A jail listens on IP addresses, not on {listener.address!r}.") from None
