"""SIGTERM finishes what is in hand."""

import asyncio
import signal

import aiohttp
import pytest

from attest.identity import BrokerIdentity
from attest.wire import kbs
from tests.attest.broker.harness import HELLO, Guest, Wire, pinned
from tests.attest.broker.replicas.support import replica, status_of
from tests.attest.relay.support import staged
from tests.support import until


async def test_a_drain_lets_a_stream_end_and_an_exchange_finish(folder, machine):
    async with staged(folder) as stage:
        stage.upstream.reply, identity = stage.upstream.stream, stage.broker.identity
        guest = Guest(stage.address, identity, machine)
        wire = await Wire.open(stage.address, pinned(identity))
        _, headers, reply = await wire.send(kbs.AUTH_PATH, HELLO)
        guest.nonce, cookie = reply["nonce"], {"Cookie": headers["set-cookie"].partition(";")[0]}
        evidence = guest.evidence()
        async with stage.request() as stream:
            draining = asyncio.create_task(stage.server.drain(0, 60))
            assert (await wire.send("/healthz"))[0] == 503
            assert (await wire.send(kbs.ATTEST_PATH, evidence, cookie))[0] == 200
            wire.close()
            with pytest.raises(ConnectionRefusedError):
                await Wire.open(stage.address, pinned(identity))
            assert not (await asyncio.wait([draining], timeout=0.1))[0]
            for chunk in (b"the end", None):
                stage.upstream.chunks.put_nowait(chunk)
            assert await stream.read() == b"the end"
        await draining


async def test_a_stream_that_outlasts_the_drain_is_cut(folder):
    async with staged(folder) as stage:
        stage.upstream.reply = stage.upstream.stream
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=stage.tls)) as client:
            stage.client = client
            async with stage.request() as stream:
                await stage.server.drain(0, 0.05)
                await stage.stop()
                with pytest.raises(aiohttp.ClientPayloadError):
                    await stream.read()


@pytest.mark.slow
async def test_sigterm_fails_readiness_first_and_a_second_signal_ends_the_wait(folder, machine):
    identity = BrokerIdentity.load(folder / "identity.json")
    async with replica({}, "--dir", str(folder), "--drain-delay", "1h") as server:

        async def unready():
            return await status_of(server.address, identity, "/healthz") == 503

        assert not await unready()
        server.terminate()
        await until(unready)
        assert await status_of(server.address, identity, "/livez") == 200
        assert await Guest(server.address, identity, machine).attest()
        server.send_signal(signal.SIGTERM)
        assert await server.wait() == 0
