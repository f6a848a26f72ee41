"""Choosing among a broker's addresses.

The guest's TLS hides from the gateway whether a replica hung or said 503. So with several
addresses, each connection starts from the next in turn, and goes to the first whose health check
passes. A retry then meets another replica.
"""

import asyncio
import functools
import os
import socket
import ssl
from collections import deque
from collections.abc import Sequence

from attest.errors import Unavailable
from attest.wire.kbs import BROKER_NAME
from enclave.guest.broker import pinned_context
from enclave.services.gateway.dial import STAGGER_SECONDS, Dialler

Address = tuple[str, int]

CONNECT_SECONDS = 4.0
_HEALTH = f"GET /healthz HTTP/1.1\r\nHost: {BROKER_NAME}\r\n\r\n".encode()


class Replicas:
    """Connects to one of the addresses of a broker or a relay."""

    def __init__(
        self, what: str, addresses: Sequence[Address], dialler: Dialler, ca: str | None
    ) -> None:
        """Without the broker's `ca`, they are tried in the order given."""
        self._what, self._dialler = what, dialler
        self._addresses = deque(addresses)
        self._ca = ca if len(addresses) > 1 else None
        if self._ca:
            self._addresses.rotate(os.urandom(1)[0])  # so that hosts with one list share the load

    async def connect(self) -> socket.socket:
        order = list(self._addresses)
        if self._ca:
            self._addresses.rotate(-1)
            # If none is ready, connect all the same, so that the guest is told why.
            if ready := await self._first_ready(order):
                order.sort(key=lambda address: address != ready)
        failures = []
        for host, port in order:
            try:
                return await self._dial((host, port))
            except Unavailable as problem:
                failures.append(f"{host} port {port}: {problem.cause}")
        tried = "; nor at ".join(failures) or "any address"
        raise Unavailable(f"Cannot reach the {self._what} at {tried}.")

    async def _first_ready(self, order: list[Address]) -> Address | None:
        """Ask the next as soon as one says no, or has kept silent for a moment."""
        unasked = deque(order)
        asking: set[asyncio.Task[Address | None]] = set()
        try:
            while unasked or asking:
                if unasked:
                    asking.add(asyncio.create_task(self._if_ready(unasked.popleft())))
                answered, asking = await asyncio.wait(
                    asking,
                    timeout=STAGGER_SECONDS if unasked else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if ready := next(filter(None, (each.result() for each in answered)), None):
                    return ready
            return None
        finally:
            for task in asking:
                task.cancel()

    async def _if_ready(self, address: Address) -> Address | None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                reader, writer = await asyncio.open_connection(
                    sock=await self._dial(address), ssl=self._tls, server_hostname=BROKER_NAME
                )
                try:
                    writer.write(_HEALTH)
                    status = await reader.readexactly(len(b"HTTP/1.1 200"))
                finally:
                    writer.transport.abort()
        except (Unavailable, OSError, EOFError):
            return None
        return address if status == b"HTTP/1.1 200" else None

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        return pinned_context(self._ca or "")

    async def _dial(self, address: Address) -> socket.socket:
        return await self._dialler.dial(*address, private=True, timeout=CONNECT_SECONDS)
