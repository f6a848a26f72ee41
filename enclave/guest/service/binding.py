"""Lets a server bind every address, on a port that a network rule has too.

The gateway listens on that port at the address that stands for the rule's host, so the kernel
would refuse the server. The jail has only loopback, so 127.0.0.1 serves it just as well.
"""

import socket
from collections.abc import Collection
from typing import Any

_NARROWER = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::ffff:127.0.0.1"}  # noqa: S104


def narrow_binds(ports: Collection[int]) -> None:
    """Call it in the agent's process. Another program's `bind` still fails, with EADDRINUSE."""
    original = socket.socket.bind

    def bind(self: socket.socket, address: Any, /) -> None:
        if self.type == socket.SOCK_STREAM and _takes_ipv4(self) and address[1] in ports:
            host = "::" if self.family == socket.AF_INET6 and not address[0] else address[0]
            address = _NARROWER.get(host, host), *address[1:]
        original(self, address)

    socket.socket.bind = bind  # type: ignore[method-assign,assignment]


def _takes_ipv4(each: socket.socket) -> bool:
    if each.family == socket.AF_INET6:
        return not each.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    return each.family == socket.AF_INET
