"""What the objects ask for. `test_api_server` shows that Kubernetes takes them."""

import ipaddress
import random
import re

import pytest

from attest.base.net.public import is_public
from attest.base.net.relayed import RelayRule
from attest.errors import BadInput
from enclave.cli.main import main
from enclave.config import Folder, Gramine, Limits, NetworkRule, Secret, Sgx
from enclave.contract.layout import GRACE_SECONDS
from enclave.export.kubernetes.agent import claims
from enclave.export.kubernetes.broker import broker_objects
from enclave.export.kubernetes.common import object_name
from enclave.export.kubernetes.files import write_objects
from enclave.services.sealed.transfer import SEALING_SECONDS
from tests.enclave.export.support import (
    EVERYTHING,
    bundle_of,
    by_kind,
    cluster_for,
    objects_for,
    template_of,
)

SGX = {"gramine": EVERYTHING["gramine"]}


def pod_for(bundle, *words):
    pod = template_of(objects_for(bundle, *words))["spec"]
    containers = (*(pod["initContainers"] or ()), *pod["containers"])
    return pod, {container["name"]: container for container in containers}


def admits(objects, address, port):
    """Whether the policy lets a pod reach an address outside the cluster."""
    address = ipaddress.ip_address(address)

    def holds(block):
        ranges = [block["cidr"], *block.get("except", ())]
        inside, *excepted = (address in ipaddress.ip_network(each) for each in ranges)
        return inside and not any(excepted)

    return any(
        {"protocol": "TCP", "port": port} in rule["ports"]
        and (not rule["to"] or any(holds(p["ipBlock"]) for p in rule["to"] if "ipBlock" in p))
        for rule in objects["NetworkPolicy"]["spec"]["egress"]
    )


def test_the_container_gets_the_manifests_limits_and_its_devices():
    pod, containers = pod_for(bundle_of(**EVERYTHING))
    assert containers["agent"]["resources"]["limits"] == {
        "memory": f"{512 + 2 * 256 + 256}Mi",
        "cpu": "1500m",
        "githedgehog.com/tpmrm": "1",
        "sgx.intel.com/enclave": "1",
        "sgx.intel.com/epc": f"{512 + 2 * 256}Mi",
    }
    assert "githedgehog.com/tpmrm" in containers["enrol"]["resources"]["limits"]
    assert pod["activeDeadlineSeconds"] == 91 + 600
    mounts = {m["mountPath"]: m["readOnly"] for m in containers["agent"]["volumeMounts"]}
    assert (mounts["/mnt/0"], mounts["/mnt/1"], mounts["/var/run/aesmd"]) == (True, False, True)
    assert not mounts["/var/lib/enclave/enrolments"]  # it holds the queue for the node's TPM


def test_with_edmm_the_address_space_is_not_reserved():
    gramine = Gramine(3, "1.9", "", Sgx(edmm=True, enclave_size=2**36))
    _, containers = pod_for(bundle_of(gramine=gramine, limits=Limits()))
    assert containers["agent"]["resources"]["limits"]["sgx.intel.com/epc"] == "2048Mi"


def test_simulation_asks_for_no_device():
    _, containers = pod_for(bundle_of(simulated=True, **SGX))
    assert containers["agent"]["resources"]["limits"] == {}
    assert "--backend=gramine-direct" in containers["agent"]["args"]


def test_the_join_token_reaches_the_enrolment_alone():
    _, containers = pod_for(bundle_of(**SGX))
    mounted = {name: [m["name"] for m in each["volumeMounts"]] for name, each in containers.items()}
    assert [name for name in mounted if "token" in mounted[name]] == ["enrol"]
    assert pod_for(bundle_of(tpm=False, **SGX))[1].keys() == {"agent"}


def test_the_policy_admits_what_the_manifest_needs_and_no_other_port():
    objects = objects_for(bundle_of(**EVERYTHING))
    assert objects["NetworkPolicy"]["spec"]["policyTypes"] == ["Ingress", "Egress"]
    assert "ingress" not in objects["NetworkPolicy"]["spec"]
    wanted = [("1.2.3.4", 443), ("2600::1", 8443), ("10.0.0.1", 5432), ("192.0.2.7", 80)]
    others = [("1.2.3.4", 80), ("10.0.0.1", 443), ("192.0.2.8", 80), ("1.2.3.4", 53)]
    assert [admits(objects, *each) for each in wanted + others] == [True] * 4 + [False] * 4


def test_a_name_opens_the_addresses_that_the_gateway_calls_public():
    objects = objects_for(bundle_of(simulated=True, network=(NetworkRule("a.example"),)))
    chance = random.Random(4)
    addresses = [str(ipaddress.IPv4Address(chance.getrandbits(32))) for _ in range(500)]
    for address in (*addresses, "169.254.169.254", "168.63.129.16", "fd00::1"):
        assert admits(objects, address, 443) == is_public(address), address


def test_with_no_network_rule_only_the_broker_is_open():
    objects = objects_for(bundle_of(simulated=True), "--broker", "192.0.2.1:9")
    assert objects["NetworkPolicy"]["spec"]["egress"] == [
        {"to": [{"ipBlock": {"cidr": "192.0.2.1/32"}}], "ports": [{"protocol": "TCP", "port": 9}]}
    ]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("words", [[], ["--proxy=192.0.2.9:3128", "--no-proxy=model.example"]])
def test_a_relayed_host_opens_nothing(private, words):
    relayed = bundle_of(
        simulated=True,
        network=(NetworkRule("model.example", private=private),),
        secrets=(Secret("key", "KEY", relay=RelayRule(host="model.example", allow=())),),
    )
    policy, without = (
        objects_for(each, "--broker=192.0.2.1:9", *words)["NetworkPolicy"]
        for each in (relayed, bundle_of(simulated=True))
    )
    assert policy == without


def test_the_admin_listener_is_shut_even_where_no_policy_is_enforced():
    objects = by_kind(broker_objects(cluster_for(bundle_of(simulated=True))))
    (container,) = template_of(objects)["spec"]["containers"]
    assert [a for a in container["args"] if "admin" in a] == ["--admin-listen=127.0.0.1:8444"]
    assert [port["containerPort"] for port in container["ports"]] == [8443]


def test_a_pod_that_is_lost_with_its_node_is_not_run_again():
    """Its container never ends, so it has no exit code for a rule to match."""
    rules = objects_for(bundle_of(simulated=True))["Job"]["spec"]["podFailurePolicy"]["rules"]
    lost = {"type": "DisruptionTarget", "status": "True"}
    assert {"action": "FailJob", "onPodConditions": [lost]} in rules


def test_a_stopped_pod_has_time_to_seal_its_outputs():
    bundle = bundle_of(simulated=True, files=(Folder("/out", "write", sealed=True),))
    pod, _ = pod_for(bundle, "--job=1")
    assert pod.get("terminationGracePeriodSeconds", 30) > GRACE_SECONDS + SEALING_SECONDS


def test_the_agents_output_is_not_copied_into_the_pods_status():
    _, containers = pod_for(bundle_of(simulated=True))
    assert {each.get("terminationMessagePolicy", "File") for each in containers.values()} == {
        "File"
    }


def test_two_agents_never_share_a_claim_by_default():
    names = []
    for agent, path in [("a", "/b-c"), ("a-b", "/c"), ("a", "/b/c"), ("a.b", "/c"), ("a", "/b.c")]:
        bundle = bundle_of(agent, simulated=True, files=(Folder(path, "write"),))
        names += claims(bundle.config, cluster_for(bundle)).values()
    assert len(set(names)) == 5


def test_a_proxy_takes_the_place_of_the_hosts_that_it_carries(monkeypatch):
    monkeypatch.setenv("ENCLAVE_NO_PROXY", "*")  # this machine's, not the cluster's
    words = ["--proxy", "http://192.0.2.9:3128", "--no-proxy", "corp.example,a.example.org"]
    objects = objects_for(bundle_of(**EVERYTHING), *words)
    tried = [("192.0.2.9", 3128), ("10.0.0.1", 5432), ("1.2.3.4", 8443), ("1.2.3.4", 443)]
    assert [admits(objects, *each) for each in tried] == [True, True, True, False]
    assert admits(objects_for(bundle_of(**EVERYTHING), *words[:2]), "192.0.2.9", 3128)
    assert not admits(objects_for(bundle_of(**EVERYTHING), *words[:2]), "1.2.3.4", 443)


def test_a_changed_job_gets_a_new_name_and_a_cron_job_keeps_its_own():
    def name(kind, *words):
        return objects_for(bundle_of(simulated=True), *words)[kind]["metadata"]["name"]

    assert name("Job") == name("Job") != name("Job", "--job=1")
    assert name("CronJob", "--schedule=0 6 * * *", "--image=a/b") == "triage"


def test_any_name_gives_a_label_of_its_own():
    chance = random.Random(2)
    names = {"".join(chance.choices("aA0._-é\n", k=chance.randrange(70))) for _ in range(2000)}
    names |= {object_name(name) for name in names}  # one agent named as another's objects are
    labels = {object_name(name) for name in names}
    assert len(labels) == len(names)
    assert all(re.fullmatch("[a-z0-9]([a-z0-9-]{0,50}[a-z0-9])?", label) for label in labels)


@pytest.mark.parametrize(
    ("sections", "words", "cause"),
    [
        ({}, "", "not built for Gramine"),
        (SGX | {"files": (Folder("/in", "read", sealed=True),)}, "", "only under a job"),
        (SGX, "--job 1 --schedule @daily", "runs once"),
        (SGX, "--volume /data=claim", "no read or write folder"),
        (SGX, "--volume /data=No_Claim", "--volume cannot take"),
        (SGX, "--group 5", "user namespace"),
        (SGX, "--privileged --seccomp-profile a.json", "no seccomp profile"),
        (SGX, "--proxy-secret proxy", "proxy's address"),
        (SGX, "--proxy http://user:hunter2@proxy:3128", "password would be written"),
        (SGX, "--broker https://user:hunter2@broker", "more than a host and a port"),
        (SGX, "--public-url https://$(HOME)", "no usable host and port"),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_written(sections, words, cause, tmp_path):
    bundle = bundle_of(**sections)
    with pytest.raises(BadInput, match=cause) as caught:
        write_objects(bundle, cluster_for(bundle, *words.split()), tmp_path / "out")
    assert "hunter2" not in str(caught.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "option",
    [
        "--namespace=A",
        "--image=https://registry/a",
        "--image=a@sha256:12",
        "--schedule=daily",
        "--replicas=0",
        "--seccomp-profile=../a",
        "--tpm-resource=tpm",
        "--arg=\udcff",
    ],
)
def test_a_mistyped_option_is_named(option, tmp_path, capsys):
    assert main(["export", "kubernetes", "none", "-o", str(tmp_path), option]) == 2
    assert f"argument {option.partition('=')[0]}:" in capsys.readouterr().err


def test_only_an_earlier_export_is_replaced(tmp_path):
    bundle = bundle_of(simulated=True)
    write_objects(bundle, cluster_for(bundle), tmp_path)
    agent, broker = write_objects(bundle, cluster_for(bundle, "--replicas=7"), tmp_path)
    assert "replicas: 7" in broker.read_text()
    broker.write_text("mine")
    before = agent.read_text()
    with pytest.raises(BadInput, match="did not write it"):
        write_objects(bundle, cluster_for(bundle, "--job=1"), tmp_path)
    assert (agent.read_text(), broker.read_text()) == (before, "mine")
