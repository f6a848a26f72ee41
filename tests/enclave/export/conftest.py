import json
from types import SimpleNamespace

import pytest

from tests.agents import write_agent
from tests.deployment import Deployment
from tests.enclave.export.apiserver import running_api_server
from tests.enclave.export.engine import running_podman
from tests.enclave.export.support import AWKWARD

SECRET = "canary-a41f07c9d2e6"


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    with running_api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server


@pytest.fixture(scope="session")
def podman():
    with running_podman() as engine:
        yield engine


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """An owner who has built, allowed and exported an agent. Tests work on copies of the broker."""
    folder = tmp_path_factory.mktemp("exported")
    owner = Deployment(folder)
    manifest = write_agent(
        folder / "agent",
        secrets=[{"name": "key", "env": "KEY"}],
        files=[{"path": AWKWARD, "mode": "write", "from": "out"}],
        limits={"memory": "256MiB", "cpus": 1.5, "time": "2m"},
        network=[{"host": "files.example", "port": 9000}],
        exec={},
    )
    bundle = owner.publish(manifest, "agent.bundle")
    owner.as_owner("broker", "secret", "set", "probe/key", stdin=SECRET)
    layout = folder / "images"
    said = json.loads(owner.as_owner("export", "oci", bundle, "-o", layout, "--json"))
    return SimpleNamespace(owner=owner, bundle=bundle, layout=layout, said=said, secret=SECRET)


@pytest.fixture(scope="session")
def images(podman, exported):
    return {name: podman.load(exported.layout, name) for name in ("agent", "broker")}
