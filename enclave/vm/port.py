"""Finds the VM's end of the carrier: a virtio-serial port, or else one TCP connection."""

import os
import select
import socket
import time
from contextlib import suppress
from pathlib import Path

from enclave.carrier.prelude import MAGIC, PORT_NAME, TCP_PORT, keep_alive

GREETING_SECONDS = 5.0
_POLL_SECONDS = 0.01
_VIRTIO_CONSOLE = "0x0003\n"


def open_carrier() -> int:
    """A blocking descriptor, on which the host has started to speak."""
    devices = Path("/sys/bus/virtio/devices").glob("*/device")
    if any(device.read_text() == _VIRTIO_CONSOLE for device in devices):
        return _virtio_port()
    from enclave.vm import dhcp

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


def _virtio_port() -> int:
    while not (name := _port_name()):  # the device names its ports a moment after it appears
        time.sleep(_POLL_SECONDS)
    port = os.open(f"/dev/{name}", os.O_RDWR)
    poller = select.poll()
    poller.register(port, select.POLLIN)
    # Until the device has said that the host's end is open, a read would give an end of file.
    while not poller.poll()[0][1] & select.POLLIN:
        time.sleep(_POLL_SECONDS)
    return port


def _port_name() -> str | None:
    for file in Path("/sys/class/virtio-ports").glob("*/name"):
        if file.read_text().strip() == PORT_NAME:
            return file.parent.name
    return None
