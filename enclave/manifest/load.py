"""From a manifest's file to checked, canonical values."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from attest.base.documents import Place, load_toml, shown
from attest.base.net.relay_keys import relay_rule
from attest.errors import BadInput
from attest.identity import BrokerIdentity
from enclave.config import (
    Agent,
    BundleConfig,
    Exec,
    Folder,
    Gramine,
    Limits,
    Listen,
    NetworkRule,
    Secret,
    Sgx,
)
from enclave.manifest.clashes import check_clashes
from enclave.manifest.keys import FORMAT_VERSION, MANIFEST
from enclave.manifest.relays import link_relays
from enclave.manifest.services import check_services
from enclave.manifest.sources import Sources

MANIFEST_NAME = "enclave.toml"
MAX_MANIFEST = 1 << 20

_Struct = TypeVar("_Struct", bound=msgspec.Struct)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """A checked manifest. Paths are absolute, and folders are keyed as the agent sees them."""

    path: Path
    agent: Agent
    files: tuple[Folder, ...]
    network: tuple[NetworkRule, ...]
    listen: tuple[Listen, ...]
    secrets: tuple[Secret, ...]
    limits: Limits
    tpm: bool
    sgx: Sgx
    exec: Exec | None
    requirements: Path | None
    extras: tuple[str, ...]
    groups: tuple[str, ...]
    python: str | None
    measured_folders: dict[str, Path]
    host_folders: dict[str, Path]  # lacks those with no `from`, which a run must be given
    ca_hosts: dict[Path, tuple[str, ...]]  # what each `ca` file may vouch for

    @property
    def ca_files(self) -> tuple[Path, ...]:
        return tuple(self.ca_hosts)

    @property
    def folder(self) -> Path:
        return self.path.parent

    def config(self, broker: BrokerIdentity, gramine: Gramine | None = None) -> BundleConfig:
        """The part that is measured."""
        return _build(BundleConfig, msgspec.structs.asdict(self), broker=broker, gramine=gramine)


def load_manifest(path: Path) -> Manifest:
    """Read a manifest, or the one in a folder. BadInput lists every mistake, one a line."""
    path = Path(path)
    if os.path.isdir(path):
        path /= MANIFEST_NAME
    return read_manifest(load_toml(path, MAX_MANIFEST, "the manifest"), path)


def read_manifest(document: dict[str, Any], path: Path) -> Manifest:
    """Check a parsed manifest as if it lay at `path`, which need not exist."""
    if isinstance(version := document.get("version"), int) and version > FORMAT_VERSION:
        raise BadInput(
            f"{path} has format {shown(version)}, and this program reads format {FORMAT_VERSION}.",
            "Upgrade enclave-runner.",
        )

    top = Place(path)
    values = MANIFEST.read(document, top)
    folder = path.parent.resolve()
    sources = Sources(folder, values, top)
    check_clashes(values, top)
    link_relays(values, sources.ca_files, top)
    check_services(values, top)
    top.raise_faults()

    secrets = tuple(
        _build(Secret, entry, relay=entry["relay"] and relay_rule(entry["relay"]))
        for entry in values["secrets"]
    )
    # A relayed host's CA is the relay's to trust, and not the agent's.
    relayed = {host for secret in secrets if secret.relay for host in secret.relay.hosts}
    ca_hosts: dict[Path, tuple[str, ...]] = {}
    for n, file in sources.ca_files.items():
        if (rule := values["network"][n])["host"] not in relayed:
            ca_hosts[file] = (*ca_hosts.get(file, ()), rule["host"], *rule["ca_names"])
    return Manifest(
        path=folder / path.name,
        agent=_build(Agent, values["agent"], env=dict(sorted(values["agent"]["env"].items()))),
        files=tuple(_build(Folder, entry) for entry in values["files"]),
        network=tuple(_build(NetworkRule, entry) for entry in values["network"]),
        listen=tuple(_build(Listen, entry) for entry in values["listen"]),
        secrets=secrets,
        limits=_build(Limits, values["limits"]),
        tpm=values["attestation"]["tpm"],
        sgx=_build(Sgx, values["limits"] | values["attestation"]),
        exec=values["exec"] and Exec(**values["exec"]),
        requirements=sources.requirements,
        extras=values["agent"]["extras"],
        groups=values["agent"]["groups"],
        python=values["agent"]["python"],
        measured_folders=sources.measured_folders,
        host_folders=sources.host_folders,
        ca_hosts=ca_hosts,
    )


def _build(kind: type[_Struct], values: dict[str, Any], **changes: object) -> _Struct:
    """Take the keys that are measured, and leave those that name the owner's files."""
    return kind(**{name: (values | changes)[name] for name in kind.__struct_fields__})
