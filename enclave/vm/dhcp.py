"""Gives a rented VM's network card its address (RFC 2131), so that the carrier can reach it.

The answers are the host's word. They set one address and one route, and nothing else. The lease is
never renewed: Azure's last as long as the VM.
"""

import fcntl
import os
import socket
import struct
import time
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

from attest.errors import Unavailable

ATTEMPTS = 30
REPLY_SECONDS = 2

_CLIENT_PORT, _SERVER_PORT = 68, 67
_HEADER = struct.Struct("!BBBx4s2xH4x4s8x16s192x4s")
_COOKIE = bytes([99, 130, 83, 99])
_BROADCAST_REPLY = 0x8000
_SMALLEST_MESSAGE = 300
_DISCOVER, _OFFER, _REQUEST, _ACK = b"\1", b"\2", b"\3", b"\5"
_PAD, _MASK, _ROUTER, _ADDRESS, _TYPE, _SERVER, _WANTED, _END = 0, 1, 3, 50, 53, 54, 55, 255
_SET_FLAGS, _SET_ADDRESS, _SET_MASK, _GET_HARDWARE, _ADD_ROUTE = (
    0x8914,
    0x8916,
    0x891C,
    0x8927,
    0x890B,
)
_UP, _VIA_GATEWAY = 1, 2


class Lease(NamedTuple):
    """What a server's reply offers or grants. Each is four bytes."""

    address: bytes
    mask: bytes
    router: bytes
    server: bytes


def configure() -> IPv4Address:
    """Bring the first card up and return its address. It blocks, for three minutes at most."""
    for _ in range(ATTEMPTS):
        cards = [name for _, name in sorted(socket.if_nameindex()) if name != "lo"]
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as link:
            if cards and (lease := _ask(link, cards[0].encode())):
                _apply(link, cards[0].encode(), lease)
                return IPv4Address(lease.address)
        time.sleep(REPLY_SECONDS)
    raise Unavailable("No DHCP server gave this VM an address.", "Check the VM's network card.")


def read_reply(message: bytes, exchange: bytes, kind: bytes) -> Lease | None:
    """The lease in a reply of this kind to this exchange, or None for anything else."""
    if len(message) < _HEADER.size:
        return None
    operation, _, _, answered, _, address, _, cookie = _HEADER.unpack_from(message)
    options, at = {}, _HEADER.size
    while at + 1 < len(message) and (code := message[at]) != _END:
        length = 1 if code == _PAD else 2 + message[at + 1]
        options[code], at = message[at + 2 : at + length], at + length
    lease = Lease(address, *(options.get(code, b"")[:4] for code in (_MASK, _ROUTER, _SERVER)))
    is_ours = (operation, answered, cookie, options.get(_TYPE)) == (2, exchange, _COOKIE, kind)
    return lease if is_ours and all(len(part) == 4 for part in lease) else None


def _ask(link: socket.socket, card: bytes) -> Lease | None:
    fcntl.ioctl(link, _SET_FLAGS, struct.pack("16sH22x", card, _UP))
    hardware = fcntl.ioctl(link, _GET_HARDWARE, struct.pack("16s24x", card))[18:24]
    link.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, card)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    link.bind(("", _CLIENT_PORT))
    exchange = os.urandom(4)

    def send(options: dict[int, bytes], answer: bytes) -> Lease | None:
        message = _HEADER.pack(1, 1, 6, exchange, _BROADCAST_REPLY, b"", hardware, _COOKIE)
        for code, value in {**options, _WANTED: bytes([_MASK, _ROUTER])}.items():
            message += bytes([code, len(value)]) + value
        message = (message + bytes([_END])).ljust(_SMALLEST_MESSAGE, b"\0")
        link.sendto(message, ("<broadcast>", _SERVER_PORT))
        deadline = time.monotonic() + REPLY_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            link.settimeout(left)
            if lease := read_reply(link.recv(2048), exchange, answer):
                return lease
        return None

    offer = send({_TYPE: _DISCOVER}, _OFFER)
    return offer and send({_TYPE: _REQUEST, _ADDRESS: offer.address, _SERVER: offer.server}, _ACK)


def _apply(link: socket.socket, card: bytes, lease: Lease) -> None:
    def sockaddr(address: bytes) -> bytes:
        return struct.pack("H2x4s8x", socket.AF_INET, address)

    for request, value in ((_SET_ADDRESS, lease.address), (_SET_MASK, lease.mask)):
        fcntl.ioctl(link, request, struct.pack("16s24s", card, sockaddr(value)))
    anywhere, flags = sockaddr(bytes(4)), _UP | _VIA_GATEWAY
    route = struct.pack("8x16s16s16sH62x", anywhere, sockaddr(lease.router), anywhere, flags)
    fcntl.ioctl(link, _ADD_ROUTE, route)
