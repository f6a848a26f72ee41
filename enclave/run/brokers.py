"""What the host itself asks a broker."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from attest.base.net.proxy import Proxy
from attest.errors import Refused, Unavailable
from attest.identity import BrokerIdentity
from attest.wire import kbs
from enclave.events.report import Ending
from enclave.guest.broker import BrokerConnection, pinned_context
from enclave.guest.failures import Failure, Refusal
from enclave.services.gateway.dial import Dialler

_TIMEOUT = 5.0
_RECEIPT_PAUSES = (0, 0.2, 0.5, 1, 2, 4)
_MAX_REPLY_BYTES = 17 * 1024 * 1024  # a receipt, as a JSON string


class Brokers(NamedTuple):
    """The replicas of one broker. Each question goes to the first that answers."""

    addresses: Sequence[tuple[str, int]]
    identity: BrokerIdentity
    proxy: Proxy | None

    async def ask_about_lease(self, lease: str) -> Ending | float | None:
        """The broker's reason if it has withdrawn the lease, or else the time on its lease clock.

        None means an outage, which is no verdict, or a broker that does not tell its time.
        """
        standing = await self._ask(f"{kbs.LEASES_PATH}/{lease}")
        if standing is None:
            return None
        if standing["live"] is True:
            return standing.get("now")
        return Ending("lease-lost", standing["code"], standing["detail"])

    async def fetch_receipt(self, countersignature: str) -> bytes | None:
        """Fetch a closed run's receipt, trying for long enough that a broker can restart."""
        for pause in _RECEIPT_PAUSES:
            await asyncio.sleep(pause)
            if reply := await self._ask(kbs.RECEIPT_PATH, {"countersignature": countersignature}):
                return str(reply["receipt"]).encode()
        return None

    async def fetch_denials(self, lease_statement: str) -> object:
        """The calls that the relay refused under a lease, or None if no broker says so soon."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                reply = await self._ask(kbs.DENIALS_PATH, {"lease": lease_statement})
                return reply and reply["denials"]
        return None

    async def close_late(self, request: object) -> str:
        """Hand in a kept closing statement, and return the broker's countersignature."""
        reply = await self._ask(kbs.CLOSE_PATH, request, refusable=True)
        if reply is None:
            raise Unavailable(
                "No broker answered, or none was the one that the run's bundle pins.",
                "Check the address, and that `enclave broker serve` is running. Then try again.",
            )
        return str(reply["countersignature"])

    async def _ask(
        self, path: str, body: object = None, *, refusable: bool = False
    ) -> dict[str, Any] | None:
        """With `refusable`, a broker's refusal is raised. Otherwise the next broker is asked."""

        def ask(peer: socket.socket) -> dict[str, Any]:
            peer.settimeout(_TIMEOUT)
            # The guest's client, because importing aiohttp would add to every run with a receipt.
            with peer, BrokerConnection(peer, pinned_context(self.identity.ca)) as broker:
                broker.max_reply_bytes = _MAX_REPLY_BYTES
                return broker.request(path, body)

        for address in self.addresses:
            try:
                peer = await Dialler(proxy=self.proxy).dial(
                    *address, private=True, timeout=_TIMEOUT
                )
                return await asyncio.to_thread(ask, peer)
            except Refusal as refusal:
                if refusable and refusal.code != "impostor-broker":
                    raise Refused(refusal.code, refusal.cause, refusal.remedy) from None
            except (Failure, Unavailable, OSError, ValueError, LookupError):
                continue
        return None
