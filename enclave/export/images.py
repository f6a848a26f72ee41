"""The two images, made from this installation alone: no daemon, registry or base image.

agent    interpreter | runner with TPM support | bubblewrap, swtpm, Gramine, /etc | bundle
broker   interpreter | runner with PostgreSQL's driver | CA roots, /etc
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from attest.base.files import write_whole
from enclave.backends.gramine.installation import find_gramine
from enclave.backends.measuring import MeasuredBundle, read_bundle
from enclave.base.release import VERSION
from enclave.builder.cache import LayerCache
from enclave.builder.interpreter import fill_interpreter
from enclave.builder.libraries import Libraries
from enclave.builder.python import probe
from enclave.bundle.layers import Layer
from enclave.export import places, system
from enclave.export.gramine import add_gramine
from enclave.export.installed import PROJECT, installed_files, runner_layer
from enclave.export.oci import Layout, Packed, writing_layout
from enclave.export.seccomp import seccomp_profile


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
        write_whole(folder / places.SECCOMP_FILE, seccomp_profile())
    return Images(images, list(dict.fromkeys(builder.warnings)))


class _ImageBuilder:
    def __init__(self, layout: Layout, cache: LayerCache, step: Callable[[str], None]) -> None:
        self._layout, self._cache, self._step = layout, cache, step
        self.warnings: list[str] = []
        self._python = python = probe()
        step(f"Packing Python {python.version}")
        self._base = cache.get("interpreter", python, lambda new: fill_interpreter(new, python))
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
            add_gramine(tools, libraries, find_gramine(), present)
        layers = self._stack(runner, tools)

        self._step("Packing the bundle")
        last = self._cache.uncached()
        last.add_file(places.BUNDLE, path)
        labels = {
            "org.opencontainers.image.title": config.agent.name,
            f"{PROJECT}.measurement": bundle.measurement,
            f"{PROJECT}.broker": config.broker.fingerprint,
            f"{PROJECT}.simulated": str(config.broker.simulated).lower(),
        }
        layers.append(self._pack(last))
        return self._image("agent", layers, labels, Cmd=["inspect", places.BUNDLE])

    def broker(self) -> Image:
        self._step("Packing the broker")
        runner = runner_layer(installed_files(["postgres"]), self._python, self._base, self._cache)
        tools = self._cache.uncached()
        system.add_ca_roots(tools, self._python)
        return self._image(
            "broker",
            self._stack(runner, tools),
            {"org.opencontainers.image.title": "enclave-broker"},
            Cmd=["broker", "serve", "--listen", f"0.0.0.0:{places.BROKER_PORT}"],
            ExposedPorts={f"{places.BROKER_PORT}/tcp": {}},
        )

    def _stack(self, runner: Layer, tools: Layer) -> list[Packed]:
        system.finish(tools, self._python, [self._base, runner])
        self.warnings += tools.summary.warnings
        last = self._layout.add_layer(tools, system.special_members())
        return [self._packed_base, self._pack(runner), last]

    def _pack(self, layer: Layer) -> Packed:
        self.warnings += layer.summary.warnings
        return self._layout.add_layer(layer)

    def _image(self, name: str, layers: list[Packed], labels: dict[str, str], **own: Any) -> Image:
        config = {
            "User": f"{places.USER_ID}:{places.USER_ID}",
            "Env": [f"{variable}={value}" for variable, value in system.ENVIRONMENT.items()],
            "Entrypoint": [places.COMMAND],
            "WorkingDir": "/",
            "Labels": {**labels, f"{PROJECT}.version": VERSION},
            **own,
        }
        manifest = self._layout.add_image(name, layers, config)
        return Image(name, manifest.digest, sum(layer.blob.size for layer in layers))
