"""Objects for configurations that need no build."""

import argparse

from attest.identity import BrokerIdentity
from enclave.backends.measuring import MeasuredBundle
from enclave.bundle.index import Contents, Entry
from enclave.config import (
    Agent,
    BundleConfig,
    Exec,
    Folder,
    Gramine,
    Limits,
    Listen,
    NetworkRule,
    Sgx,
)
from enclave.export.kubernetes import options
from enclave.export.kubernetes.agent import agent_objects

MIB = 2**20
AWKWARD = "/a: b #c\"'\\ $(NODE_NAME) $$ {x} &y *z !!null ü 😀"
# All that a manifest can ask of a pod.
EVERYTHING = {
    "gramine": Gramine(3, "1.9", "0" * 64, Sgx()),
    "files": (Folder("/data", "read"), Folder("/out", "write"), Folder("/kept", "measured")),
    "network": (
        NetworkRule("api.example.com"),
        NetworkRule("*.example.org", 8443),
        NetworkRule("db.corp.example", 5432, private=True),
        NetworkRule("192.0.2.7", 80),
        NetworkRule("2001:db8::7"),
    ),
    "limits": Limits(memory=512 * MIB, cpus=1.5, time=90.5),
    "exec": Exec(time=5, memory=256 * MIB, processes=8, output=1000, calls=10),
}
ORDER = "0f" * 16
LISTEN = (Listen(8000, allow=("client:ops",)), Listen(9090, public=True))
STATE = (Folder("/state", "write", sealed=True),)


def bundle_of(name="triage", *, simulated=False, **sections):
    broker = BrokerIdentity(simulated=simulated, ca="", statement_key={})
    config = BundleConfig(Agent(name, "agent.py", host_args=True), broker, **sections)
    fields = dict.fromkeys(MeasuredBundle.__struct_fields__) | {
        "measurement": ("cd" if config.gramine else "ab") * 32,
        "config": config,
        "contents": Contents("3.11", "", {}),
        "entries": [Entry("/app/agent.py", "644", 64 * MIB)],
    }
    return MeasuredBundle(**fields)


def cluster_for(bundle, *words):
    parser = argparse.ArgumentParser()
    options.add_options(parser)
    return options.read_options(parser.parse_args(words), bundle, "1.0")


def objects_for(bundle, *words):
    return by_kind(agent_objects(bundle, cluster_for(bundle, *words)))


def by_kind(objects):
    return {each["kind"]: each for each in objects}


def template_of(objects):
    if "CronJob" in objects:
        return objects["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]
    return (objects.get("Job") or objects["Deployment"])["spec"]["template"]
