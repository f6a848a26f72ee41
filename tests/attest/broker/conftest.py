import asyncio
import shutil
import threading
from contextlib import AsyncExitStack, closing

import pytest

from attest.broker import open_broker, serve
from enclave.host.simulation import init_simulated_broker, simulation_kit
from enclave.host.tpm.enrolment import endorsement
from enclave.host.tpm.quoting import TpmQuoter
from sim.sgx.platform import Platform
from sim.tpm.software import SoftwareTpm
from sim.tpm.vendor import TpmFactory
from tests.attest.broker.harness import AGENT, VALUE, Clock, Machine, Site, grant
from tests.postgres import on_chosen_store

LOOPBACK = ("127.0.0.1", 0)


@pytest.fixture(scope="session")
def _world(tmp_path_factory):
    """A broker's folder and two machines, of which the first is enrolled."""
    base = tmp_path_factory.mktemp("broker")
    folder, stack = base / "template", AsyncExitStack()
    init_simulated_broker(folder)

    async def machine(name):
        kit = simulation_kit(folder)
        TpmFactory.from_json(kit["tpm_factory"]).manufacture(base / name)
        tcti = (await stack.enter_async_context(SoftwareTpm(base / name))).tcti
        keys = endorsement(tcti)
        quoter = stack.enter_context(closing(TpmQuoter(tcti, keys.ak_handle)))
        return Machine(tcti, keys, quoter, Platform.from_json(kit["platform"]))

    async def build():
        enrolled, unenrolled = await machine("enrolled"), await machine("unenrolled")
        async with open_broker(folder) as broker, serve(broker, LOOPBACK) as server:
            await broker.set_secret(AGENT, "key", VALUE)
            await broker.allow(grant())
            await enrolled.enrol(server.url, await broker.join_token(), name="node-1")
        return folder, enrolled, unenrolled

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(build(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def machine(_world):
    return _world[1]


@pytest.fixture
def unenrolled(_world):
    """Genuine, but not enrolled."""
    return _world[2]


@pytest.fixture
def sqlite_folder(_world, tmp_path):
    return shutil.copytree(_world[0], tmp_path / "the owner's bröker?")


@pytest.fixture
def folder(sqlite_folder):
    return on_chosen_store(sqlite_folder)


@pytest.fixture
async def site(folder, machine):
    clock = Clock()
    async with (
        open_broker(folder, clock=clock) as broker,
        serve(broker, LOOPBACK, LOOPBACK) as server,
    ):
        yield Site(folder, broker, server, clock, machine)
