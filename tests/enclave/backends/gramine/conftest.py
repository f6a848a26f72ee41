import asyncio

import pytest

import enclave
from tests.enclave.backends.gramine.support import write_sample


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gramine")
    manifest = write_sample(folder / "agent")
    return asyncio.run(enclave.build(manifest, folder / "sample.bundle", dev=True, gramine=True))
