"""Finds the VM's end of the carrier: a virtio-serial port, or else one TCP connection."""

import os
import select
import time

from enclave.carrier.prelude import PORT_NAME

_POLL_SECONDS = 0.01
_VIRTIO_CONSOLE = b"0x0003\n"


def open_carrier() -> int:
    """A blocking descriptor, on which the host has started to speak."""
    if _VIRTIO_CONSOLE not in _attributes("/sys/bus/virtio/devices", "device"):
        from enclave.vm.rented import wait_for_host

        return wait_for_host()
    wanted = f"{PORT_NAME}\n".encode()
    # The device names its ports a moment after it appears.
    while not (name := _attributes("/sys/class/virtio-ports", "name").get(wanted)):
        time.sleep(_POLL_SECONDS)
    port = os.open(f"/dev/{name}", os.O_RDWR)
    poller = select.poll()
    poller.register(port, select.POLLIN)
    # Until the device has said that the host's end is open, a read would give an end of file.
    while not poller.poll()[0][1] & select.POLLIN:
        time.sleep(_POLL_SECONDS)
    return port


def _attributes(folder: str, attribute: str) -> dict[bytes, str]:
    """The devices in a folder of sysfs, by the value of one attribute."""
    found = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if os.path.exists(path := f"{folder}/{name}/{attribute}"):
            with open(path, "rb") as file:
                found[file.read()] = name
    return found
