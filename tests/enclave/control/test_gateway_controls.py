"""What the gateway does when it is restricted, cut, or loses a rule."""

import asyncio
import socket

import pytest

from enclave.config import NetworkRule
from enclave.jail.address_plan import BROKER
from enclave.services.gateway.server import WITHDRAWN
from tests.enclave.services.gateway.support import echo, gateway_for, openssl_hello, serving
from tests.support import until

FIRST, SECOND = NetworkRule("first.example", 7), NetworkRule("second.example", 8)


def to(port):
    return [f"{rule.host}:{rule.port}:127.0.0.1:{port}" for rule in (FIRST, SECOND)]


async def echoes(reader, writer, data=b"ping"):
    try:
        writer.write(data)
        return await reader.readexactly(len(data)) == data
    except ConnectionError:
        return False


async def is_refused(harness, port):
    try:
        return not await echoes(*await harness.open(port))
    except ConnectionError:
        return True


async def test_a_withdrawal_closes_that_rules_connections_and_no_others():
    async with serving(echo) as port, gateway_for(FIRST, SECOND, connect_to=to(port)) as harness:
        first, second = await harness.open(7), await harness.open(8)
        assert [await echoes(*first), await echoes(*second)] == [True, True]
        assert harness.gateway.withdraw(FIRST) == 1
        assert [await echoes(*first), await echoes(*second)] == [False, True]
        assert await is_refused(harness, 7)
        assert harness.blocked == [("connect", "first.example", 7, WITHDRAWN)]
        second[1].close()


async def test_a_wider_rule_does_not_stand_in_for_a_withdrawn_one():
    rules = FIRST, NetworkRule("*.example", 7)
    async with serving(echo) as port, gateway_for(*rules, connect_to=to(port)) as harness:
        assert not await is_refused(harness, 7)
        harness.gateway.withdraw(FIRST)
        assert await is_refused(harness, 7)
        assert harness.blocked == [("connect", "first.example", 7, WITHDRAWN)]


async def test_the_brokers_door_does_not_lead_to_the_relay_on_the_same_port():
    async with serving(echo) as port, gateway_for(FIRST, brokers=[("127.0.0.1", port)]) as harness:
        _, writer = await harness.open(BROKER.port)
        writer.write(openssl_hello(FIRST.host))
        await until(lambda: harness.blocked)
        [(kind, *_, reason)] = harness.blocked
        assert (kind, reason) == ("tls", f"the TLS handshake asks for another server, {FIRST.host}")
        writer.close()


async def test_a_withdrawal_stops_a_connection_that_is_still_being_dialled():
    async with gateway_for(FIRST) as harness:
        harness.gateway._dialler._resolve = lambda _: asyncio.Future()
        connection = await harness.open(7)
        await until(lambda: harness.gateway.open_connections)
        assert harness.gateway.withdraw(FIRST) == 1
        assert not await echoes(*connection)
        assert harness.gateway.open_connections == 0


@pytest.mark.parametrize("cut", [False, True])
async def test_what_waits_in_the_gateway_is_delivered_unless_it_is_cut(cut):
    async with serving(echo) as port, gateway_for(FIRST, connect_to=to(port)) as harness:
        with socket.create_connection(harness.address(7)) as client:
            client.sendall(b"last words")
        if cut:
            harness.gateway.cut()
        await harness.gateway.drain()
        assert harness.gateway.usage.bytes_sent == (0 if cut else 10)


async def test_not_one_byte_more_than_the_egress_limit_leaves():
    spent = asyncio.Event()
    async with serving(echo) as port, gateway_for(FIRST, SECOND, connect_to=to(port)) as harness:
        harness.gateway.restrict(None, 100, spent.set)
        first, second = await harness.open(7), await harness.open(8)
        assert await echoes(*first, b"x" * 60)
        assert await echoes(*second, b"x" * 40)
        assert not spent.is_set()
        assert not await echoes(*first, b"x")
        await spent.wait()
        assert harness.gateway.usage.bytes_sent == 100
        second[1].close()
