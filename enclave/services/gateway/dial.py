"""Reaching a host from outside the jail: look it up, check the answers, connect to one of them."""

import asyncio
import errno
import os
import re
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import chain, zip_longest

from attest.base.net.hosts import as_address
from attest.base.net.proxy import LOOK_UP_SECONDS, Proxy, first_not_public
from attest.base.net.public import is_public
from attest.errors import Refused, Unavailable

Resolve = Callable[[str], Awaitable[Sequence[str]]]

MAX_LOOKUPS = 8  # at once
MAX_REMEMBERED = 256
MAX_ADDRESSES = 6  # tried for one connection
REMEMBER_SECONDS = 10.0
UNKNOWN_SECONDS = 60.0  # before a name that only the proxy could look up is tried here again
STAGGER_SECONDS = 0.25  # RFC 8305's wait before the next address is tried as well
MAX_REPLY_BYTES = 16 * 1024
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})[ \r\n]")


async def system_resolve(name: str) -> list[str]:
    """Ask the C library, on a thread that can hold up neither the loop's pool nor our exit."""
    answer: Future[list[str]] = Future()

    def look_up() -> None:
        if answer.set_running_or_notify_cancel():
            try:
                found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
                answer.set_result([str(entry[4][0]) for entry in found])
            except OSError as error:
                answer.set_exception(error)

    threading.Thread(target=look_up, name="gateway look-up", daemon=True).start()
    return await asyncio.wrap_future(answer)


class Dialler:
    """Connects to hosts, directly or by a proxy, and remembers look-ups for a few seconds."""

    def __init__(self, resolve: Resolve = system_resolve, proxy: Proxy | None = None) -> None:
        self._resolve, self._proxy = resolve, proxy
        self._lookup_slots = asyncio.Semaphore(MAX_LOOKUPS)
        self._answers: dict[str, tuple[float, Sequence[str]]] = {}
        self._unknown_until: dict[str, float] = {}  # of the manifest's own names, so it is small

    async def dial(
        self, host: str, port: int, *, private: bool, timeout: float, wildcard: bool = False
    ) -> socket.socket:
        """Raises Refused if only non-public addresses are on offer, and else Unavailable.

        `wildcard` says that the agent, and not the owner, chose the name.
        """
        deadline = asyncio.get_running_loop().time() + timeout
        try:
            if not (self._proxy and self._proxy.carries(host)):
                usable = await self._usable(host, private, deadline)
                return await _connect_first(usable, port, deadline)
            if wildcard and not private:  # the proxy's own look-up could get another answer
                host = (await self._usable(host, private, deadline))[0]
            elif not private:
                await self._refuse_if_private(host, deadline)
            return await self._by_proxy(self._proxy, host, port, deadline)
        except TimeoutError:
            raise Unavailable(f"no answer within {timeout:g} s") from None
        except OSError as error:
            raise Unavailable(error.strerror or "it cannot be reached") from None

    async def _usable(self, host: str, private: bool, deadline: float) -> Sequence[str]:
        if not (found := self._known(host)):
            async with asyncio.timeout_at(deadline), self._lookup_slots:
                found = await self._ask(host)
        # The addresses that are checked are the ones dialled: no second look-up follows.
        if usable := found if private else [*filter(is_public, found)]:
            return usable
        raise _not_public(found[0])

    async def _refuse_if_private(self, host: str, deadline: float) -> None:
        """A best effort: the proxy is given the name, and does its own look-up."""
        if not (found := self._known(host)) and not self._is_unknown(host):
            # Waiting for a slot must not count as a failed look-up: the agent can fill them all.
            async with asyncio.timeout_at(deadline), self._lookup_slots:
                if not self._is_unknown(host):
                    try:
                        found = await asyncio.wait_for(self._ask(host), LOOK_UP_SECONDS)
                    except (OSError, Unavailable):
                        self._unknown_until[host] = time.monotonic() + UNKNOWN_SECONDS
        if address := first_not_public(found):
            raise _not_public(address)

    def _is_unknown(self, host: str) -> bool:
        return time.monotonic() < self._unknown_until.get(host, 0.0)

    async def _by_proxy(self, proxy: Proxy, host: str, port: int, deadline: float) -> socket.socket:
        try:
            usable = await self._usable(proxy.host, True, deadline)
            connection = await _connect_first(usable, proxy.port, deadline)
        except OSError as error:
            why = error.strerror or "no answer"
            raise Unavailable(f"{proxy.name} cannot be reached: {why}") from None
        try:
            async with asyncio.timeout_at(deadline):
                await open_tunnel(connection, proxy, host, port)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _ask(self, name: str) -> Sequence[str]:
        if found := self._known(name):  # by another connection, while this one waited for a slot
            return found
        if not (found := _alternate(await self._resolve(name))):
            raise Unavailable("the name has no address")
        if len(self._answers) >= MAX_REMEMBERED:
            self._answers.clear()
        self._answers[name] = (time.monotonic() + REMEMBER_SECONDS, found)
        return found

    def _known(self, host: str) -> Sequence[str]:
        if as_address(host):
            return [host]
        expiry, found = self._answers.get(host, (0.0, ()))
        return found if time.monotonic() < expiry else ()


async def open_tunnel(connection: socket.socket, proxy: Proxy, host: str, port: int) -> None:
    """Have a proxy lead `connection` to the host (RFC 9110, 9.3.6). No byte of the host is read."""
    loop, head = asyncio.get_running_loop(), bytearray()
    await loop.sock_sendall(connection, proxy.connect_request(host, port))
    # A byte at a time: a server that speaks first may be right behind the blank line.
    while not head.endswith((b"\n\r\n", b"\n\n")):
        if len(head) == MAX_REPLY_BYTES:
            raise Unavailable(f"the proxy's reply is longer than {MAX_REPLY_BYTES:,} bytes")
        if not (byte := await loop.sock_recv(connection, 1)):
            raise Unavailable("the proxy closed the connection")
        head += byte
    if not (match := _STATUS.match(head)):
        raise Unavailable("the proxy's reply is not HTTP")
    if not match[1].startswith(b"2"):
        raise Unavailable(proxy.refusal(int(match[1])))


def _not_public(address: str) -> Refused:
    reason = f"it resolves to {address}, which is not public, and its rule lacks `private = true`"
    return Refused("address", reason)


def _alternate(addresses: Sequence[str]) -> list[str]:
    """Take IPv4 and IPv6 in turn, so that a broken family delays a connection only once."""
    families: dict[bool, list[str]] = {}
    for address in dict.fromkeys(addresses):
        families.setdefault(":" in address, []).append(address)
    return [*filter(None, chain.from_iterable(zip_longest(*families.values())))]


async def _connect_first(addresses: Sequence[str], port: int, deadline: float) -> socket.socket:
    """Start on each address in turn, and keep the connection that is made first."""
    untried = list(addresses[:MAX_ADDRESSES])
    attempts: dict[socket.socket, str] = {}
    failure = errno.EHOSTUNREACH
    try:
        while untried or attempts:
            if untried:
                failure = _start(untried.pop(0), port, attempts) or failure
            before = len(attempts)
            for attempt, address in list(attempts.items()):
                # A repeated connect reports progress. On loopback it is complete already.
                code = attempt.connect_ex((address, port))
                if code != errno.EALREADY:
                    del attempts[attempt]
                    if code in (0, errno.EISCONN):
                        return attempt
                    attempt.close()
                    failure = code
            if attempts and len(attempts) == before:
                async with asyncio.timeout_at(deadline):
                    await _any_writable(attempts, STAGGER_SECONDS if untried else None)
        raise OSError(failure, os.strerror(failure))
    finally:
        for attempt in attempts:
            attempt.close()


def _start(address: str, port: int, attempts: dict[socket.socket, str]) -> int | None:
    """Add an attempt, or return the error that prevented it."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        attempt = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    except OSError as error:
        return error.errno
    if (code := attempt.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
        attempt.close()
        return code
    attempts[attempt] = address
    return None


async def _any_writable(sockets: Iterable[socket.socket], timeout: float | None) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    for each in sockets:
        loop.add_writer(each, ready.set)
    timer = None if timeout is None else loop.call_later(timeout, ready.set)
    try:
        await ready.wait()
    finally:
        if timer:
            timer.cancel()
        for each in sockets:
            loop.remove_writer(each)
