import os

import pytest

from tests.agents import write_agent
from tests.deployment import Deployment
from tests.enclave.run.scene import staged_scene


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    """A simulated broker, not yet serving, with one enrolled host and one allowed probe."""
    deployment = Deployment(
        tmp_path_factory.mktemp("deployment"), any_store=False
    )  # scenes copy it
    deployment.secret = f"sk-{os.urandom(16).hex()}"
    deployment.as_owner("broker", "secret", "set", "probe/key", stdin=deployment.secret + "\n")
    deployment.as_owner("broker", "secret", "set", "probe/pem", stdin=deployment.secret)
    manifest = write_agent(
        deployment.owner / "agent",
        secrets=[{"name": "key", "env": "KEY"}, {"name": "pem", "file": "/run/secrets/pem"}],
    )
    deployment.bundle = deployment.publish(manifest, "probe.bundle")
    with deployment.serving() as url:
        deployment.enrol(url)
    return deployment


@pytest.fixture
async def scene(deployment, monkeypatch):
    monkeypatch.setenv("ENCLAVE_HOME", str(deployment.host_env["ENCLAVE_HOME"]))
    async with staged_scene(deployment) as scene:
        yield scene
