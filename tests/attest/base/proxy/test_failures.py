"""A proxy that misbehaves, and look-ups that fail."""

import asyncio
import base64
import socket
import ssl

import pytest

from attest.base.net.proxy import Proxy
from attest.client import connection
from attest.collateral.service import CollateralService
from attest.errors import Refused, Unavailable
from attest.sgx import Family
from enclave.services.gateway import dial
from tests.enclave.services.gateway.support import serving

HOST = "api.example.com"
FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n"


async def ask_broker(proxy):
    await connection.fetch("broker.test", "/healthz", ssl.create_default_context(), proxy=proxy)


async def fetch_by_https(proxy):
    await CollateralService("https://pccs.test", proxy=proxy).fetch(family())


async def fetch_by_http(proxy):
    await CollateralService("http://pccs.test", proxy=proxy).fetch(family())


def family():
    return Family(tee="sgx", fmspc="00" * 6, ca="processor")


def answering(reply, heard):
    async def handle(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        heard.append(head.partition(b"Proxy-Authorization: Basic ")[2].partition(b"\r")[0])
        writer.write(reply.replace(b"ECHO", heard[-1]))

    return serving(handle)


@pytest.mark.parametrize("ask", [ask_broker, fetch_by_https, fetch_by_http])
@pytest.mark.parametrize("password", ["hunter2", "hunter2\\", "hunter2€", "hunter2%E9"])
@pytest.mark.parametrize(
    "reply",
    [FORBIDDEN, b"ECHO\r\n\r\n", b"HTTP/1.1 400 No\r\nSeen: ECHO\r\nMore: x\r\n"],
    ids=["refusal", "not-http", "cut-short"],
)
@pytest.mark.slow
async def test_the_password_reaches_the_proxy_and_no_error(ask, password, reply):
    heard = []
    async with answering(reply, heard) as port:
        proxy = Proxy.choose(f"http://ada:{password}@127.0.0.1:{port}")
        with pytest.raises(Unavailable) as failure:
            await ask(proxy)
    assert "hunter2" not in str(failure.value)
    assert base64.b64encode(b"ada:hunter2")[:12].decode() not in str(failure.value)
    assert {f"Basic {each.decode()}" for each in heard} == {*proxy.headers.values()}


async def test_one_failed_look_up_does_not_end_the_address_check(monkeypatch):
    monkeypatch.setattr(dial, "UNKNOWN_SECONDS", 0.0)
    answers = [["127.0.0.1"], []]

    async def resolve(_):
        return answers.pop()

    async with answering(FORBIDDEN, []) as port:
        dialler = dial.Dialler(resolve, Proxy("127.0.0.1", port))
        with pytest.raises(Unavailable, match="status 403"):
            await dialler.dial(HOST, 443, private=False, timeout=30)
        with pytest.raises(Refused, match="not public"):
            await dialler.dial(HOST, 443, private=False, timeout=30)


async def test_an_agents_slow_look_ups_cannot_crowd_out_the_address_check(monkeypatch):
    monkeypatch.setattr(dial, "LOOK_UP_SECONDS", 0.01)

    async def resolve(name):
        if name == HOST:
            return ["127.0.0.1"]
        await asyncio.sleep(0.1)
        raise socket.gaierror

    heard = []
    async with answering(FORBIDDEN, heard) as port:
        dialler = dial.Dialler(resolve, Proxy("127.0.0.1", port))
        names = [*(f"{number}.wild.test" for number in range(dial.MAX_LOOKUPS)), HOST]
        *_, last = await asyncio.gather(
            *(dialler.dial(n, 443, private=False, timeout=30, wildcard=n != HOST) for n in names),
            return_exceptions=True,
        )
    assert (type(last), heard) == (Refused, [])


async def test_a_server_that_hangs_up_in_the_handshake_is_given_a_reason():
    async def hang_up(reader, writer):
        await reader.read(65536)
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(Unavailable, match=r": Connection ?[Rr]eset"):
            await connection.fetch(url, "/", ssl.create_default_context())
