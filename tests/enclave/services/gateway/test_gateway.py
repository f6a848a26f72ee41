"""What the gateway lets through, on plain loopback sockets."""

import asyncio
import errno
import os
import resource
import socket
import ssl
from contextlib import asynccontextmanager, closing

import pytest

from attest.wire.kbs import BROKER_NAME
from enclave.config import NetworkRule
from enclave.events.network import MAX_EVENTS, NetworkEvent
from enclave.jail.address_plan import BROKER
from enclave.services.gateway import dial, server
from enclave.services.gateway.dns import NO_SUCH_NAME, OK, SERVER_FAILURE
from tests.enclave.services.gateway.support import echo, gateway_for, openssl_hello, serving
from tests.support import until

HOST = "api.example.com"
LOOPBACK = {HOST: ["127.0.0.1"]}


async def echoes(jail, port, message=b"ping"):
    try:
        reader, writer = await jail.open(port)
        with closing(writer):
            writer.write(message)
            return await reader.readexactly(len(message)) == message
    except ConnectionResetError:
        return False


@pytest.fixture
async def port():
    async with serving(echo) as port:
        yield port


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@asynccontextmanager
async def silent_address(port):
    """A server whose queue is full, so that a connection to it is never answered."""
    address = ("127.0.0.9", port)
    with socket.create_server(address, backlog=0), socket.create_connection(address):
        yield address[0]


async def test_an_allowed_connection_is_reported_once_and_counted_each_time(port):
    async with gateway_for(NetworkRule(HOST, port, private=True), answers=LOOPBACK) as jail:
        assert await echoes(jail, port)
        assert await echoes(jail, port)
    assert jail.events == [NetworkEvent(True, "connect", HOST, port, "connected")]
    usage = jail.gateway.usage
    assert (usage.connections, usage.bytes_sent, usage.bytes_received) == (2, 8, 8)
    assert jail.resolved == [HOST]


@pytest.mark.parametrize("answer", ["127.0.0.1", "::ffff:127.0.0.1"])
async def test_a_private_answer_is_refused_unless_the_rule_says_private(port, answer):
    async with gateway_for(NetworkRule(HOST, port), answers={HOST: [answer]}) as jail:
        assert not await echoes(jail, port)
    ((kind, host, _, reason),) = jail.blocked
    assert (kind, host) == ("address", HOST)
    assert f"resolves to {answer}" in reason
    assert "private = true" in reason


async def test_only_the_answers_that_passed_the_check_are_dialled(port, monkeypatch):
    monkeypatch.setattr(dial, "is_public", lambda address: address == "127.0.0.9")
    answers = {HOST: ["127.0.0.1", "127.0.0.9"]}
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.9", port))
        async with gateway_for(NetworkRule(HOST, port), answers=answers) as jail:
            assert not await echoes(jail, port)
    assert jail.events == [NetworkEvent(True, "unreachable", HOST, port, "Connection refused")]


async def test_an_address_rule_needs_neither_private_nor_a_look_up(port):
    async with gateway_for(NetworkRule("127.0.0.1", port)) as jail:
        assert await echoes(jail, port)
    assert jail.resolved == []


async def test_connect_to_reroutes_an_allowed_host_and_allows_no_other(port):
    routes = [f"other.example.com:443:127.0.0.1:{port}", f"{HOST}:443:127.0.0.1:{port}"]
    async with gateway_for(NetworkRule(HOST), connect_to=routes) as jail:
        assert await echoes(jail, 443)
        assert await jail.look_up("other.example.com") == (NO_SUCH_NAME, None)


async def test_connect_to_that_changes_only_the_port_keeps_the_address_check(port):
    async with gateway_for(NetworkRule(HOST), connect_to=[f":::{port}"], answers=LOOPBACK) as jail:
        assert not await echoes(jail, 443)
    assert [kind for kind, *_ in jail.blocked] == ["address"]


async def test_a_name_that_does_not_resolve_is_reported_but_not_as_blocked():
    async with gateway_for(NetworkRule(HOST)) as jail:
        assert not await echoes(jail, 443)
    assert jail.events == [
        NetworkEvent(True, "unreachable", HOST, 443, "Name or service not known")
    ]


async def test_a_silent_address_does_not_hide_the_next(port):
    async with silent_address(port) as silent:
        answers = {HOST: [silent, "127.0.0.1"]}
        async with gateway_for(NetworkRule(HOST, port, private=True), answers=answers) as jail:
            assert await echoes(jail, port)


async def test_a_silent_host_times_out(port, monkeypatch):
    monkeypatch.setattr(server, "CONNECT_SECONDS", 0.05)
    async with silent_address(port) as silent, gateway_for(NetworkRule(silent, port)) as jail:
        assert not await echoes(jail, port)
    assert [event.reason for event in jail.events] == ["no answer within 0.05 s"]


async def test_leaving_while_a_host_is_dialled_leaves_nothing_open(port):
    async with silent_address(port) as silent:
        before = os.listdir("/proc/self/fd"), asyncio.all_tasks()
        async with gateway_for(NetworkRule(silent, port)) as jail:
            client = socket.create_connection(jail.address(port))
            await until(lambda: asyncio.all_tasks() - before[1])
        with client, pytest.raises(ConnectionResetError):
            client.recv(1)
        assert (os.listdir("/proc/self/fd"), asyncio.all_tasks()) == before


async def test_the_system_resolver_answers():
    assert await dial.system_resolve("127.0.0.1") == ["127.0.0.1"]
    with pytest.raises(socket.gaierror):
        await dial.system_resolve("")


async def test_a_wildcard_name_is_resolved_outside_only_when_it_is_dialled(port):
    rule = NetworkRule("*.example.com", port, private=True)
    async with gateway_for(rule, answers=LOOPBACK) as jail:
        assert not await echoes(jail, port)
        assert jail.blocked == [("connect", "127.77.0.1", port, "no [[network]] rule allows it")]
        assert await jail.look_up("API.example.com") == (OK, "127.77.0.1")
        assert await jail.look_up("b.example.com") == (OK, "127.77.0.2")
        assert await jail.look_up(HOST, kind=28) == (OK, None)
        assert jail.resolved == []
        assert await echoes(jail, port, openssl_hello(HOST))
        assert not await echoes(jail, port, openssl_hello("b.example.com"))
        assert jail.resolved == [HOST]


async def test_a_name_allowed_on_one_port_is_blocked_on_a_wildcards_port():
    async with gateway_for(NetworkRule("a.example", 80), NetworkRule("*.example.com")) as jail:
        assert not await echoes(jail, 443)
    assert jail.blocked == [("connect", "a.example", 443, "no [[network]] rule allows it")]
    assert jail.resolved == []


async def test_a_full_address_book_fails_the_look_up(monkeypatch):
    monkeypatch.setattr("enclave.jail.address_plan.MAX_WILDCARD_NAMES", 1)
    async with gateway_for(NetworkRule("*.example.com")) as jail:
        assert (await jail.look_up("a.example.com"))[0] == OK
        assert await jail.look_up("b.example.com") == (SERVER_FAILURE, None)
    assert [event[:2] for event in jail.blocked] == [("limit", "b.example.com")]


async def test_a_flood_of_blocked_look_ups_is_counted_but_bounded():
    async with gateway_for() as jail:
        for n in [0, *range(MAX_EVENTS + 10)]:
            assert await jail.look_up(f"n{n}.example.com") == (NO_SUCH_NAME, None)
    assert jail.blocked[0] == ("lookup", "n0.example.com", None, "no [[network]] rule allows it")
    assert len(jail.events) == MAX_EVENTS
    assert (jail.gateway.usage.blocked, jail.gateway.usage.unreported) == (MAX_EVENTS + 11, 10)
    assert jail.resolved == []


async def test_tls_reaches_the_allowed_name_and_no_other_on_the_same_server(pki):
    async with (
        serving(echo, ssl=pki.server) as port,
        gateway_for(NetworkRule(HOST), connect_to=[f"::127.0.0.1:{port}"]) as jail,
    ):
        reader, writer = await jail.open(443, ssl=pki.client, server_hostname=HOST)
        writer.write(b"ping")
        assert await reader.readexactly(4) == b"ping"
        writer.close()
        sent = jail.gateway.usage

        def ask_for_another():
            with socket.create_connection(jail.address(443)) as client:
                pki.client.wrap_socket(client, server_hostname="other.example.com")

        await writer.wait_closed()
        before = sent.bytes_sent
        with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
            await asyncio.to_thread(ask_for_another)
        assert sent.bytes_sent == before
    reason = "the TLS handshake asks for another server, other.example.com"
    assert jail.blocked == [("tls", HOST, 443, reason)]


async def test_connections_are_bounded_and_leave_room_for_the_broker(port, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    async with gateway_for(NetworkRule("127.0.0.1", port), brokers=[("127.0.0.1", port)]) as jail:
        reader, writer = await jail.open(port)
        assert not await echoes(jail, port)
        assert await echoes(jail, BROKER.port)
        writer.write_eof()
        assert await reader.read() == b""
        writer.close()
        assert await echoes(jail, port)
    assert jail.blocked == [("limit", "127.0.0.1", port, "1 connections are open already")]


@pytest.mark.parametrize("reads", [[b"pong", b""], [b"p"]], ids=["closed", "reset"])
async def test_a_client_at_the_limit_may_end_one_connection_and_open_the_next_at_once(reads):
    async def answer(reader, writer):
        await reader.readexactly(4)
        writer.write(b"pong")

    async with serving(answer) as port, gateway_for(NetworkRule("127.0.0.1", port)) as jail:
        jail.gateway.max_connections, loop = 1, asyncio.get_running_loop()
        for _ in range(3):
            with socket.create_connection(jail.address(port)) as client:
                client.sendall(b"ping")
                client.setblocking(False)
                assert [await loop.sock_recv(client, len(each) or 1) for each in reads] == reads
    assert jail.blocked == []


async def test_a_runner_out_of_descriptors_says_so_and_recovers(port):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with gateway_for(NetworkRule("127.0.0.1", port)) as jail:
        client = socket.create_connection(jail.address(port))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            await until(lambda: jail.events)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert "Too many open files" in jail.events[0].reason
        with client:
            client.sendall(b"ping")
            assert await asyncio.to_thread(client.recv, 4) == b"ping"


async def test_the_first_broker_that_accepts_is_used(port, closed_port):
    async with gateway_for(brokers=[("127.0.0.1", closed_port), ("127.0.0.1", port)]) as jail:
        assert await echoes(jail, BROKER.port, openssl_hello(BROKER_NAME))
    assert jail.events == []
    assert jail.gateway.usage.bytes_sent == 0


async def test_when_no_broker_accepts_each_reason_is_given(closed_port):
    async with gateway_for(brokers=[("127.0.0.1", closed_port), ("kbs.example", 1)]) as jail:
        assert not await echoes(jail, BROKER.port)
    reason = (
        f"Cannot reach the broker at 127.0.0.1 port {closed_port}: Connection refused; "
        "nor at kbs.example port 1: Name or service not known."
    )
    assert jail.events == [NetworkEvent(True, "broker", "127.0.0.1", closed_port, reason)]


async def test_a_connection_that_a_vm_cannot_carry_is_reset_and_frees_its_slot():
    def carry(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    async with gateway_for(NetworkRule(HOST, 443), carry=carry) as jail:
        jail.gateway.max_connections = 1
        for _ in range(2):
            assert not await asyncio.wait_for(echoes(jail, 443), 10)
    assert {(e.kind, e.reason) for e in jail.events} == {("unreachable", "Too many open files")}
