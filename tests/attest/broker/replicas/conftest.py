from contextlib import AsyncExitStack

import pytest

from attest.broker import open_broker, serve
from tests.attest.broker.harness import Site
from tests.attest.broker.replicas.support import LOOPBACK


@pytest.fixture
def shared(cluster, sqlite_folder):
    """The usual broker's folder, with its store in PostgreSQL."""
    return cluster.adopt(sqlite_folder)


@pytest.fixture
async def sites(shared, machine):
    """Three replicas, each under another name, that share nothing but the database."""
    async with AsyncExitStack() as stack:
        made = []
        for number in range(3):
            broker = await stack.enter_async_context(open_broker(shared))
            serving = serve(broker, LOOPBACK, public_url=f"https://replica-{number}.test")
            made.append(
                Site(shared, broker, await stack.enter_async_context(serving), None, machine)
            )
        yield made
