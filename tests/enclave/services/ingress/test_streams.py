"""What a caller's connection carries, on each backend."""

import asyncio
import os
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from enclave.guest.service.streams import Tls
from tests.enclave.services.ingress.estate import NAME, SERVER, listening
from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(estate, backend):
    return estate.build(backend=backend, listen=listening())


@pytest.fixture(scope="module")
def server(estate, built):
    with estate.serving(built) as running:
        yield running


@pytest.fixture(scope="module")
def ops(estate):
    return estate.context("ops")


async def half_closing(server, context, first, then=b""):
    """Send `first`, read to the end if there is a `then`, and send close_notify. Give the reply."""
    loop, reply = asyncio.get_running_loop(), b""

    async def read_to_end():
        nonlocal reply
        while not tls.at_end:
            await asyncio.sleep(0.001)
            with suppress(BlockingIOError):
                reply += tls.receive()

    with socket.create_connection(server.address) as plain:
        plain.setblocking(False)
        await (tls := Tls(plain, context, NAME)).handshake()
        await loop.sock_sendall(plain, tls.encode(first, False))
        if then:
            await read_to_end()
        await loop.sock_sendall(plain, tls.encode(then, True))
        await read_to_end()
    return reply


def test_a_stream_comes_back_whole_and_in_order(server, ops):
    sent = os.urandom(2_000_000)
    with server.connect(ops, b"echo\n") as tls, tls.makefile("rb") as echo:
        for start in range(0, len(sent), 50_000):
            tls.sendall(piece := sent[start : start + 50_000])
            assert echo.read(len(piece)) == piece


async def test_a_caller_that_has_half_closed_gets_its_reply(server, ops):
    assert await half_closing(server, ops, b"count\n" + bytes(3_000_000)) == b"3000000"


async def test_a_server_that_has_half_closed_goes_on_reading(server, ops):
    assert await half_closing(server, ops, b"first\n", b"more") == b"done"
    eventually(lambda: b"then b'more'" in server.output)


def test_a_stream_that_the_host_cuts_does_not_read_as_whole(server, ops):
    with server.connect(ops, b"count\nhalf of it") as tls:
        socket.socket.shutdown(tls, socket.SHUT_WR)  # TCP's end, with no close_notify
        eventually(lambda: b"count ConnectionResetError" in server.output)


def test_a_caller_may_hang_up_between_http_requests_but_not_within_one(server, ops):
    cases = {"/whole": (b"", "ended 2"), "/cut": (b"POST / HT", "ConnectionResetError")}
    for path, (more, ending) in cases.items():
        with server.connect(ops, f"GET {path} HTTP/1.1\r\n\r\n".encode()) as tls:
            assert tls.recv(99).endswith(b"ok")
            tls.sendall(more)
            socket.socket.shutdown(tls, socket.SHUT_WR)
            seen = f"GET {path} HTTP/1.1 {ending}".encode()
            eventually(lambda seen=seen: seen in server.output)


def test_a_caller_that_does_not_read_holds_the_server_back(server, ops):
    with server.connect(ops, b"echo\n") as tls:
        tls.settimeout(1.5)
        with pytest.raises(TimeoutError):
            [tls.sendall(bytes(65536)) for _ in range(2000)]  # far more than all buffers hold


def test_many_callers_at_once_are_all_served(server, ops):
    with ThreadPoolExecutor(12) as pool:
        replies = set(pool.map(lambda _: server.ask(ops, b"peer"), range(60)))
    assert len(replies) == 60
    assert not any(reply == "" or "'127.0.0.1'" in reply for reply in replies)


def test_a_connection_outlives_the_certificate_that_opened_it(server, ops):
    def current():
        with server.connect(ops, b"echo\n") as tls:
            return tls.getpeercert()["notAfter"]

    with server.connect(ops, b"echo\n") as tls:
        eventually(lambda: time.sleep(0.2) or current() != tls.getpeercert()["notAfter"])
        tls.sendall(b"still")
        assert tls.recv(5) == b"still"


def test_no_session_can_be_resumed(server, ops):
    with server.connect(ops, b"echo\nx") as first:
        first.recv(1)
        assert not first.session.has_ticket
        with server.connect(ops, b"echo\n", session=first.session) as second:
            assert not second.session_reused


def test_an_early_caller_waits_and_the_agents_last_bytes_arrive(estate, built, ops):
    with estate.serving(built, SERVER, "1") as server:
        with server.connect(ops, b"last\n", suppress_ragged_eofs=False) as tls:
            time.sleep(0.5)
            assert len(tls.makefile("rb").read(3_000_000)) == 3_000_000
        assert server.future.result(30).report.outcome == "exited"
        with pytest.raises((ConnectionRefusedError, ssl.SSLError)):
            server.connect(ops)
