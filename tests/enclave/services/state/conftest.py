import pytest

from tests.agents import write_agent
from tests.deployment import Deployment
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.run.scene import staged_scene
from tests.enclave.services.state.support import FILES, Stage, publish


@pytest.fixture(scope="session")
def stateful(tmp_path_factory):
    """A broker and an enrolled host. `bundles` builds and allows a probe when it is first used."""
    deployment, built = Deployment(tmp_path_factory.mktemp("state"), any_store=False), {}

    def bundles(backend="sim", **agent):
        if (key := (backend, *agent.items())) not in built:
            folder = deployment.owner / f"probe-{len(built)}"
            built[key] = publish(deployment, write_agent(folder, agent=agent, files=FILES), backend)
        return built[key]

    deployment.bundles = bundles
    with deployment.serving() as url:
        deployment.enrol(url)
    return deployment


@pytest.fixture
def variant():
    return {}


@pytest.fixture(params=["sim", pytest.param("gramine-direct", marks=needs_gramine)])
def each_backend(request, variant):
    variant["backend"] = request.param


@pytest.fixture
async def stage(stateful, variant, request, monkeypatch, tmp_path):
    if "each_backend" in request.fixturenames:
        request.getfixturevalue("each_backend")
    bundle = stateful.bundles(**variant)
    monkeypatch.setenv("ENCLAVE_HOME", str(stateful.host_env["ENCLAVE_HOME"]))
    async with staged_scene(stateful) as scene:
        yield Stage(scene, *bundle, tmp_path, variant.get("backend"))
