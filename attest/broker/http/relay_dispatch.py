"""Hands the relay each connection whose TLS server name the policy relays.

So the relay needs no address of its own, and is not even imported until its first connection.
"""

import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Self

from attest.base.net.connect_to import ConnectTo
from attest.base.net.hosts import as_name
from attest.broker.core import private_key
from attest.broker.http.listener import Certificates, Listener, Tenant
from attest.broker.service import Broker
from attest.broker.store.schema import Queries

MAX_HEADERS = 64


class RelayDispatcher:
    """Starts the relay on demand, and gives each relayed host its certificates."""

    def __init__(self, broker: Broker, connect_to: Sequence[ConnectTo]) -> None:
        self._broker, self._connect_to = broker, connect_to
        self._tenants: dict[str, Tenant] = {}
        self.listener: Listener | None = None
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        core = self._broker.core

        def read(db: Queries) -> bytes:
            core.settings(db)
            return core.master.get(db, "key/relay") if core.identity.relay_key else b""

        self._key = await core.store.read(read)
        usual = sys.unraisablehook
        # `ssl` prints a server name that is not ASCII, which would let anyone write to the log.
        sys.unraisablehook = lambda it: it.exc_type is UnicodeDecodeError or usual(it)
        self._stack.callback(setattr, sys, "unraisablehook", usual)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def tenant(self, server_name: str) -> Tenant | None:
        """A host that the policy drops keeps its tenant, so that its callers are told why."""
        host = as_name(server_name.encode()) or ""
        if host not in self._tenants and self._key and host in self._broker.core.relayed_hosts:
            from attest.relay.authority import issuer_for

            certificates = Certificates(issuer_for(private_key(self._key), host), [host])
            self.listener = self.listener or self._start(certificates)
            self._tenants[host] = Tenant(host, certificates, self.listener)
        return self._tenants.get(host)

    def _start(self, certificates: Certificates) -> Listener:
        from attest.broker.leases.ledger import StoreLedger
        from attest.relay.server import Relay
        from attest.relay.upstream import Upstreams

        broker = self._broker
        ledger = StoreLedger(broker.core, broker.secret_source)
        relay = Relay(ledger, Upstreams(self._connect_to, broker.core.proxy))
        listener = Listener(relay, certificates, max_headers=MAX_HEADERS)
        self._stack.push_async_callback(listener.stop)
        self._stack.push_async_callback(relay.close)
        return listener
