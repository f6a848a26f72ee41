"""A relay that cannot hear of a revocation."""

import asyncio

import aiohttp
import pytest

from attest.relay import active
from tests.attest.broker.replicas.support import Tap
from tests.attest.relay.support import staged

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("comes_back", [False, True])
async def test_a_relay_that_is_cut_off_passes_nothing_after_a_second(
    shared, monkeypatch, comes_back
):
    monkeypatch.setattr(active, "_CHECK_TIMEOUT", 30.0 if comes_back else 2.0)
    async with Tap(shared) as tap, staged(shared) as stage:
        upstream = stage.upstream
        upstream.reply = upstream.stream
        async with stage.request() as stream:
            tap.flowing.clear()
            try:
                await asyncio.sleep(1)
                upstream.chunks.put_nowait(b"late\n")
                line = asyncio.create_task(stream.content.readline())
                await asyncio.wait([line], timeout=0.3 if comes_back else None)
                assert line.done() != comes_back
            finally:
                tap.flowing.set()
            if comes_back:
                assert await line == b"late\n"
            else:
                assert isinstance(line.exception(), aiohttp.ClientPayloadError)
