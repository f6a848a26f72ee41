"""What the host itself asks a broker."""

import asyncio
import socket
from collections.abc import Sequence
from typing import Any

from attest.base.net.proxy import Proxy
from attest.errors import Refused, Unavailable
from attest.identity import BrokerIdentity
from attest.wire import kbs
from enclave.events.report import Ending
from enclave.guest.broker import BrokerConnection, pinned_context
from enclave.guest.failures import Failure, Refusal
from enclave.run.addresses import Address
from enclave.services.gateway.dial import Dialler

_TIMEOUT = 5.0
_RECEIPT_PAUSES = (0, 0.2, 0.5, 1, 2, 4)
_MAX_REPLY_BYTES = 17 * 1024 * 1024  # a receipt, as a JSON string


async def ask_about_lease(
    brokers: Sequence[Address], identity: BrokerIdentity, lease: str, proxy: Proxy | None = None
) -> Ending | float | None:
    """The broker's reason if it has withdrawn the lease, or else the time on its lease clock.

    None means an outage, which is no verdict, or a broker that does not tell its time.
    """
    standing = await _ask(brokers, identity, proxy, f"{kbs.LEASES_PATH}/{lease}")
    if standing is None:
        return None
    if standing["live"] is True:
        return standing.get("now")
    return Ending("lease-lost", standing["code"], standing["detail"])


async def fetch_receipt(
    brokers: Sequence[Address], identity: BrokerIdentity, countersignature: str, proxy: Proxy | None
) -> bytes | None:
    """Patient enough for a broker to restart."""
    body = {"countersignature": countersignature}
    for pause in _RECEIPT_PAUSES:
        await asyncio.sleep(pause)
        if reply := await _ask(brokers, identity, proxy, kbs.RECEIPT_PATH, body):
            return str(reply["receipt"]).encode()
    return None


async def close_late(
    brokers: Sequence[Address], identity: BrokerIdentity, request: object, proxy: Proxy | None
) -> str:
    """Hand in a kept closing statement, and return the broker's countersignature."""
    reply = await _ask(brokers, identity, proxy, kbs.CLOSE_PATH, request, refusable=True)
    if reply is None:
        raise Unavailable(
            "No broker answered, or none was the one that the run's bundle pins.",
            "Check the address, and that `enclave broker serve` is running. Then try again.",
        )
    return str(reply["countersignature"])


async def _ask(
    brokers: Sequence[Address],
    identity: BrokerIdentity,
    proxy: Proxy | None,
    path: str,
    body: object = None,
    *,
    refusable: bool = False,
) -> dict[str, Any] | None:
    """The first answer that any of them gives. With `refusable`, a refusal is raised as one."""

    def ask(connection: socket.socket) -> dict[str, Any]:
        connection.settimeout(_TIMEOUT)
        with connection, BrokerConnection(connection, pinned_context(identity.ca)) as broker:
            broker.max_reply_bytes = _MAX_REPLY_BYTES
            return broker.request(path, body)

    for address in brokers:
        try:
            connection = await Dialler(proxy=proxy).dial(*address, private=True, timeout=_TIMEOUT)
            return await asyncio.to_thread(ask, connection)
        except Refusal as refusal:
            if refusable and refusal.code != "impostor-broker":
                raise Refused(refusal.code, refusal.cause, refusal.remedy) from None
        except (Failure, Unavailable, OSError, ValueError, LookupError):
            continue
    return None
