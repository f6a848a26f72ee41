"""The pods' own specs, as the API server returns them, run by podman against PostgreSQL."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.deployment import succeed
from tests.enclave.export.engine import Node
from tests.enclave.export.support import AWKWARD, by_kind, template_of
from tests.postgres import Cluster
from tests.support import enclave

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

AGENT = f"""
import enclave_agent, os
for path in ('/var/lib/enclave', '/run/secrets/join', '/mnt/0'):
    assert not os.path.exists(path), path
assert 'ENCLAVE_HOME' not in os.environ
with open(os.path.join({AWKWARD!r}, os.urandom(8).hex()), 'w') as file:
    print(os.environ['KEY'][::-1], enclave_agent.run_code('print(6 * 7)').stdout, file=file)
"""
# As the kubelet asks: with no credential, and no check of the certificate.
PROBE = """
import http.client, ssl, sys
context = ssl._create_unverified_context()
connection = http.client.HTTPSConnection('127.0.0.1', int(sys.argv[1]), context=context)
connection.request('GET', sys.argv[2])
print(connection.getresponse().status)
"""


@pytest.fixture
def pods(exported, api_server, tmp_path):
    def export(*words):
        folder = tmp_path / "objects"
        exported.owner.as_owner(
            *("export", "kubernetes", exported.bundle, "-o", folder, f"--arg={AGENT}"),
            *(f"--volume={AWKWARD}=results", *words),
        )
        texts = [(folder / name).read_text() for name in ("agent.yaml", "broker.yaml")]
        agent, broker = (template_of(by_kind(api_server.admit(text)))["spec"] for text in texts)
        return SimpleNamespace(agent=agent, broker=broker, text="".join(texts))

    return export


@contextmanager
def replica(podman, exported, image, pod, tmp_path):
    folder = shutil.copytree(exported.owner.broker, tmp_path / "broker")
    with Cluster() as database:
        url = database.new_database()

        def administer(*words):
            env = {"ENCLAVE_STORE_URL": url}
            return succeed(enclave("broker", *words, "--dir", folder, env=env))

        administer("move")
        # The replica's network holds no database, so it is given the server's socket.
        database.folder.chmod(0o711)
        inside = f"postgresql://broker@/{url.rpartition('/')[2]}?host=/db&port={database.port}"
        secret = {"store-url": inside, "master-key": (folder / "master.key").read_text()}
        node = Node(podman, "owner", image, secrets={"enclave-broker": secret})
        words = node.words(pod, pod["containers"][0], node.volumes(pod))
        with podman.serving(f"--volume={database.folder}:/db", *words) as name:
            yield SimpleNamespace(name=name, administer=administer, database=database, **secret)


def test_nodes_enrol_once_however_many_pods_they_run(podman, exported, images, pods, tmp_path):
    usual = pods()
    results, names = podman.scratch(), podman.scratch() / "hosts"
    names.write_text("127.0.0.1 enclave-broker.enclave-broker.svc\n")  # for the Service
    names.chmod(0o644)
    with replica(podman, exported, images["broker"], usual.broker, tmp_path) as broker:
        token = broker.administer("join-token", "--uses", "2")
        first, second, third = (
            Node(
                podman,
                name,
                images["agent"],
                secrets={"enclave-join-token": {"token.json": token}},
                seccomp=exported.layout / "seccomp.json",
                claims={"results": results},
            )
            for name in ("node-1.example", "node-2.example", "node-3.example")
        )

        def run(node, pod):
            return node.run(pod, f"--volume={names}:/etc/hosts", network=f"container:{broker.name}")

        def enrolment(node, pod):
            outcomes = run(node, pod)
            return [*map(succeed, outcomes.values())][1].strip()

        first.volumes(usual.agent)
        with ThreadPoolExecutor() as together:
            said = sorted(together.map(enrolment, [first] * 3, [usual.agent] * 3))
        already = "Already enrolled as node-1.example."
        assert said == [already, already, "Enrolled as node-1.example (SIMULATED)."]
        assert "Enrolled as node-2" in enrolment(second, pods("--privileged").agent)

        # The token is now used up, which stops new nodes alone.
        assert enrolment(first, pods("--seccomp-profile=enclave.json").agent) == already
        refused = run(third, usual.agent)
        assert "agent" not in refused
        assert "used up" in refused["enrol"].stderr
        written = [path.read_text().split() for path in results.iterdir()]
        assert written == [[exported.secret[::-1], "42"]] * 5

        hosts = json.loads(broker.administer("hosts", "list", "--json"))["hosts"]
        assert [host["name"] for host in hosts] == ["node-1.example", "node-2.example"]
        broker.administer("hosts", "remove", "node-1.example")
        assert run(first, usual.agent)["agent"].returncode == 126

    master_key = getattr(broker, "master-key").strip()
    for secret in (exported.secret, json.loads(token)["token"], master_key):
        assert secret not in usual.text


def test_the_broker_answers_its_probes_and_drains(podman, exported, images, pods, tmp_path):
    pod = pods().broker
    (container,) = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    with replica(podman, exported, images["broker"], pod, tmp_path) as broker:

        def probes():
            asked = (
                container[f"{k}Probe"]["httpGet"] for k in ("startup", "liveness", "readiness")
            )
            command = ("exec", broker.name, "python3", "-c", PROBE)
            return [int(succeed(podman(*command, ports[p["port"]], p["path"]))) for p in asked]

        assert probes() == [200, 200, 200]
        broker.database.crash()
        assert probes() == [200, 200, 503]
        succeed(podman("stop", f"--time={pod['terminationGracePeriodSeconds']}", broker.name))
        assert podman("inspect", "-f={{.State.ExitCode}}", broker.name).stdout == "0\n"
