"""Writes the objects as YAML, and says what they expect to find in the cluster.

Every string is quoted. The libraries leave bare whatever *they* would read back as a string, but
Kubernetes reads with other rules, to which `y`, `1e3` and `0o7` are no strings.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from attest.base.files import write_whole
from attest.errors import BadInput
from enclave.backends.measuring import MeasuredBundle
from enclave.config import BundleConfig
from enclave.export.kubernetes import agent
from enclave.export.kubernetes.broker import broker_objects
from enclave.export.kubernetes.common import BROKER, Cluster

_HEADER = b"# Written by `enclave export kubernetes`, which will replace this file.\n"

_BARE_KEY = re.compile(r"(?!(?i:no|on|yes|off|null|true|false)$)[a-z][A-Za-z0-9./-]+")


def write_objects(bundle: MeasuredBundle, cluster: Cluster, folder: Path) -> list[Path]:
    """Write two files, as they belong in two clusters if the owner does not trust the agent's."""
    files = {
        folder / "agent.yaml": yaml_documents(agent.agent_objects(bundle, cluster)),
        folder / "broker.yaml": yaml_documents(broker_objects(cluster)),
    }
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.", "Choose another name for the output.")
    for path in files:
        if os.path.lexists(path) and not _is_ours(path):
            cause = f"{path} exists, and `enclave export` did not write it."
            raise BadInput(cause, "Choose another folder.")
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
    if cluster.order:
        needs.append(f"Order {cluster.order}, with --max-leases {cluster.max_leases or 1}")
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


def yaml_documents(values: Iterable[Mapping[str, object]]) -> str:
    """Return a YAML document for each value. A key whose value is None is left out."""
    return "".join("\n".join(["---", *_lines(value), ""]) for value in values)


def _lines(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            head = key if _BARE_KEY.fullmatch(key) else _scalar(key)
            if inner and isinstance(inner, dict | list):
                yield f"{head}:"
                yield from (f"  {line}" for line in _lines(inner))
            elif inner is not None:
                yield f"{head}: {_scalar(inner)}"
    elif isinstance(value, list) and value:
        for item in value:
            for number, line in enumerate(_lines(item)):
                yield f"{' ' if number else '-'} {line}"
    else:
        yield _scalar(value)


def _scalar(value: object) -> str:
    if isinstance(value, str):
        return '"' + re.sub(r'[^ -~]|["\\]', _escape, value) + '"'
    if isinstance(value, int) or value in ({}, []):
        return str(value).lower()
    raise TypeError(f"{type(value).__name__} has no place in an object")


def _escape(found: re.Match[str]) -> str:
    return f"\\{found[0]}" if found[0] in '"\\' else f"\\U{ord(found[0]):08x}"
