"""The carrier of a rented VM, which has no qemu of ours: the first TCP connection from a host."""

import socket
from contextlib import suppress

from enclave.carrier.prelude import MAGIC, TCP_PORT
from enclave.carrier.pumps import keep_alive
from enclave.vm import dhcp

GREETING_SECONDS = 5.0


def wait_for_host() -> int:
    """Get an address, and listen until a host has come. No port is open after that."""
    dhcp.configure()
    with socket.create_server(("", TCP_PORT)) as listener:
        return first_host(listener)


def first_host(listener: socket.socket) -> int:
    """The first connection that starts as a host does. A port scan does not use up the VM."""
    while True:
        with suppress(OSError), listener.accept()[0] as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(MAGIC))
            connection.settimeout(GREETING_SECONDS)
            if connection.recv(len(MAGIC), socket.MSG_PEEK)[:-2] == MAGIC[:-2]:  # of any version
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
                connection.setblocking(True)
                keep_alive(connection)
                return connection.detach()
