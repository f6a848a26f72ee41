"""`--connect-to` for an agent with no gateway: `python reroute.py ROUTES PYTHON_ARG...`.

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
    option = sys.argv.pop(0) if sys.argv[0] in ("-c", "-m") else None
    entry = sys.argv[0]
    sys.path[0] = os.getcwd() if option else os.path.dirname(os.path.abspath(entry))
    if option == "-c":
        exec(entry, {"__name__": "__main__"})  # noqa: S102
    elif option == "-m":
        runpy.run_module(entry, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(entry, run_name="__main__")


if __name__ == "__main__":
    _main()
