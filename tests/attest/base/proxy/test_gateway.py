"""The gateway, leaving by a real proxy."""

import asyncio
import random
import socket
from contextlib import suppress

import pytest

from attest.base.net.proxy import Proxy
from attest.errors import Unavailable
from enclave.config import NetworkRule
from enclave.services.gateway.dial import open_tunnel
from tests.enclave.services.gateway.support import echo, gateway_for, openssl_hello, serving
from tests.support import until

HOST = "api.example.com"
PUBLIC = "93.184.216.34"  # only ever named to a proxy whose filter refuses it


def rule(host=HOST, port=443, **more):
    return NetworkRule(host=host, port=port, **more)


async def exchange(harness, port, data=b"ping"):
    reader, writer = await harness.open(port)
    try:
        writer.write(data)
        return await reader.read(len(data))
    except ConnectionError:
        return None
    finally:
        writer.close()


async def test_a_name_that_only_the_proxy_can_look_up(tinyproxy):
    async def greet(reader, writer):
        writer.write(b"220 hello\r\n")
        await echo(reader, writer)

    proxy = tinyproxy.proxy()
    async with serving(greet) as port, gateway_for(rule(port=port), proxy=proxy) as harness:
        for _ in range(2):
            reader, writer = await harness.open(port)
            assert await reader.readline() == b"220 hello\r\n"
            data = random.randbytes(1 << 20)
            writer.write(b"x" + data)
            assert await reader.readexactly(1 + len(data)) == b"x" + data
            writer.close()
    assert tinyproxy.asked() == [f"CONNECT {HOST}:{port}"] * 2
    assert harness.resolved == [HOST]


async def test_the_allowlist_is_checked_before_the_proxy_hears_anything(tinyproxy):
    async with gateway_for(rule("*.wild.test"), proxy=tinyproxy.proxy()) as harness:
        assert await harness.look_up(HOST) == (3, None)
        assert not await exchange(harness, 443)  # an address that stands for no allowed name
        await until(lambda: len(harness.blocked) == 2)
    assert [kind for kind, *_ in harness.blocked] == ["lookup", "connect"]
    assert tinyproxy.asked() == []


async def test_another_server_name_is_still_refused(tinyproxy):
    proxy = tinyproxy.proxy()
    async with serving(echo) as port, gateway_for(rule(port=port), proxy=proxy) as harness:
        hello = openssl_hello("other.example.com")
        assert await exchange(harness, port, hello) != hello
    assert [kind for kind, *_ in harness.blocked] == ["tls"]


async def test_a_name_with_any_private_answer_is_not_given_to_the_proxy(tinyproxy):
    options = {"proxy": tinyproxy.proxy(), "answers": {HOST: [PUBLIC, "127.0.0.1"]}}
    async with gateway_for(rule(), **options) as harness:
        assert not await exchange(harness, 443)
    [(kind, _, _, reason)] = harness.blocked
    assert (kind, "127.0.0.1, which is not public" in reason) == ("address", True)
    assert tinyproxy.asked() == []


@pytest.mark.parametrize(
    ("private", "answers", "asked"),
    [
        (False, {"a.wild.test": ["127.0.0.1", PUBLIC]}, [PUBLIC]),
        (False, {}, []),
        (True, {}, ["a.wild.test"]),
    ],
)
async def test_a_name_that_the_agent_chose_goes_as_its_checked_address(
    tinyproxy, private, answers, asked
):
    options = {"proxy": tinyproxy.proxy(), "answers": answers}
    async with (
        serving(echo) as port,
        gateway_for(rule("*.wild.test", port, private=private), **options) as harness,
    ):
        await harness.look_up("a.wild.test")
        assert bool(await exchange(harness, port)) is private
    assert tinyproxy.asked() == [f"CONNECT {host}:{port}" for host in asked]


async def test_exceptions_and_loopback_go_directly(tinyproxy):
    options = {"proxy": tinyproxy.proxy("example.com"), "answers": {HOST: ["127.0.0.1"]}}
    async with serving(echo) as port:
        async with gateway_for(rule(port=port, private=True), **options) as harness:
            assert await exchange(harness, port) == b"ping"
        options = {"proxy": tinyproxy.proxy(), "connect_to": ["::127.0.0.1:"]}
        async with gateway_for(rule(port=port), **options) as harness:
            assert await exchange(harness, port) == b"ping"
    assert tinyproxy.asked() == []


@pytest.mark.parametrize(
    ("host", "url", "reason"),
    [
        (HOST, "http://ada:wrong@127.0.0.1:{port}", "does not accept the user and password"),
        (HOST, "http://127.0.0.1:{port}", "wants a user and password (status 407)"),
        ("filtered.test", "{url}", "does not allow that host or port (status 403)"),
        (HOST, "http://127.0.0.1:{closed}", "cannot be reached: Connection refused"),
    ],
)
async def test_a_failing_proxy_is_named_and_never_gone_round(tinyproxy, host, url, reason):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(port=tinyproxy.port, url=tinyproxy.url(), closed=closed.getsockname()[1])
        options = {"proxy": Proxy.choose(url), "answers": {host: ["127.0.0.1"]}}
        async with (
            serving(echo) as port,
            gateway_for(rule(host, port, private=True), **options) as harness,
        ):
            assert not await exchange(harness, port)
    [event] = harness.events
    assert event.kind == "unreachable"
    assert event.reason.startswith("the proxy at 127.0.0.1:")
    assert reason in event.reason


async def reply_with(reply):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        theirs.sendall(reply)
        theirs.shutdown(socket.SHUT_WR)
        await open_tunnel(ours, Proxy("proxy.corp", 3128), HOST, 443)
        return await asyncio.get_running_loop().sock_recv(ours, 100)


async def test_replies():
    assert await reply_with(b"HTTP/1.1 200 OK\r\nVia: x\r\n\r\n220 hello") == b"220 hello"
    assert await reply_with(b"HTTP/1.0 200\n\n\r\n") == b"\r\n"
    for reply, cause in [
        (b"SSH-2.0\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 2000 OK\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\n", "closed"),
        (b"HTTP/1.1 302 Found\r\n\r\n", "status 302"),
        (b"HTTP/1.1 200 " + b"x" * 20_000, "longer than"),
    ]:
        with pytest.raises(Unavailable, match=cause):
            await reply_with(reply)


async def test_only_a_success_opens_the_tunnel():
    dice, opened = random.Random(9), 0
    for _ in range(300):
        reply = bytearray(b"HTTP/1.1 200 OK\r\n\r\n")
        reply[dice.randrange(len(reply))] = dice.randrange(256)
        with suppress(Unavailable):
            await reply_with(reply)
            opened += 1
            assert reply.startswith((b"HTTP/1.1 2", b"HTTP/1.0 2"))
    assert 0 < opened < 150
