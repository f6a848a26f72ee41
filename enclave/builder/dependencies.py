"""From a project to its part of the lock, and to the layers that hold its packages."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from attest.base.files import sha256_of
from attest.errors import BadInput
from enclave.builder.cache import LayerCache
from enclave.builder.packages.indexes import Indexes
from enclave.builder.packages.installer import install_built
from enclave.builder.packages.local_files import unlocked_files
from enclave.builder.packages.lock import FORMAT, LOCK_NAME, Lock, LockedBuild, LockedPython
from enclave.builder.packages.pins import Target
from enclave.builder.packages.project import Project
from enclave.builder.packages.pyproject import PYPROJECT, Pyproject
from enclave.builder.packages.requirements import read_requirements
from enclave.builder.packages.resolver import Resolution, Resolver
from enclave.builder.packages.uv import Uv
from enclave.builder.python import Interpreter
from enclave.builder.selection import Selection
from enclave.bundle.index import CONTENTS, Contents
from enclave.bundle.layers import Layer
from enclave.contract.layout import PROJECT_PACKAGES
from enclave.manifest import Manifest

if TYPE_CHECKING:
    from enclave.builder.wheels.builder import Wheel, WheelBuilder
    from enclave.builder.wheels.local import LocalProjects

_PROJECT_PTH = f"import site; site.addsitedir({PROJECT_PACKAGES!r})\n".encode()


def read_project(
    manifest: Manifest, python: Interpreter, step: Callable[[str], None]
) -> tuple[Project, Uv]:
    """Return what the manifest's project asks for, and the uv that works in its folder."""
    folder = manifest.requirements.parent if manifest.requirements else manifest.folder
    uv = Uv(python.executable, folder, os.environ, step)
    extras, groups = (
        tuple(sorted(set(map(canonicalize_name, names))))
        for names in (manifest.extras, manifest.groups)
    )
    sealing = any(each.sealed for each in manifest.files)
    target = Target(python.version, extras, groups)
    return read_requirements(manifest.requirements, uv, sealing=sealing, target=target), uv


class Dependencies:
    """The packages of one build. `old` is the lock that it found, and `locked` forbids a change."""

    def __init__(
        self,
        project: Project,
        uv: Uv,
        python: Interpreter,
        cache: LayerCache,
        selection: Selection,
        old: Lock | None,
        *,
        locked: bool,
    ) -> None:
        self._project, self._uv, self._python, self._cache = project, uv, python, cache
        self._selection, self._old, self._locked = selection, old, locked
        self._folder, self._step = selection.folder, uv.step
        self._indexes = Indexes(project, uv, cache.scratch())
        self._resolver = Resolver(project, self._indexes, lambda folder: self._wheel(folder).path)

    def why_stale(self) -> str | None:
        """Why the old lock's packages are not what the project asks for, if they are not."""
        if self._old is None:
            return "is missing"
        if reason := self._resolver.why_stale(self._old):
            return reason
        for name, digest in self._old.folders.items():
            folder = (self._folder / name).resolve()
            if not folder.is_dir() or self._local.digest(folder) != digest:
                return f"was written before the dependencies of {folder} changed"
        return None

    def lock(self, python: LockedPython, *, stale: bool) -> Lock:
        """The old lock's packages, changed no further than the inputs demand."""
        old = self._old
        same_python = old is not None and old.python.version == python.version
        packages, folders = (old.packages, old.folders) if old else ((), {})
        if stale or not same_python:
            self._step("Resolving packages")
            changed = [self._uv.folder, *self._paths(folders)] if folders else []
            found = self._resolver.resolve(packages, keep_hashes=same_python, changed=changed)
            packages = found.packages
            folders = {
                os.path.relpath(f, self._folder): self._local.digest(f) for f in found.folders
            }
        files = self._resolver.local_files
        return Lock(
            FORMAT, self._project.digest, python, packages, local_files=files, folders=folders
        )

    def layers(self, lock: Lock, below: Sequence[Layer]) -> tuple[list[Layer], Lock]:
        """Return the packages and the local projects, and `lock` with their build backends."""
        folders = self._paths(lock.folders)
        wheels = [self._local.wheel(each) for each in folders if self._local.is_installed(each)]
        resolution = Resolution(lock.packages, tuple(folders))
        layers = [self._packages(resolution, lock.python, below, has_project=bool(wheels))]
        if wheels:
            layers.append(self._local_packages(wheels, [*below, *layers]))
        builds = {*_builds_of(layers[0]), *(wheel.build for wheel in wheels)}
        lock = replace(lock, builds=tuple(sorted(builds, key=lambda build: build.name)))
        if self._locked and self._old and lock.builds != self._old.builds:
            raise BadInput(
                f"{self._folder / LOCK_NAME} was written for other build backends.",
                "Build without --locked to update it.",
            )
        versions = {d.name: d.version for layer in layers for d in layer.summary.distributions}
        last = self._cache.uncached()
        contents = Contents(lock.python.version, self._python.site_packages, versions)
        last.add(CONTENTS, msgspec.json.encode(contents, order="deterministic"))
        return [*layers, last], lock

    def _paths(self, folders: dict[str, str]) -> list[Path]:
        return [(self._folder / name).resolve() for name in folders]

    def _packages(
        self, wanted: Resolution, python: LockedPython, below: Sequence[Layer], *, has_project: bool
    ) -> Layer:
        packages, site = wanted.packages, self._python.site_packages
        # A local file that the lock does not know must meet uv's check, as it would with no cache.
        unknown = unlocked_files(self._indexes, self._resolver.local_files.values(), packages)
        is_new = False

        def fill(layer: Layer) -> None:
            from enclave.builder.packages.layer import fill_packages

            nonlocal is_new
            is_new, builds = True, {}

            def build(folder: Path) -> Path:
                path, builds[path] = wheel = self._wheel(folder, fetched=True)
                return wheel.path

            self._step(f"Installing {len(packages)} packages")
            prefix = self._cache.scratch() / "packages"
            options = [f"--prefix={prefix}", "--no-compile-bytecode"]
            options += ["--reinstall"] if unknown else []
            wheels = self._resolver.installer(wanted).install(packages, options, build)
            install_built(self._uv, wheels, prefix, self._cache.scratch())
            layer.summary.builds = msgspec.json.encode([builds[path] for path in wheels])
            if has_project:
                layer.add(f"{site}/_enclave_project.pth", _PROJECT_PTH)
            self._step("Compiling the packages")
            fill_packages(layer, prefix, site, "packages", self._python, below)
            names = {each.name for each in layer.summary.distributions}
            if differing := sorted(names ^ {package.name for package in packages}):
                raise BadInput(
                    f"{LOCK_NAME} and the requirements disagree about {', '.join(differing)}.",
                    f"Restore {LOCK_NAME} from version control, or delete it.",
                )

        # The lock has no addresses, and so not the package's folder in a commit or an archive.
        addressed = not all(package.version for package in packages) and self._project.digest
        inputs = [python, packages, unknown, has_project, addressed, self._backend_settings()]
        layer = self._cache.get("packages", inputs, fill)
        # Only a finished layer tells which backends it took. Another project may have chosen them,
        # so they must be the locked ones.
        names = {build.name for build in _builds_of(layer)}
        known = [build for build in (self._old.builds if self._old else ()) if build.name in names]
        if not is_new and set(known) != set(_builds_of(layer)):
            layer = self._cache.get("packages", [inputs, known, bytes(self._folder)], fill)
        return layer

    def _backend_settings(self) -> object:
        """What the project adds to its packages' backends, or forbids them."""
        try:
            settings = Pyproject(self._uv.folder / PYPROJECT).workspace_root().uv
        except BadInput:  # only a build that runs a backend needs the file, and that one reports it
            return None
        return settings.extra_build_dependencies, settings.build_constraint_dependencies

    def _local_packages(self, wheels: "list[Wheel]", below: Sequence[Layer]) -> Layer:
        def fill(layer: Layer) -> None:
            from enclave.builder.packages.layer import fill_packages

            prefix = self._cache.scratch() / "packages"
            install_built(self._uv, [each.path for each in wheels], prefix, self._cache.scratch())
            fill_packages(layer, prefix, PROJECT_PACKAGES, "project", self._python, below)

        hashes = [sha256_of(wheel.path) for wheel in wheels]
        return self._cache.get("project", [hashes, [each.digest for each in below]], fill)

    def _wheel(self, folder: Path, *, fetched: bool = False) -> "Wheel":
        from enclave.builder.wheels.trees import fetched_tree, is_fetched

        if fetched or is_fetched(folder):
            return self._builder.wheel(fetched_tree(folder))
        return self._local.wheel(folder)

    # The jail is imported only by builds that need it.
    @cached_property
    def _builder(self) -> "WheelBuilder":
        from enclave.builder.wheels.builder import WheelBuilder

        known = self._old.builds if self._old else ()
        return WheelBuilder(self._python, self._indexes, self._cache, known, locked=self._locked)

    @cached_property
    def _local(self) -> "LocalProjects":
        from enclave.builder.wheels.local import LocalProjects

        return LocalProjects(self._project, self._builder, self._selection)


def _builds_of(layer: Layer) -> list[LockedBuild]:
    return msgspec.json.decode(layer.summary.builds, type=list[LockedBuild])
