"""A gateway that has several addresses for the broker."""

import socket
from contextlib import ExitStack, closing

import pytest

from attest.broker import open_broker, serve
from enclave.services.gateway import replicas
from enclave.services.gateway.dial import Dialler
from tests.attest.broker.replicas.support import LOOPBACK


@pytest.fixture
def reached(site):
    async def reached(addresses, times):
        chooser = replicas.Replicas("broker", addresses, Dialler(), site.broker.identity.ca)
        found = []
        for _ in range(times):
            with closing(await chooser.connect()) as connection:
                found.append(connection.getpeername())
        return found

    return reached


async def test_no_replica_that_is_down_silent_or_unready_is_chosen(site, reached):
    with ExitStack() as stack:
        silent = stack.enter_context(socket.create_server(LOOPBACK))
        (down := stack.enter_context(socket.socket())).bind(LOOPBACK)
        async with open_broker(site.folder) as broker, serve(broker, LOOPBACK) as unready:
            broker.draining = True
            bad = [silent.getsockname(), down.getsockname(), unready.address]
            assert await reached([*bad, site.server.address], 4) == [site.server.address] * 4
            # With none ready, the guest is still put through, to be told why.
            assert await reached(bad[1:], 2) == [unready.address] * 2


async def test_a_retry_meets_another_replica(site, reached, monkeypatch):
    monkeypatch.setattr(replicas, "STAGGER_SECONDS", 60)
    async with serve(site.broker, LOOPBACK) as other:
        both = [site.server.address, other.address]
        assert sorted(await reached(both, 2)) == sorted(both)
