"""The objects, as a real API server judges them. It has no node, so nothing here runs."""

import json
import random

import pytest

from enclave.config import Folder, Limits
from enclave.export.kubernetes.files import write_objects, yaml_documents
from tests.enclave.export.engine import expand
from tests.enclave.export.support import (
    AWKWARD,
    EVERYTHING,
    LISTEN,
    ORDER,
    STATE,
    bundle_of,
    by_kind,
    cluster_for,
    template_of,
)

pytestmark = pytest.mark.slow

CASES = {
    "simulated": (bundle_of(simulated=True), ""),
    "simulated, no TPM": (bundle_of(simulated=True, tpm=False), "--replicas 1"),
    "SGX, no TPM": (bundle_of(tpm=False, gramine=EVERYTHING["gramine"]), "--job 0123abcd"),
    "SGX, scheduled": (
        bundle_of("N" * 63, **EVERYTHING),
        """--schedule @daily --seccomp-profile enclave/seccomp.json --volume /data=a.b
        --broker https://a.example:8443 --broker [2001:db8::1] --load-balancer
        --public-url https://a.example""",
    ),
    "SGX, privileged, by a proxy": (
        bundle_of(**EVERYTHING),
        """--privileged --group 113 --proxy http://proxy.example:3128 --proxy-secret proxy
        --no-proxy corp.example,192.0.2.0/24""",
    ),
}


def written(folder, bundle, *words):
    return [path.read_text() for path in write_objects(bundle, cluster_for(bundle, *words), folder)]


def pod_of(objects, namespace):
    template = template_of(objects)
    metadata = template["metadata"] | {"name": "pod", "namespace": namespace}
    return json.dumps({"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata})


@pytest.mark.parametrize("case", CASES)
def test_a_strict_dry_run_admits_every_object_and_its_pod(case, api_server, tmp_path):
    bundle, words = CASES[case]
    texts = written(tmp_path, bundle, *words.split())
    agent, broker = (by_kind(api_server.admit(text)) for text in texts)
    assert agent.keys() == {"NetworkPolicy", "CronJob" if "--schedule" in words else "Job"}
    assert broker.keys() == {"NetworkPolicy", "Service", "PodDisruptionBudget", "Deployment"}
    api_server.admit(pod_of(agent, "enclave-agents"))
    api_server.admit(pod_of(broker, "enclave-broker"))  # where the `restricted` level is enforced


@pytest.mark.parametrize(
    ("bundle", "kinds"),
    [
        (
            bundle_of(
                "7 days", listen=LISTEN, **EVERYTHING | {"limits": Limits(2**29, 1.5, time=86400)}
            ),
            {"Service", "Deployment"},
        ),
        (bundle_of(simulated=True, listen=LISTEN, files=STATE), {"Service", "Deployment"}),
        (bundle_of(simulated=True, tpm=False, listen=LISTEN), {"Service", "Deployment"}),
        (bundle_of(simulated=True), {"Deployment"}),
    ],
)
def test_a_strict_dry_run_admits_a_service_and_its_pod(bundle, kinds, api_server, tmp_path):
    words = "--order", ORDER, f"--max-leases={1 if bundle.config.files else 2}"
    agent = by_kind(api_server.admit(written(tmp_path, bundle, *words)[0]))
    assert agent.keys() == {"NetworkPolicy", *kinds}
    assert template_of(agent)["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    api_server.admit(pod_of(agent, "enclave-agents"))


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("readOnlyRootFilesystem", "readOnlyRootFileSystem", "unknown field"),
        ("hostUsers: false", "hostUsers: true", "`hostUsers` must be false"),
        ('namespace: "enclave-agents"', 'namespace: "enclave-broker"', "PodSecurity"),
    ],
)
def test_the_dry_run_can_fail(right, wrong, complaint, api_server, tmp_path):
    text, _ = written(tmp_path, bundle_of(simulated=True))
    done = api_server.dry_run(text.replace(right, wrong))
    assert done.returncode
    assert complaint in done.stderr


@pytest.mark.parametrize(
    "name", ["y", "no", "null", "1e3", "0o7", "0x1F", "1_0", "A.b_", "😀\n: x"]
)
def test_names_from_a_manifest_stay_data(name, api_server, tmp_path):
    bundle = bundle_of(name, simulated=True, files=(Folder(AWKWARD, "read"),))
    argument = f"\n---\nkind: Secret\n{AWKWARD}"
    text, _ = written(tmp_path, bundle, f"--arg={argument}")
    policy, job = api_server.admit(text)
    template = job["spec"]["template"]
    assert template["metadata"]["annotations"]["enclave-runner/agent"] == name
    assert (
        policy["spec"]["podSelector"]["matchLabels"].items()
        <= template["metadata"]["labels"].items()
    )
    args = [expand(a, {"NODE_NAME": "node"}) for a in template["spec"]["containers"][0]["args"]]
    assert args[-3:] == [f"--mount={AWKWARD}=/mnt/0", "--", argument]


def test_kubernetes_reads_back_any_text(api_server):
    chance = random.Random(8)
    pieces = [*map(chr, range(0x100)), "\u2028", "\ufeff", "\uffff", "😀", "---\n", ": ", "\\U"]
    data = {f"k{n}": "".join(chance.choices(pieces, k=chance.randrange(12))) for n in range(500)}
    data |= {word: word for word in ("y", "no", "on", "Off", "null", "1e3", "0o7", ".inf", "1.0")}
    metadata = {"name": "texts", "namespace": "enclave-agents"}
    text = yaml_documents(
        [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}]
    )
    assert api_server.admit(text)[0]["data"] == data
