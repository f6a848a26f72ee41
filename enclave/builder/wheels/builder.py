"""Locks each package's build backend, and keeps the wheels that it makes."""

import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from attest.base.files import read_limited
from attest.errors import BadInput
from enclave.builder.cache import LayerCache
from enclave.builder.packages.indexes import Indexes
from enclave.builder.packages.lock import LOCK_NAME, LockedBuild, LockedPackage
from enclave.builder.packages.project import Project
from enclave.builder.packages.pyproject import MAX_FILE_BYTES, PYPROJECT, BuildSystem, Pyproject
from enclave.builder.packages.resolver import Resolution, Resolver
from enclave.builder.packages.uv import without_credentials
from enclave.builder.python import Interpreter, compile_folder
from enclave.builder.wheels.archive import move_installable
from enclave.builder.wheels.jailed import REQUIRES_FILE, Backend
from enclave.builder.wheels.trees import Tree

_ASKS_GIT = re.compile(r"(setuptools-scm|vcs-versioning|pdm-backend|.*-dynamic-versioning)")
_NAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")


class Wheel(NamedTuple):
    """A wheel in the cache, and the backend that made it."""

    path: Path
    build: LockedBuild


class WheelBuilder:
    """Uses the `known` backends where they still fit. With `locked`, it uses no others."""

    def __init__(
        self,
        python: Interpreter,
        indexes: Indexes,
        cache: LayerCache,
        known: Iterable[LockedBuild],
        *,
        locked: bool,
    ) -> None:
        self._python, self._indexes, self._cache, self._locked = python, indexes, cache, locked
        self._known = {build.name: build for build in known}
        self._step: Callable[[str], None] = indexes.uv.step
        self._settings = Pyproject(indexes.uv.folder / PYPROJECT).workspace_root().uv

    def wheel(self, tree: Tree) -> Wheel:
        pyproject = _pyproject(tree)
        name, system = _name(tree, pyproject), pyproject.build_system or BuildSystem()
        requires = [
            str(pyproject.requirement(each)) for each in (*system.requires, *self._added(name))
        ]
        stated = [*sorted(map(without_credentials, requires)), *self._constraints()]
        digest = hashlib.sha256(msgspec.json.encode([self._python.cache_tag, stated])).hexdigest()
        old = self._known.get(name)

        def backend(build: LockedBuild) -> Backend:
            environment = self._environment(requires, build.packages)
            return Backend(name, system, self._python, environment, build.version, self._step)

        def lock() -> LockedBuild:
            """What the package states, and then what its backend asks for besides."""
            self._step(f"Locking the build backend of {name}")
            packages = self._resolve(name, requires, old.packages if old else ())
            build = self._versioned(
                LockedBuild(name, digest, packages, old.version if old else None), tree
            )
            if more := self._asked(backend(build), tree, pyproject):
                preferred = old.packages if old else packages
                build = replace(build, packages=self._resolve(name, [*requires, *more], preferred))
            self._known[name] = self._versioned(build, tree)
            return self._known[name]

        if old and old.requirements == digest:
            build = old if self._locked else self._versioned(old, tree)
            try:
                return self._built(tree, build, backend)
            except BadInput:  # perhaps for want of a plugin that it asks for only now
                if self._locked or lock() == build:
                    raise
            return self._built(tree, self._known[name], backend)
        if self._locked:
            raise BadInput(
                f"{LOCK_NAME} does not hold the build backend that {name} now needs.",
                "Build without --locked to update it.",
            )
        return self._built(tree, lock(), backend)

    def _added(self, name: str) -> list[str]:
        """The project's `extra-build-dependencies` for a package."""
        given = self._settings.extra_build_dependencies
        items = (each for key in given if canonicalize_name(key) == name for each in given[key])
        return [each if isinstance(each, str) else str(each.get("requirement")) for each in items]

    def _constraints(self) -> list[str]:
        given = self._settings.build_constraint_dependencies
        return [
            str(each.get("requirement")) if isinstance(each, dict) else str(each) for each in given
        ]

    def _resolver(self, requires: list[str]) -> Resolver:
        """With no way to build: a backend's own packages must be wheels."""
        target = replace(self._indexes.project.target, extras=(), groups=())
        project = Project(target, listed=tuple(requires), constraints=tuple(self._constraints()))
        # A source can be editable, and uv may build an editable package in spite of --no-build.
        return Resolver(replace(project, inputs=("--no-sources",)), self._indexes)

    def _resolve(
        self, name: str, requires: list[str], preferred: tuple[LockedPackage, ...]
    ) -> tuple[LockedPackage, ...]:
        try:
            found = self._resolver(requires).resolve(preferred, keep_hashes=True)
        except BadInput as error:
            cause = f"The build backend of {name} cannot be locked. {error.cause}"
            raise BadInput(cause, error.remedy) from None
        if found.folders:
            raise BadInput(
                f"The build backend of {name} needs the folder {found.folders[0]}.",
                "Require a wheel under [build-system], because no hash pins a folder.",
            )
        return found.packages

    def _environment(self, requires: list[str], packages: tuple[LockedPackage, ...]) -> Path:
        def fill(folder: Path) -> None:
            words = ["venv", "--quiet", "--relocatable", "--no-project", "--no-config", str(folder)]
            uv = self._indexes.uv.without_settings()
            uv.run(words, (), "uv cannot make an environment", "Check the disk.")
            installer = self._resolver(requires).installer(Resolution(packages, ()))
            python = f"--python={folder}/bin/python"
            installer.install_wheels(
                packages, [python, "--link-mode=copy", "--no-compile-bytecode"]
            )
            compile_folder(folder / "lib", self._python)

        return self._cache.folder("backend", [self._python, packages], fill)

    def _asked(self, backend: Backend, tree: Tree, pyproject: Pyproject) -> list[str]:
        output = self._cache.scratch()
        backend.call("get_requires_for_build_wheel", tree.copy_to(self._cache.scratch()), output)
        try:
            answer = read_limited(_result(output, REQUIRES_FILE), MAX_FILE_BYTES, "the answer")
            asked = [*map(pyproject.requirement, msgspec.json.decode(answer, type=list[str]))]
        except ValueError:
            raise BadInput(
                f"The build backend of {backend.package} gave no list of requirements.",
                "Correct that package.",
            ) from None
        return [str(each) for each in asked]

    def _built(
        self, tree: Tree, build: LockedBuild, backend: Callable[[LockedBuild], Backend]
    ) -> Wheel:
        def fill(folder: Path) -> None:
            self._step(f"Building {build.name}")
            output = self._cache.scratch()
            backend(build).call("build_wheel", tree.copy_to(self._cache.scratch()), output)
            try:
                wheel = _result(output, "*.whl")
                parse_wheel_filename(wheel.name)
            except ValueError:
                cause = f"The build backend of {build.name} made no wheel, or more than one."
                raise BadInput(cause, "Correct that package.") from None
            move_installable(wheel, folder)

        folder = self._cache.folder("wheel", [self._python, build, tree.digest()], fill)
        return Wheel(next(folder.glob("*.whl")), build)

    def _versioned(self, build: LockedBuild, tree: Tree) -> LockedBuild:
        """The jail has no repository, so a backend that would ask Git is told the latest tag."""
        if "PKG-INFO" in tree.files or not any(_ASKS_GIT.fullmatch(p.name) for p in build.packages):
            return replace(build, version=None)
        version = build.version or "0"
        git = ["git", "-C", str(tree.folder), "-c", "core.fsmonitor=false", "describe", "--tags"]
        # A source can bring a repository whose settings run a command to fetch what it lacks.
        offline = {**os.environ, "GIT_ALLOW_PROTOCOL": "none"}
        with suppress(OSError, InvalidVersion):
            tag = subprocess.run(
                [*git, "--abbrev=0", "--match=*[0-9]*"], env=offline, capture_output=True
            )
            version = str(Version(re.sub(r"\A\D*", "", os.fsdecode(tag.stdout))))
        return replace(build, version=version)


def _pyproject(tree: Tree) -> Pyproject:
    path = tree.folder / PYPROJECT
    is_link = (file := tree.files.get(PYPROJECT)) and file.is_symlink()
    if is_link and not path.resolve().is_relative_to(tree.folder.resolve()):
        raise BadInput(f"{path} is a link out of its package.", "Do not use this package.")
    return Pyproject(path)


def _name(tree: Tree, pyproject: Pyproject) -> str:
    """Its name if that can be read without running it, and else one made from its setup files."""
    name = pyproject.name
    if not name and (file := tree.files.get("PKG-INFO")) and not file.is_symlink():
        with open(file, "rb") as text:
            headers = BytesHeaderParser().parsebytes(text.read(MAX_FILE_BYTES))
        name = canonicalize_name(str(headers.get("Name", "")))
    if _NAME.fullmatch(name):
        return name
    setup = {key: tree.files[key] for key in ("setup.py", "setup.cfg") if key in tree.files}
    return f"unnamed-{Tree(tree.folder, setup).digest()[:12]}"


def _result(output: Path, pattern: str) -> Path:
    """The backend's one such file. A link could lead to any file of this machine."""
    (path,) = output.glob(pattern)
    if path.is_symlink() or not path.is_file():
        raise ValueError(path)
    return path
