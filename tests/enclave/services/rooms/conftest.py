import os

import pytest

from enclave.backends.measuring import read_bundle
from tests.deployment import Deployment
from tests.enclave.run.scene import staged_scene
from tests.enclave.services.rooms.support import Tamperer, write_caller


@pytest.fixture(scope="session")
def owner(tmp_path_factory):
    """An agent with [exec], allowed by `enclave broker allow`, and a host to run it."""
    owner = Deployment(tmp_path_factory.mktemp("room"))
    owner.secrets = {name: f"sk-{os.urandom(20).hex()}" for name in ("key", "pem")}
    for name, value in owner.secrets.items():
        owner.as_owner("broker", "secret", "set", f"probe/{name}", stdin=value)
    owner.bundle = owner.publish(write_caller(owner.owner / "agent"), "probe.bundle")
    owner.room = read_bundle(owner.bundle).config.exec.measurement
    with owner.serving() as url:
        owner.enrol(url)
    return owner


@pytest.fixture
async def scene(owner, monkeypatch):
    monkeypatch.setenv("ENCLAVE_HOME", str(owner.host_env["ENCLAVE_HOME"]))
    async with staged_scene(owner) as scene:
        yield scene


@pytest.fixture
def tamperer(monkeypatch):
    return Tamperer(monkeypatch)
