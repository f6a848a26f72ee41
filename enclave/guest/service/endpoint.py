"""Decides whose connections reach the agent, and which servers the agent's connections reach.

A caller gets in only if
1. its certificate verifies under the services' root, which the broker's statement named;
2. the port's measured `allow` names it;
3. the broker's latest answer admits it, and that answer has not run out.
The third is checked again for each open connection, at every renewal.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from enclave.contract import service
from enclave.contract.config import Listen
from enclave.contract.service import Reason, Route
from enclave.guest.service.callers import Callers, Identity
from enclave.guest.service.contexts import tls_context
from enclave.guest.service.hop import Dial, Hop
from enclave.guest.service.redirects import SecureRedirects
from enclave.guest.service.streams import LongHandshake, Plain, Pump, Tls, readable
from enclave.guest.service.turns import Turns

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

    from attest.wire.certification import Certification, Peer

_RETRY_SECONDS = 0.05
_TLS_HANDSHAKE = b"\x16\x03"
_REASONS: dict[str | None, Reason] = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "no-certificate",
    "CERTIFICATE_VERIFY_FAILED": "bad-certificate",
}


class Certified(NamedTuple):
    """One answer of the broker's, with the contexts for its certificate."""

    answer: "Certification"
    for_known: ssl.SSLContext
    for_anyone: ssl.SSLContext
    for_calling: ssl.SSLContext

    @classmethod
    def of(
        cls, answer: "Certification", key: "EllipticCurvePrivateKey", folder: str | None = None
    ) -> "Certified":
        """`folder` is the `private_folder` of `tls_context`."""

        def context(root: str | None, is_server: bool) -> ssl.SSLContext:
            own = answer.certificate
            return tls_context(own, key, root=root, is_server=is_server, private_folder=folder)

        root = answer.root
        return cls(answer, context(root, True), context(None, True), context(root, False))


class Refused(Exception):
    """Ends a connection that has not reached the other side."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Connection:
    """With a caller, or along a `route` to another agent. It has a task, and then a pump."""

    def __init__(self, port: int, route: Route | None = None) -> None:
        self.port, self.route = port, route
        self.peer: Peer | None = None
        self.task: asyncio.Task[None] | None = None
        self.pump: Pump | None = None
        self.turns = Turns()  # of a caller's
        self.held = ExitStack()  # released when it ends

    def close(self) -> None:
        if self.pump:
            self.pump.close()
        elif self.task:
            self.task.cancel()


class Endpoint:
    """Belongs to one event loop. `on_refusal` gets a reason, a port, and a peer's name if known."""

    def __init__(
        self,
        listen: Sequence[Listen],
        hop: Hop,
        most: int,
        on_refusal: Callable[[Reason, int, str], None],
    ) -> None:
        self.callers = Callers()
        self.connections: set[Connection] = set()
        self._ports = {each["port"]: each for each in listen}
        self._hop, self._most, self._on_refusal = hop, most, on_refusal
        self._handshakes: dict[Connection, None] = {}  # oldest first
        self._admitted: set[Connection] = set()
        self._certified: Certified | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def certify(self, certified: Certified | None, until: float = 0.0) -> None:
        """Use this `until` a monotonic time. Close what its answer no longer admits."""
        self._certified = certified
        if self._expiry:
            self._expiry.cancel()
        if certified:  # a host that withholds the next answer must not keep this one in force
            self._expiry = asyncio.get_running_loop().call_at(until, self.certify, None)
        for each in list(self.connections):
            if each in self._admitted or (each.route and each.peer):
                try:
                    self._check(each)
                except Refused as refused:
                    self._tell(each, refused.reason)
                    each.close()

    def answer(self, caller: socket.socket, port: int) -> None:
        """Take over a caller's non-blocking socket, whose TLS has yet to begin."""
        if len(self._handshakes) >= service.most_handshakes(self._most):
            # The oldest goes, so that strangers who hold connections open keep nobody out.
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            self._tell(oldest, "crowded")
            oldest.close()
        connection = Connection(port)
        self._handshakes[connection] = None
        self._start(connection, caller, self._answer(connection, caller))

    def call(
        self,
        client: socket.socket,
        route: Route,
        dial: Dial,
        as_server: ssl.SSLContext,
    ) -> None:
        """Take over a connection that the agent made. `as_server` answers it if it speaks TLS."""
        connection = Connection(route.gateway[1], route)
        self._start(connection, client, self._call(connection, route, client, dial, as_server))

    def push(self) -> bool:
        """Pass on some of what the agent has written. Return whether there may be more."""
        each_one = list(self.connections)
        return sum(each.pump.push() if each.pump else bool(each.route) for each in each_one) > 0

    def close(self) -> None:
        """Cut every connection, and take no new one."""
        self._certified = None
        if self._expiry:
            self._expiry.cancel()
        for each in list(self.connections):
            each.close()

    def _check(self, connection: Connection) -> None:
        answer, peer = self._current().answer, connection.peer
        if route := connection.route:
            if not peer or peer.name != f"agent:{route.agent}":
                raise Refused("wrong-agent")
            if not answer.may_call(peer):
                raise Refused("revoked-agent")
        elif (port := self._ports[connection.port])["public"]:
            if not answer.public:
                raise Refused("not-allowed")
        elif not peer or peer.name not in port["allow"]:
            raise Refused("not-allowed")
        elif not answer.admits(peer):
            raise Refused("revoked")

    def _current(self) -> Certified:
        if self._certified is None:
            raise Refused("uncertified")
        return self._certified

    async def _answer(self, connection: Connection, caller: socket.socket) -> tuple[Plain, Plain]:
        certified, is_public = self._current(), self._ports[connection.port]["public"]
        outside = Tls(caller, certified.for_anyone if is_public else certified.for_known)
        connection.held.callback(_cut_unless_pumped, connection, outside)
        try:
            async with asyncio.timeout(service.HANDSHAKE_SECONDS):
                await outside.handshake()
        except TimeoutError:
            raise Refused("slow") from None
        except LongHandshake:
            raise Refused("not-tls") from None
        except ssl.SSLError as error:
            if "_ALERT_" in str(error.reason):  # it is the caller who refused
                raise
            raise Refused(_REASONS.get(error.reason, "not-tls")) from None
        self._handshakes.pop(connection, None)
        connection.peer = peer = certified.answer.caller(outside.session.getpeercert())
        self._check(connection)
        if len(self._admitted) >= self._most:
            raise Refused("surplus")
        self._admitted.add(connection)
        if not (peer and peer.name.startswith("agent:")):  # whose http:// leads to mutual TLS
            connection.turns = SecureRedirects()
        identity = (peer.name, peer.spiffe_id) if peer else None
        return Plain(await self._reach_server(connection, identity)), outside

    async def _reach_server(self, connection: Connection, who: Identity | None) -> socket.socket:
        """Wait for a server that has stopped listening, as one does while it restarts."""
        try:
            async with asyncio.timeout(service.SERVER_WAIT_SECONDS):
                while True:
                    source = self.callers.assign(who)
                    try:
                        server = await self._hop.connect(connection.port, source)
                    except BaseException as error:
                        self.callers.forget(source)
                        if not isinstance(error, ConnectionRefusedError):
                            raise
                        await asyncio.sleep(_RETRY_SECONDS)
                    else:
                        connection.held.callback(self.callers.release, source)
                        return server
        except TimeoutError:
            raise Refused("no-server") from None

    async def _call(
        self,
        connection: Connection,
        route: Route,
        client: socket.socket,
        dial: Dial,
        as_server: ssl.SSLContext,
    ) -> tuple[Plain, Plain]:
        inside = Plain(client)
        connection.held.callback(_cut_unless_pumped, connection, inside)
        certified = self._current()
        outside = Tls(await dial(route.gateway), certified.for_calling, route.host)
        connection.held.callback(_cut_unless_pumped, connection, outside)
        try:
            async with asyncio.timeout(service.PEER_WAIT_SECONDS):
                await outside.handshake()
        except ssl.SSLError:
            raise Refused("wrong-agent") from None
        connection.peer = certified.answer.caller(outside.session.getpeercert())
        self._check(connection)
        async with asyncio.timeout(service.IDLE_SECONDS):
            # Whoever speaks first shows the protocol. In TLS, that is always the client.
            if not outside.early and await readable(client, outside.socket) is client:
                inside.early = inside.receive()
            if inside.early.startswith(_TLS_HANDSHAKE):
                hello, inside = inside.early, Tls(client, as_server, is_inside=True)
                await inside.handshake(hello)
        return inside, outside

    def _start(
        self,
        connection: Connection,
        first: socket.socket,
        opening: Coroutine[Any, Any, tuple[Plain, Plain]],
    ) -> None:
        def end(is_idle: bool = False) -> None:
            if is_idle:
                self._tell(connection, "idle")
            self.connections.discard(connection)
            self._admitted.discard(connection)
            self._handshakes.pop(connection, None)
            connection.held.close()
            connection.pump = connection.task = None

        async def carry() -> None:
            try:
                connection.pump = Pump(
                    *await opening, end, None if connection.route else connection.turns
                )
            except Refused as refused:
                self._tell(connection, refused.reason)
            except OSError:
                pass  # the other end went away, or ours is out of descriptors
            else:
                is_pumped.append(True)
                connection.pump.start()

        def after_opening(_: object) -> None:  # also if it was cancelled before its first step
            opening.close()
            if not is_pumped:
                end()

        is_pumped: list[bool] = []
        self.connections.add(connection)
        connection.held.callback(first.close)
        connection.task = asyncio.create_task(carry())
        connection.task.add_done_callback(after_opening)

    def _tell(self, connection: Connection, reason: Reason) -> None:
        route, peer = connection.route, connection.peer
        self._on_refusal(
            reason, connection.port, route.host if route else peer.name if peer else ""
        )


def _cut_unless_pumped(connection: Connection, end: Plain) -> None:
    if connection.pump is None:
        end.cut()
