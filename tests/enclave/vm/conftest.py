import pytest_asyncio

import enclave
from tests.agents import write_agent


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def bundle(tmp_path_factory):
    """A probe with a writable folder, an allowed host, a secret and a clean room."""
    folder = tmp_path_factory.mktemp("probe")
    manifest = write_agent(
        folder / "agent",
        files=[{"path": "/out", "mode": "write"}],
        network=[{"host": "echo.example", "port": 7}, {"host": "localhost", "port": 9}],
        secrets=[{"name": "key", "env": "KEY"}],
        limits={"output": "1MiB", "disk": "8MiB"},
        exec={},
    )
    return (await enclave.build(manifest, folder / "probe.bundle", dev=True)).path
