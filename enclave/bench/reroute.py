"""`--connect-to` for an agent with no gateway: `python reroute.py ROUTES ENTRY [ARG...]`.

A hosts file can change an address but not a port, and a forwarder would slow the baseline. So the
hosts file gives each rerouted name a loopback address, and this swaps it at `connect`. A client
that bypasses Python's sockets finds nothing listening there.
"""

import json
import os
import runpy
import socket
import sys
from typing import Any


def _main() -> None:
    routes = {(a, b): (c, d) for a, b, c, d in json.loads(sys.argv[1])}

    def patch(name: str) -> None:
        def connect(self: socket.socket, address: Any) -> object:
            return original(self, routes.get(address, address))

        original = getattr(socket.socket, name)
        setattr(socket.socket, name, connect)

    patch("connect")
    patch("connect_ex")
    del sys.argv[:2]
    entry = sys.argv[0]
    if entry.endswith(".py"):
        sys.path[0] = os.path.dirname(os.path.abspath(entry))
        runpy.run_path(entry, run_name="__main__")
    else:
        sys.path[0] = os.getcwd()
        runpy.run_module(entry, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
