"""Serving an open broker."""

import asyncio
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from attest.base.certificates import Credential
from attest.base.net.connect_to import ConnectTo
from attest.base.net.hosts import as_name, authority
from attest.base.net.urls import parse_url
from attest.base.serving import log, log_crash
from attest.broker.http.admin_routes import admin_routes
from attest.broker.http.handling import Route, Router, Routes
from attest.broker.http.listener import Address, Certificates, Listener, Tenant
from attest.broker.http.public_routes import PublicRoutes
from attest.broker.leases.approvals import expire_overdue
from attest.broker.leases.notices import Announcer
from attest.broker.leases.webhook import announce_waiting
from attest.broker.service import Broker
from attest.broker.store.encryption import private_key
from attest.broker.store.schema import Queries
from attest.errors import BadInput, Problem
from attest.wire import kbs

_TIDY_EVERY = 10.0
_REFRESH_EVERY = 60.0
_SETTINGS_EVERY = 0.5  # so that a host which another process allows is soon relayed here too
_EXCHANGE = 2.0  # seconds that a drain allows a guest between two of its requests
_MAX_RELAYED_HEADERS = 64


class Server(NamedTuple):
    """A broker that is being served: the addresses that it got, and a way to drain it."""

    address: Address
    admin_address: Address | None
    issuer: str
    relay_address: Address | None
    # (delay, timeout): fail /healthz, serve on for `delay` seconds, then finish the open requests.
    drain: Callable[[float, float], Awaitable[None]]

    @property
    def url(self) -> str:
        """The public listener's URL."""
        return _url(self.address)

    @property
    def admin_url(self) -> str | None:
        """The admin listener's URL, if there is one."""
        return _url(self.admin_address) if self.admin_address else None

    @property
    def relay_url(self) -> str | None:
        """The URL of the relay's own listener, if there is one."""
        return _url(self.relay_address) if self.relay_address else None


@asynccontextmanager
async def serve(
    broker: Broker,
    listen: Address | socket.socket,
    admin_listen: Address | socket.socket | None = None,
    *,
    public_url: str | None = None,
    relay_listen: Address | socket.socket | None = None,
    connect_to: Sequence[ConnectTo] = (),
) -> AsyncIterator[Server]:
    """`public_url` is where other services find the broker: tokens' `iss`, and a name for TLS.

    The relay shares `listen`, and has `relay_listen` to itself. `connect_to` reroutes its calls.
    """
    core = broker.core
    public_address = parse_url(public_url or kbs.BROKER_NAME, "The public URL")
    issuer = public_address.origin
    if not issuer.isascii():
        raise BadInput("The public URL is not ASCII.", "Write its host in the xn-- form.")
    names = [kbs.BROKER_NAME, *([public_address.host] if public_url else [])]

    def read_keys(db: Queries) -> tuple[Credential, bytes]:
        core.settings(db)  # which notes the hosts that are relayed
        relay_key = core.master.get(db, "key/relay") if core.identity.relay_key else b""
        return Credential.from_pem(core.master.get(db, "key/ca").decode()), relay_key

    async def refresh() -> None:
        for problem in await core.platforms.refresh(core.now()):
            log.warning("Cannot refresh collateral: %s", problem.cause)

    async def renew_vault_token() -> None:
        if vault := (await core.store.read(core.settings)).vault:
            await vault.keep_alive()

    ca, relay_key = await core.store.read(read_keys)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(core.refusals.flush)
        usual = sys.unraisablehook
        # `ssl` prints a server name that is not ASCII, which would let anyone write to the log.
        sys.unraisablehook = lambda it: it.exc_type is UnicodeDecodeError or usual(it)
        stack.callback(setattr, sys, "unraisablehook", usual)
        listeners = _Listeners(broker, relay_key, connect_to, stack)
        certificates = Certificates(ca, names, listeners.tenant)
        probes: Routes = {  # every listener has these, and they need no credential
            ("GET", "/healthz"): Route("health", lambda _: broker.health()),
            ("GET", "/livez"): Route("alive", lambda _: broker.liveness()),
        }
        router = Router(PublicRoutes(broker, issuer).table | probes)
        public = Listener(router, certificates)
        address, admin_address, relay_address = await listeners.start(public, listen), None, None
        if admin_listen is not None:
            routes = admin_routes(broker, router, public) | probes
            admin = Listener(Router(routes), Certificates(ca, names))
            admin_address = await listeners.start(admin, admin_listen)
        if relay_listen is not None:
            relay = Listener(Router(probes), certificates)
            relay_address = await listeners.start(relay, relay_listen)
        for task, period in (
            (lambda: core.store.read(core.settings), _SETTINGS_EVERY),
            (broker.note_clock_step, _SETTINGS_EVERY),
            (lambda: expire_overdue(core), _SETTINGS_EVERY),
            (lambda: announce_waiting(core), _SETTINGS_EVERY),
            (broker.tidy, _TIDY_EVERY),
            (refresh, _REFRESH_EVERY),
            (Announcer(core).announce, _REFRESH_EVERY),
            (renew_vault_token, _REFRESH_EVERY),
        ):
            stack.push_async_callback(_cancel, asyncio.create_task(_repeat(task, period)))
        yield Server(address, admin_address, issuer, relay_address, listeners.drain)


class _Listeners:
    """A broker's listeners. The relay's has no socket, and is loaded at its first connection."""

    def __init__(
        self, broker: Broker, key: bytes, connect_to: Sequence[ConnectTo], stack: AsyncExitStack
    ) -> None:
        self._broker, self._key, self._connect_to, self._stack = broker, key, connect_to, stack
        self._started: list[Listener] = []
        self._tenants: dict[str, Tenant] = {}
        self._relay: Listener | None = None
        self._relay_cleanup = stack.push_async_exit(AsyncExitStack())  # so that it stops last

    async def start(self, listener: Listener, where: Address | socket.socket) -> Address:
        address = await listener.start(where)
        self._stack.push_async_callback(listener.stop)
        self._started.append(listener)
        return address

    async def drain(self, delay: float, timeout: float) -> None:
        self._broker.draining = True
        await asyncio.sleep(delay)
        for listener in (started := self._started):
            listener.stop_accepting()
        began = time.monotonic()
        while (waited := time.monotonic() - began) < timeout:
            busy = any(one.open_requests or (one.peers and waited < _EXCHANGE) for one in started)
            if relay := self._relay:
                relay.keeps_alive = False
            if not (busy or (relay and relay.open_requests)):
                return
            await asyncio.sleep(0.02)

    def tenant(self, server_name: str) -> Tenant | None:
        """The relay, for a host that the policy relays, or once did, so its callers hear why."""
        host = as_name(server_name.encode()) or ""
        if host not in self._tenants and self._key and host in self._broker.core.relayed_hosts:
            from attest.relay.authority import issuer_for

            certificates = Certificates(issuer_for(private_key(self._key), host), [host])
            self._relay = self._relay or self._start_relay(certificates)
            self._tenants[host] = Tenant(host, certificates, self._relay)
        return self._tenants.get(host)

    def _start_relay(self, certificates: Certificates) -> Listener:
        from attest.broker.leases.ledger import StoreLedger
        from attest.relay.server import Relay
        from attest.relay.upstream import Upstreams

        ledger = StoreLedger(self._broker.core, self._broker.secret_source)
        relay = Relay(ledger, Upstreams(self._connect_to, self._broker.core.proxy))
        listener = Listener(relay, certificates, max_headers=_MAX_RELAYED_HEADERS)
        self._relay_cleanup.push_async_callback(listener.stop)
        self._relay_cleanup.push_async_callback(relay.close)
        return listener


async def _repeat(task: Callable[[], Awaitable[object]], period: float) -> None:
    while True:
        await asyncio.sleep(period)
        try:
            await task()
        except Problem as problem:
            log.warning("%s", problem.cause)
        except Exception as error:  # noqa: BLE001 (one failure must not end the upkeep)
            log_crash("upkeep", error)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _url(address: Address) -> str:
    return f"https://{authority(*address)}"
