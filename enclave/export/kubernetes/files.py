"""Writes the objects, and says what they expect to find in the cluster."""

import os
from pathlib import Path

from attest.base.files import write_whole
from attest.errors import BadInput
from enclave.backends.measuring import MeasuredBundle
from enclave.config import BundleConfig
from enclave.export.kubernetes import agent, yaml
from enclave.export.kubernetes.broker import broker_objects
from enclave.export.kubernetes.common import BROKER, Cluster

_HEADER = b"# Written by `enclave export kubernetes`, which will replace this file.\n"


def write_objects(bundle: MeasuredBundle, cluster: Cluster, folder: Path) -> list[Path]:
    """Write two files, as they belong in two clusters if the owner does not trust the agent's."""
    files = {
        folder / "agent.yaml": yaml.documents(agent.agent_objects(bundle, cluster)),
        folder / "broker.yaml": yaml.documents(broker_objects(cluster)),
    }
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.", "Choose another name for the output.")
    for path in files:
        if os.path.lexists(path) and not _is_ours(path):
            raise BadInput(
                f"{path} exists, and `enclave export` did not write it.", "Choose another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        write_whole(path, _HEADER + text.encode())
    return list(files)


def prerequisites(config: BundleConfig, cluster: Cluster) -> list[str]:
    """List what the owner must create in the cluster before applying the objects."""
    here, there = cluster.namespace, cluster.broker_namespace
    needs = [f"Secret {there}/{BROKER}, with store-url, master-key and store-ca.crt"]
    if agent.enrols(config):
        needs.append(f"Secret {here}/{agent.TOKEN_SECRET}, with {agent.TOKEN_KEY}")
    if cluster.proxy_secret:
        needs += [f"Secret {each}/{cluster.proxy_secret}, with url" for each in (here, there)]
    for folder, claim in agent.claims(config, cluster).items():
        needs.append(f"PersistentVolumeClaim {here}/{claim}, for {folder.path}")
    if not config.broker.simulated:
        needs.append("Intel's SGX device plugin, and AESM on each node")
        if config.tpm and not cluster.privileged:
            needs.append(f"A device plugin that offers /dev/tpmrm0 as {cluster.tpm_resource}")
    return needs


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_HEADER)) == _HEADER
