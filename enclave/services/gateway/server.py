"""Answers at a jail's listeners, and decides what becomes of each look-up and connection."""

import asyncio
import socket
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Self

from attest.base.net.connect_to import ConnectTo, destination
from attest.base.net.hosts import as_address
from attest.base.net.proxy import Proxy
from attest.errors import Refused, Unavailable
from attest.wire.kbs import BROKER_NAME
from enclave.config import NetworkRule
from enclave.events.network import Kind, NetworkEvent, NetworkUsage, Reporter
from enclave.jail.address_plan import BROKER, MAX_WILDCARD_NAMES, AddressBook, NetworkPlan
from enclave.jail.spec import Listen
from enclave.services.gateway import dns
from enclave.services.gateway.dial import Dialler, Resolve, system_resolve
from enclave.services.gateway.replicas import Replicas
from enclave.services.gateway.tls import OpeningCheck
from enclave.services.gateway.tunnel import Pipes, Tunnel, hung_up, is_readable, reset

MAX_CONNECTIONS = 256
MAX_BROKER_CONNECTIONS = 16  # counted apart, so that a busy agent cannot crowd out a renewal
CONNECT_SECONDS = 30.0
DRAIN_SECONDS = 10.0  # for which an exited agent's last bytes may make no progress
_RETRY_SECONDS = 0.1
_TLS_HANDSHAKE = b"\x16"
WITHDRAWN = "its rule was withdrawn from this run"
_UNLISTED = "no [[network]] rule allows it"

# Each client's socket, with what is serving it: first the task that dials, then the tunnel.
_Clients = dict[socket.socket, "asyncio.Task[None] | Tunnel"]


class Gateway:
    """Serves while its `async with` block lasts. `sockets` stay the caller's to close."""

    def __init__(
        self,
        plan: NetworkPlan,
        sockets: Mapping[Listen, socket.socket],
        *,
        connect_to: Sequence[ConnectTo] = (),
        brokers: Sequence[tuple[str, int]],
        relayed: Collection[str] = (),
        relays: Sequence[tuple[str, int]] = (),
        broker_ca: str | None = None,
        on_event: Callable[[NetworkEvent], None],
        resolve: Resolve = system_resolve,
        proxy: Proxy | None = None,
        carry: Callable[[str, int], socket.socket] | None = None,
        is_open: Callable[[], bool] = lambda: True,
    ) -> None:
        self.usage = NetworkUsage()
        self.is_draining = False
        self.undelivered = False  # `drain` gave up on bytes that the agent had written
        self._plan = plan
        self._sockets = {listen: sockets[listen] for listen in plan.listeners if listen in sockets}
        self._connect_to, self._carry = connect_to, carry
        self._first_broker = brokers[0] if brokers else (BROKER.address, BROKER.port)
        self._relayed, self._is_open = relayed, is_open
        self._report = Reporter(on_event, self.usage)
        self._book = AddressBook(plan)
        self.host_at = self._book.host_at
        self._dialler = Dialler(resolve, proxy)
        to_owner = Dialler(resolve, proxy)
        self._brokers = Replicas("broker", brokers, to_owner, broker_ca)
        self._relays = Replicas("relay", relays or brokers, to_owner, broker_ca)
        self._pipes = Pipes()
        self._clients: _Clients = {}
        self._broker_clients: _Clients = {}
        self._retries: dict[Listen, asyncio.TimerHandle] = {}
        self._rules = weakref.WeakKeyDictionary[socket.socket, NetworkRule | None]()  # by client
        self._withdrawn: set[NetworkRule] = set()
        self._abandoned: weakref.WeakSet[asyncio.Task[None]] = weakref.WeakSet()  # while dialling
        self._is_cut = False
        self.restrict(None, None, lambda: None)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        for listen in self._sockets:
            self._watch(listen)
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                await self.drain()
        finally:
            for listener in self._sockets.values():
                self._loop.remove_reader(listener)
            for retry in self._retries.values():
                retry.cancel()
            for clients in (self._clients, self._broker_clients):
                self._drop(clients, list(clients))
            self._pipes.close()
            if dialling := list(self._abandoned):
                await asyncio.wait(dialling)

    @property
    def open_connections(self) -> int:
        return len(self._clients)

    def restrict(
        self, connections: int | None, egress: int | None, on_egress_spent: Callable[[], None]
    ) -> None:
        """Bound the connections that are open at once, and the bytes that are sent in all."""
        self.max_connections = connections or MAX_CONNECTIONS
        self._max_egress, self._on_egress_spent = egress, on_egress_spent

    def withdraw(self, rule: NetworkRule) -> int:
        """Refuse what `rule` allowed, even if a wider rule covers it. Return how many it closed."""
        self._withdrawn.add(rule)
        chosen = [each for each in self._clients if self._rules[each] == rule]
        self._drop(self._clients, chosen)
        return len(chosen)

    def cut(self) -> None:
        """Pass nothing more on to any host, not even what the agent has written already."""
        self._is_cut, self.is_draining = True, False
        self._drop(self._clients, list(self._clients))

    async def drain(self) -> None:
        """Deliver what an agent wrote before it exited, for as long as its peer takes bytes."""
        sent, deadline = -1, 0.0
        while self._has_unsent():
            self.is_draining = True
            if sent != self.usage.bytes_sent:
                sent, deadline = self.usage.bytes_sent, self._loop.time() + DRAIN_SECONDS
            elif self._loop.time() > deadline:
                self.undelivered = True
                break
            await asyncio.sleep(0.001)
        self.cut()

    def _drop(self, clients: _Clients, chosen: list[socket.socket]) -> None:
        for client in chosen:
            if isinstance(server := clients[client], Tunnel):
                server.close()
            else:
                server.cancel()
                self._abandoned.add(server)
                del clients[client]
                reset(client)

    def may_send(self, pending: int) -> bool:
        """Whether the egress limit has room for so many more bytes. If not, the run is ended."""
        if self._max_egress is None or self.usage.bytes_sent + pending <= self._max_egress:
            return True
        self._loop.call_soon(self._on_egress_spent)  # not now, in the middle of a tunnel's work
        return False

    def _has_unsent(self) -> bool:
        listeners = (each for listen, each in self._sockets.items() if listen != BROKER)
        return not self._is_cut and (
            any(map(is_readable, listeners))
            or any(
                server.sending if isinstance(server, Tunnel) else _has_payload(client)
                for client, server in self._clients.items()
            )
        )

    def _watch(self, listen: Listen) -> None:
        handle = self._answer_query if listen.udp else self._accept
        self._loop.add_reader(self._sockets[listen].fileno(), handle, listen)

    def _block(self, kind: Kind, host: str, port: int | None, reason: str) -> None:
        self._report(NetworkEvent(False, kind, host, port, reason))

    def _answer_query(self, listen: Listen) -> None:
        resolver = self._sockets[listen]
        with suppress(OSError):  # as on any network, a lost datagram is the client's to repeat
            packet, sender = resolver.recvfrom(dns.MAX_QUERY)
            if query := dns.parse_query(packet):
                resolver.sendto(self._reply_to(query), sender)

    def _reply_to(self, query: dns.Query) -> bytes:
        is_known = query.is_host_name and self._plan.knows(query.name)
        if (why := query.why_unanswerable()) or not is_known:
            self._block("lookup", query.name, None, why or _UNLISTED)
            return query.reply(dns.OK if is_known else dns.NO_SUCH_NAME)
        if address := self._book.address_for(query.name):
            return query.reply(dns.OK, address)
        reason = f"the run has already looked up {MAX_WILDCARD_NAMES:,} names under wildcards"
        self._block("limit", query.name, None, reason)
        return query.reply(dns.SERVER_FAILURE)

    def _accept(self, listen: Listen) -> None:
        try:
            client, _ = self._sockets[listen].accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            # Out of descriptors, say. The listener stays readable, and would keep the loop busy.
            self._loop.remove_reader(self._sockets[listen])
            self._retries[listen] = self._loop.call_later(_RETRY_SECONDS, self._watch, listen)
            reason = f"the runner cannot accept a connection: {error.strerror}"
            self._report(NetworkEvent(True, "unreachable", listen.address, listen.port, reason))
            return
        client.setblocking(False)
        if listen == BROKER:
            self.admit_to_broker(client)
        else:
            host = self.host_at(client.getsockname()[0], listen.port)
            if self._is_open():
                self.admit(client, Listen(host, listen.port))
            else:  # what an enclave preloads has no network
                reset(client)
                self._block("connect", host, listen.port, "the run has not started")

    def admit_to_broker(self, client: socket.socket) -> None:
        """Take over a connection to the broker, from the jail or from a VM's carrier."""
        if self._has_room(client, self._broker_clients, MAX_BROKER_CONNECTIONS, BROKER):
            self._broker_clients[client] = self._loop.create_task(self._reach_broker(client))

    def admit(self, client: socket.socket, wanted: Listen) -> None:
        """Take over a connection that is meant for that host, and judge it."""
        if self._is_cut:
            reset(client)
        elif self._has_room(client, self._clients, self.max_connections, wanted):
            self._rules[client] = rule = self._plan.rule_for(wanted.address, wanted.port)
            reaching = self._reach_host(client, rule, wanted.address, wanted.port)
            self._clients[client] = self._loop.create_task(reaching)
            self.usage.peak_connections = max(self.usage.peak_connections, len(self._clients))

    def _has_room(self, client: socket.socket, clients: _Clients, limit: int, to: Listen) -> bool:
        if len(clients) >= limit:  # the loop takes hang-ups last, and one may have made room
            for each in hung_up(clients):
                if isinstance(tunnel := clients[each], Tunnel):
                    tunnel.read_client()
        if len(clients) < limit:
            return True
        reset(client)
        self._block("limit", to.address, to.port, f"{limit} connections are open already")
        return False

    async def _reach_host(
        self, client: socket.socket, rule: NetworkRule | None, host: str, port: int
    ) -> None:
        try:
            server = await self._dial_allowed(rule, host, port)
        except (Refused, Unavailable) as problem:
            del self._clients[client]
            reset(client)
            if isinstance(problem, Refused):
                kind: Kind = "address" if problem.code == "address" else "connect"
                self._block(kind, host, port, problem.cause)
            else:
                self._report(NetworkEvent(True, "unreachable", host, port, problem.cause))
            return

        def on_close(refusal: Refused | None) -> None:
            del self._clients[client]
            if refusal:
                self._block("tls", host, port, refusal.cause)

        check = OpeningCheck(host)
        tunnel = Tunnel(client, server, check, self._pipes, self.usage, on_close, self.may_send)
        self._clients[client] = tunnel
        self.usage.connections += 1
        try:
            self._report(NetworkEvent(True, "connect", host, port, "connected"))
        finally:
            tunnel.start()

    async def _dial_allowed(self, rule: NetworkRule | None, host: str, port: int) -> socket.socket:
        if rule is None:
            raise Refused("connect", _UNLISTED)
        if rule in self._withdrawn:
            raise Refused("connect", WITHDRAWN)
        if self._carry:  # in a VM, whose host does all that follows
            try:
                return self._carry(host, port)
            except OSError as error:
                raise Unavailable(error.strerror or "it cannot be reached") from None
        if host in self._relayed:  # on any port, and whatever --connect-to says
            return await self._relays.connect()
        host, port, chosen = destination(self._connect_to, host, port)
        private = chosen or rule.private or as_address(rule.host) is not None
        return await self._dialler.dial(
            host, port, private=private, timeout=CONNECT_SECONDS, wildcard=host != rule.host
        )

    async def _reach_broker(self, client: socket.socket) -> None:
        def on_close(refusal: Refused | None) -> None:
            del self._broker_clients[client]
            if refusal:
                self._block("tls", BROKER.address, BROKER.port, refusal.cause)

        try:
            server = await self._brokers.connect()
        except Unavailable as problem:
            on_close(None)
            reset(client)
            self._report(NetworkEvent(True, "broker", *self._first_broker, problem.cause))
            return
        # The relay shares this port. Reached here, it would escape limits and withdrawals.
        check = OpeningCheck(BROKER_NAME)
        tunnel = Tunnel(client, server, check, self._pipes, NetworkUsage(), on_close)
        self._broker_clients[client] = tunnel
        tunnel.start()


def _has_payload(client: socket.socket) -> bool:
    """Whether a client whose host is still being dialled has sent anything but a TLS handshake."""
    try:
        return client.recv(1, socket.MSG_PEEK) not in (b"", _TLS_HANDSHAKE)
    except OSError:
        return False
