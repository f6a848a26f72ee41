"""How the host's side of the carrier starts. It is so plain because no digest is fixed yet.

1. `MAGIC`.
2. The length of the bundle's index, and the index. Its digest is the bundle's measurement.
3. The contents of each file, in the index's order, with nothing between them.

After that, and from the VM's first byte, there are only frames.
"""

import socket
import struct

MAGIC = b"enclave-carrier/1\n"
LENGTH = struct.Struct(">I")

PORT_NAME = "enclave.carrier"  # of the virtio-serial port
TCP_PORT = 7070  # at which a VM that has no such port listens


def sized(data: bytes) -> bytes:
    """Bytes after their length."""
    return LENGTH.pack(len(data)) + data


def keep_alive(connection: socket.socket) -> None:
    """Make a TCP carrier prompt, and have it fail within two minutes if its peer vanishes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        socket.TCP_NODELAY: 1,
        socket.TCP_KEEPIDLE: 30,
        socket.TCP_KEEPINTVL: 10,
        socket.TCP_USER_TIMEOUT: 120_000,
    }
    for option, value in options.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
