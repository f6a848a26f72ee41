"""Tells the agent who called, by the address that it sees a connection come from.

Each connection gets a random loopback address and port, of 2**38. So no address is used again for
another caller, as a port alone would be. It is never 127.0.0.1, from which uvicorn and others
would believe a caller's X-Forwarded-For; and to forge that header, a caller must guess an address.
"""

import os
from collections import deque

from enclave.contract.service import Address

REMEMBERED = 4096  # closed connections, whose requests the agent may still be working on

Identity = tuple[str, str]  # as in `allow`, and the SPIFFE id


class Callers:
    """`at` may be called from any thread."""

    def __init__(self) -> None:
        self._known: dict[Address, Identity | None] = {}
        self._closed: deque[Address] = deque()

    def assign(self, identity: Identity | None) -> Address:
        """A new address for a caller, who has no identity on a public port."""
        while True:
            a, b, c, high, low = os.urandom(5)
            address = f"127.{a | 128}.{b}.{c}", (high | 128) << 8 | low
            if c != 255 and address not in self._known:  # the last of all is for broadcasts
                self._known[address] = identity
                return address

    def release(self, address: Address) -> None:
        self._closed.append(address)
        if len(self._closed) > REMEMBERED:
            self.forget(self._closed.popleft())

    def forget(self, address: Address) -> None:
        self._known.pop(address, None)

    def at(self, address: Address) -> Identity | None:
        """Raises `KeyError` for an address that no caller was given."""
        return self._known[address]
