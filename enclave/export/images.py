"""The two images, made from this installation alone: no daemon, registry or base image.

agent    interpreter | runner with TPM support | bubblewrap, swtpm, Gramine, /etc | bundle
broker   interpreter | runner with PostgreSQL's driver | CA roots, /etc
"""

import errno
from collections.abc import Callable, Iterable
from pathlib import Path
from tarfile import TarInfo
from typing import Any

import msgspec

from attest.base.files import write_whole
from enclave.backends.gramine.installation import find_gramine
from enclave.backends.measuring import MeasuredBundle, read_bundle
from enclave.base.release import VERSION
from enclave.builder.cache import LayerCache
from enclave.builder.interpreter import interpreter_layer
from enclave.builder.libraries import Libraries
from enclave.builder.python import probe
from enclave.bundle.layers import Layer
from enclave.export import places, system
from enclave.export.installed import PROJECT, installed_files, runner_layer
from enclave.export.oci import Layout, Packed, writing_layout
from enclave.jail.syscalls import rules

# The jail's own filter lies within the container's, and keeps all of these from the agent.
BEYOND_THE_JAIL = {
    "bubblewrap builds the jail": "unshare mount umount2 pivot_root sethostname capset",
    "bubblewrap opens paths without following links out of the jail": "openat2",
    "bubblewrap enters a second user namespace, to forbid any more": "setns",
    "the gateway moves bytes between sockets": "splice",
    "the runner pins the jail to its CPUs": "sched_setaffinity",
}


class Image(msgspec.Struct, frozen=True):
    """One image that was written."""

    name: str  # in the layout
    digest: str
    size: int  # compressed


class Images(msgspec.Struct, frozen=True):
    """The result of an export."""

    images: list[Image]
    warnings: list[str]


def export_images(bundle: Path | None, folder: Path, step: Callable[[str], None]) -> Images:
    """Write the agent's image and the broker's, or with no bundle the broker's alone."""
    read = read_bundle(bundle) if bundle else None
    with LayerCache() as cache, writing_layout(folder) as layout:
        builder = _ImageBuilder(layout, cache, step)
        images = [builder.agent(bundle, read)] if bundle and read else []
        images.append(builder.broker())
    if bundle:
        write_whole(folder / places.SECCOMP_FILE, _seccomp_profile())
    return Images(images, list(dict.fromkeys(builder.warnings)))


class _ImageBuilder:
    def __init__(self, layout: Layout, cache: LayerCache, step: Callable[[str], None]) -> None:
        self._layout, self._cache, self._step = layout, cache, step
        self.warnings: list[str] = []
        self._python = probe()
        self._base = interpreter_layer(self._python, cache, step)
        self._packed_base = self._pack(self._base)

    def agent(self, path: Path, bundle: MeasuredBundle) -> Image:
        self._step("Packing the runner")
        config = bundle.config
        files = installed_files(["tpm"] if config.tpm else [])
        runner = runner_layer(files, self._python, self._base, self._cache)
        tools = self._cache.uncached()
        libraries = Libraries(tools, self._python, [self._base, runner])
        system.add_host_tools(libraries, config)
        if config.gramine:
            present = {name.partition("/")[0].partition(".")[0] for name in files}
            system.add_gramine(tools, libraries, find_gramine(), present)

        self._step("Packing the bundle")
        last = self._cache.uncached()
        last.add_file(places.BUNDLE, path)
        labels = {
            "org.opencontainers.image.title": config.agent.name,
            f"{PROJECT}.measurement": bundle.measurement,
            f"{PROJECT}.broker": config.broker.fingerprint,
            f"{PROJECT}.simulated": str(config.broker.simulated).lower(),
        }
        return self._image("agent", [runner, tools, last], labels, Cmd=["inspect", places.BUNDLE])

    def broker(self) -> Image:
        self._step("Packing the broker")
        runner = runner_layer(installed_files(["postgres"]), self._python, self._base, self._cache)
        tools = self._cache.uncached()
        system.add_ca_roots(tools, self._python)
        return self._image(
            "broker",
            [runner, tools],
            {"org.opencontainers.image.title": "enclave-broker"},
            Cmd=["broker", "serve", "--listen", f"0.0.0.0:{places.BROKER_PORT}"],
            ExposedPorts={f"{places.BROKER_PORT}/tcp": {}},
        )

    def _pack(self, layer: Layer, extras: Iterable[TarInfo] = ()) -> Packed:
        self.warnings += layer.summary.warnings
        return self._layout.add_layer(layer, extras)

    def _image(self, name: str, own: list[Layer], labels: dict[str, str], **settings: Any) -> Image:
        runner, tools, *rest = own
        system.finish(tools, self._python, [self._base, runner])
        packed_tools = self._pack(tools, system.SPECIAL_MEMBERS)
        layers = [self._packed_base, self._pack(runner), packed_tools, *map(self._pack, rest)]
        config = {
            "User": f"{places.USER_ID}:{places.USER_ID}",
            "Env": [f"{variable}={value}" for variable, value in system.ENVIRONMENT.items()],
            "Entrypoint": [places.COMMAND],
            "WorkingDir": "/",
            "Labels": {**labels, f"{PROJECT}.version": VERSION},
            **settings,
        }
        manifest = self._layout.add_image(name, layers, config)
        return Image(name, manifest.digest, sum(layer.blob.size for layer in layers))


def _seccomp_profile() -> bytes:
    """The jail's calls, and those that build one, for Docker, podman or the kubelet."""
    jail = sorted({rule.name for rule in rules(pinned=True) if not rule.error})
    groups = {"the jail allows these, some of them only with certain arguments": jail}
    groups |= {why: names.split() for why, names in BEYOND_THE_JAIL.items()}
    profile = {
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": errno.ENOSYS,  # so that libraries take their fall-backs
        "architectures": ["SCMP_ARCH_X86_64"],
        "syscalls": [
            {"comment": why, "action": "SCMP_ACT_ALLOW", "names": names}
            for why, names in groups.items()
        ],
    }
    return msgspec.json.format(msgspec.json.encode(profile)) + b"\n"
