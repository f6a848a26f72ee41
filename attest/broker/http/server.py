"""Serving an open broker."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from attest.base.certificates import Credential
from attest.base.net.connect_to import ConnectTo
from attest.base.net.hosts import authority
from attest.base.net.urls import parse_url
from attest.base.serving import log, log_crash
from attest.broker.http.admin_routes import admin_routes
from attest.broker.http.handling import Route, Router, Routes
from attest.broker.http.listener import Address, Certificates, Listener
from attest.broker.http.metrics import metrics_text
from attest.broker.http.public_routes import PublicRoutes
from attest.broker.http.relay_dispatch import RelayDispatcher
from attest.broker.leases.notices import Announcer
from attest.broker.service import Broker
from attest.errors import BadInput, Problem
from attest.wire import kbs

_TIDY_EVERY = 10.0
_REFRESH_EVERY = 60.0
_SETTINGS_EVERY = 0.5  # so that a host which another process allows is soon relayed here too
_EXCHANGE = 2.0  # seconds that a drain allows a guest between two of its requests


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
    ca = Credential.from_pem(
        (await core.store.read(lambda db: core.master.get(db, "key/ca"))).decode()
    )
    names = [kbs.BROKER_NAME, *([public_address.host] if public_url else [])]

    async def read_settings() -> None:
        await core.store.read(core.settings)

    async def refresh() -> None:
        for problem in await core.platforms.refresh(core.now()):
            log.warning("Cannot refresh collateral: %s", problem.cause)

    async def renew_vault_token() -> None:
        if vault := (await core.store.read(core.settings)).vault:
            await vault.renew_token()

    async with AsyncExitStack() as stack:
        stack.push_async_callback(core.refusals.flush)
        dispatcher = await stack.enter_async_context(RelayDispatcher(broker, connect_to))
        certificates = Certificates(ca, names, dispatcher.tenant)
        router = Router(PublicRoutes(broker, issuer).table | _probes(broker))
        public = Listener(router, certificates)
        address, admin_address = await public.start(listen), None
        stack.push_async_callback(public.stop)
        listeners = [public]
        if admin_listen is not None:
            routes = admin_routes(core, lambda: metrics_text(broker, router, public))
            admin = Listener(Router(routes | _probes(broker)), Certificates(ca, names))
            admin_address = await admin.start(admin_listen)
            stack.push_async_callback(admin.stop)
            listeners.append(admin)
        relay_address = None
        if relay_listen is not None:
            relay = Listener(Router(_probes(broker)), certificates)
            relay_address = await relay.start(relay_listen)
            stack.push_async_callback(relay.stop)
            listeners.append(relay)
        for task, period in (
            (read_settings, _SETTINGS_EVERY),
            (broker.note_clock_step, _SETTINGS_EVERY),
            (broker.tidy, _TIDY_EVERY),
            (refresh, _REFRESH_EVERY),
            (Announcer(core).announce, _REFRESH_EVERY),
            (renew_vault_token, _REFRESH_EVERY),
        ):
            stack.push_async_callback(_cancel, asyncio.create_task(_repeat(task, period)))
        drain = partial(_drain, broker, listeners, dispatcher)
        yield Server(address, admin_address, issuer, relay_address, drain)


def _probes(broker: Broker) -> Routes:
    """Every listener has these, and they need no credential."""
    return {
        ("GET", "/healthz"): Route("health", lambda _: broker.health()),
        ("GET", "/livez"): Route("alive", lambda _: broker.liveness()),
    }


async def _drain(
    broker: Broker,
    listeners: Sequence[Listener],
    dispatcher: RelayDispatcher,
    delay: float,
    timeout: float,
) -> None:
    broker.draining = True
    await asyncio.sleep(delay)
    for listener in listeners:
        listener.stop_accepting()
    loop = asyncio.get_running_loop()
    began = loop.time()
    while (waited := loop.time() - began) < timeout:
        busy = any(each.open_requests or (each.peers and waited < _EXCHANGE) for each in listeners)
        if relay := dispatcher.listener:
            relay.keeps_alive = False
        if not (busy or (relay and relay.open_requests)):
            return
        await asyncio.sleep(0.02)


async def _repeat(task: Callable[[], Awaitable[None]], period: float) -> None:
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
