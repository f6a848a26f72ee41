"""The endpoint's time limits, shortened, and a certificate that is not renewed."""

import asyncio
import socket
import ssl
import time
from types import SimpleNamespace

import pytest

from attest.base.certificates import Credential, server_extensions
from enclave.contract import service
from enclave.guest.service import draining
from enclave.guest.service.endpoint import Certified, Endpoint
from enclave.guest.service.hop import LoopbackHop
from tests.support import until


@pytest.fixture
async def scene():
    """A public port, in front of a socket that is bound and does not listen yet."""
    root = Credential.create("root", ca=True)
    own = Credential.create("service", root, extensions=server_extensions("localhost"))
    answer = SimpleNamespace(
        certificate=own.certificate_pem,
        root=root.certificate_pem,
        public=True,
        caller=lambda _: None,
    )
    with socket.socket() as agent:
        agent.bind(("127.0.0.1", 0))
        port, refusals, writers = agent.getsockname()[1], [], []
        ports = [{"port": port, "allow": [], "public": True}]
        endpoint = Endpoint(ports, LoopbackHop({}), 4, lambda why, *_: refusals.append(why))
        certified = Certified.of(answer, own.key)
        endpoint.certify(certified, time.monotonic() + 60)

        async def connect(tls=True):
            ours, theirs = socket.socketpair()
            theirs.setblocking(False)
            endpoint.answer(theirs, port)
            context = ssl.create_default_context(cadata=root.certificate_pem)
            options = {"ssl": context, "server_hostname": "localhost"} if tls else {}
            reader, writer = await asyncio.open_connection(sock=ours, **options)
            writers.append(writer)
            return reader

        yield SimpleNamespace(**locals())
        endpoint.close()
        await until(lambda: not endpoint.connections)
        for writer in writers:
            writer.transport.abort()


@pytest.mark.parametrize(
    ("limit", "reason"),
    [("HANDSHAKE_SECONDS", "slow"), ("SERVER_WAIT_SECONDS", "no-server"), ("IDLE_SECONDS", "idle")],
)
async def test_a_connection_that_gets_nowhere_is_closed(scene, monkeypatch, limit, reason):
    monkeypatch.setattr(service, limit, 0.06)
    if reason == "idle":
        scene.agent.listen()
    reader = await scene.connect(tls=reason != "slow")
    assert await reader.read() == b""
    assert scene.refusals == [reason]


async def test_a_caller_waits_for_a_server_that_is_restarting(scene):
    reader = await scene.connect()
    await asyncio.sleep(0.06)
    scene.agent.listen()
    with (await asyncio.to_thread(scene.agent.accept))[0] as accepted:
        accepted.sendall(b"here")
    assert await reader.read() == b"here"


async def test_a_withheld_renewal_closes_every_connection(scene):
    scene.agent.listen()
    reader = await scene.connect()
    await until(lambda: all(each.pump for each in scene.endpoint.connections))
    scene.endpoint.certify(scene.certified, time.monotonic() + 0.05)
    assert await reader.read() == b""
    with pytest.raises(ConnectionError):
        await scene.connect()
    assert scene.refusals == ["uncertified"] * 2


async def test_a_handshake_cannot_be_padded_out(scene):
    await scene.connect(tls=False)
    hello = b"\x01\x01\x00\x00" + bytes(8000)  # the start of one that claims 64 KiB
    scene.writers[0].write(b"".join(b"\x16\x03\x01\x00\x01%c" % byte for byte in hello))
    await until(lambda: scene.refusals)
    assert scene.refusals == ["not-tls"]


async def accepted_by_agent(scene):
    scene.agent.listen()
    await scene.connect()
    accepted = (await asyncio.to_thread(scene.agent.accept))[0]
    accepted.settimeout(10)
    await until(lambda: all(each.pump for each in scene.endpoint.connections))
    return accepted


async def test_a_drain_does_not_pass_withheld_bytes_off_as_an_empty_stream(scene):
    with await accepted_by_agent(scene) as accepted:
        await draining.drain(scene.endpoint.connections, 0)
        with pytest.raises(ConnectionResetError):
            accepted.recv(1)


async def test_a_lack_of_memory_cuts_a_stream_and_leaves_no_hole(scene, monkeypatch):
    def fail(*_):
        raise MemoryError

    with await accepted_by_agent(scene) as accepted:
        monkeypatch.setattr("enclave.guest.service.streams.Plain.encode", fail)
        scene.writers[0].write(b"lost")
        with pytest.raises(ConnectionResetError):
            await asyncio.to_thread(accepted.recv, 1)
