"""Verified TLS to the host that a rule names, and to no other."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection
from yarl import URL

from attest.broker.http import log
from attest.errors import Refused
from attest.net.connect_to import ConnectTo, destination
from attest.net.hosts import authority
from attest.net.proxy import (
    LOOK_UP_SECONDS,
    Proxy,
    client_options,
    client_trouble,
    first_not_public,
)
from attest.net.public import is_public
from attest.net.relayed import RelayRule
from attest.relay.screening import Screened

CONNECT_SECONDS = 30.0
_CHECK_EVERY = 60.0


def usable_addresses(found: Sequence[str], *, private: bool) -> list[str]:
    if usable := [address for address in found if private or is_public(address)]:
        return usable
    raise _not_public("The host resolves to no public address.")


def _not_public(cause: str) -> Refused:
    return Refused(
        "upstream-not-public",
        cause,
        "If that is meant, the owner can set private = true in the relay's rule.",
    )


class _Resolver(AbstractResolver):
    """The addresses that are checked here are the ones dialled: no second look-up follows."""

    def __init__(self, connect_to: Sequence[ConnectTo], private: bool) -> None:
        self._connect_to, self._private = connect_to, private

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        to_host, port, chosen = destination(self._connect_to, host, port)
        found = await asyncio.get_running_loop().getaddrinfo(to_host, port, type=socket.SOCK_STREAM)
        families = {str(entry[4][0]): entry[0] for entry in found}
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=families[address],
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in usable_addresses(list(families), private=self._private or chosen)
        ]

    async def close(self) -> None:
        pass


class _Reply(aiohttp.ClientResponse):
    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol
        assert protocol is not None  # noqa: S101 (for the type checker)
        try:
            await super().start(connection)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            # After these aiohttp would send some calls again, past the budget and the audit log.
            raise failure(error) from None
        # An upstream that left a body unread takes it for the start of a request, and the next
        # call for the rest. The agent wrote that body, and could so have the key stored for it.
        sent = self.request_info.headers
        has_body = sent.get("Content-Length", "0") != "0" or "Transfer-Encoding" in sent
        if has_body and (self.status >= 300 or self.method == "DELETE"):
            protocol.force_close()
            if self.closed:  # the reply is whole, so the connection is back in the pool already
                protocol.close()
        return self


class Upstreams:
    """Kept-alive connections. Rules that differ in what they trust never share one."""

    def __init__(self, connect_to: Sequence[ConnectTo], proxy: Proxy | None = None) -> None:
        self._connect_to, self._proxy = connect_to, proxy
        self._sessions: dict[tuple[str, str | None, bool], aiohttp.ClientSession] = {}
        self._checked_until: dict[str, float] = {}

    async def send(
        self, rule: RelayRule, request: Screened, key: str, body: bytes | AsyncIterator[bytes]
    ) -> aiohttp.ClientResponse:
        length = [("Content-Length", str(request.length))] if request.length else []
        headers, origin = [*request.headers_with(key), *length], f"https://{rule.authority}"
        route: dict[str, Any] = {}
        host, port, chosen = destination(self._connect_to, rule.host, rule.port)
        if self._proxy and self._proxy.carries(host):
            if not (rule.private or chosen):
                await self._refuse_if_private(host)
            origin = f"https://{authority(host, port)}"
            route = {"server_hostname": rule.host, **client_options(self._proxy, origin)}
            headers.append(("Host", rule.authority))
        try:
            return await self._session(rule, bool(route)).request(
                request.method,
                URL(f"{origin}{request.path}{request.query}", encoded=True),
                headers=headers,
                data=body or None,
                allow_redirects=False,
                **route,
            )
        except aiohttp.ClientError as error:
            if route and (trouble := client_trouble(self._proxy, error)):
                log.warning("Cannot relay to %s: %s.", rule.host, trouble)  # not the agent's to see
                raise Refused(
                    "proxy-failed", "The owner's proxy did not pass the call on."
                ) from None
            raise

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def _refuse_if_private(self, host: str) -> None:
        """As far as this machine can tell. The proxy gets the name, for its rules go by names."""
        loop = asyncio.get_running_loop()
        if loop.time() < self._checked_until.get(host, 0.0):
            return
        with suppress(OSError):
            async with asyncio.timeout(LOOK_UP_SECONDS):
                found = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            if first_not_public([str(entry[4][0]) for entry in found]):
                raise _not_public("The host resolves to an address that is not public.")
        self._checked_until[host] = loop.time() + _CHECK_EVERY

    def _session(self, rule: RelayRule, proxied: bool) -> aiohttp.ClientSession:
        trust = (rule.authority, rule.ca, rule.private)
        if trust not in self._sessions:
            # Not create_default_context, which would honour SSLKEYLOGFILE.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if rule.ca:
                context.load_verify_locations(cadata=rule.ca)
            else:
                context.load_default_certs()
            # By a proxy, it is the proxy's own name that gets looked up.
            resolver = _Resolver((), True) if proxied else _Resolver(self._connect_to, rule.private)
            self._sessions[trust] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=context, resolver=resolver, limit=0),
                # No total: a stream lasts for as long as the agent listens and its lease holds.
                timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
                auto_decompress=False,
                response_class=_Reply,
            )
        return self._sessions[trust]


def failure(error: Exception) -> Refused:
    """In our own words: an error's text can quote the request, or the upstream's echo of it."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "it is not valid")
        return Refused(
            "upstream-unverified",
            f"The upstream's certificate is refused: {why.rstrip('.')}.",
            "For a private CA, the owner can set `ca` in the relay's rule.",
        )
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return Refused("upstream-unreachable", "The relay cannot reach the upstream.")
    return Refused("upstream-failed", f"The call broke off ({type(error).__name__}).")
