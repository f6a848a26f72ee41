"""The listeners for other agents' names. The jail may not bind a port as low as 80 itself."""

import os
import socket
from contextlib import suppress

from enclave.contract.service import PEERS_INSIDE, Address


def inherited_listeners() -> dict[Address, socket.socket]:
    """Those that the runner bound, and left open in this process."""
    found: dict[Address, socket.socket] = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it is no socket
            each = socket.socket(fileno=number)
            if each.family == socket.AF_INET and each.getsockname()[0].startswith(PEERS_INSIDE):
                found[each.getsockname()] = each
            else:
                each.detach()
    return found
