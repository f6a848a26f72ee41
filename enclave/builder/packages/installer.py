"""Installs locked packages. uv refuses any file whose hash is not theirs."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from attest.base.documents import bounded_loads
from attest.errors import BadInput
from enclave.builder.packages.gate import Build
from enclave.builder.packages.indexes import COMPILE, INSTALL, Indexes, hash_options
from enclave.builder.packages.lock import LOCK_NAME, LockedPackage
from enclave.builder.packages.pyproject import PYPROJECT, Pyproject
from enclave.builder.packages.uv import Uv

_FAILURE = "The locked packages cannot be installed"
# Where uv's cache keeps what it has unpacked or checked out.
_SOURCE_TREES = ("sdists-v*/**/src", "git-v*/checkouts/*/*")


class Installer:
    """By a package's name, `urls` has its requirement with an address, and `sources` its index."""

    def __init__(
        self, indexes: Indexes, urls: Mapping[str, str], sources: Mapping[str, dict[str, Any]]
    ) -> None:
        self._indexes, self._urls, self._sources = indexes, urls, sources
        project = indexes.project
        pinning = project.lock or (project.pins and project.files[0])
        self._remedy = (
            "If a hash differs, the file is not the one that was locked: find out why. If you "
            "rebuilt it, give it a new version. Otherwise check the index and its credentials, or "
            + (f"correct {pinning}." if pinning else f"delete {LOCK_NAME}.")
        )

    def install(
        self, packages: Collection[LockedPackage], options: Sequence[str], build: Build
    ) -> list[Path]:
        """Install those that come as wheels. Return the wheels that `build` makes of the others."""
        sources = [each for each in packages if not (each.version or self._is_wheel(each))]
        rest = [each for each in packages if each not in sources]
        try:
            self.install_wheels(rest, options)
        except BadInput:
            if not (more := self._without_wheels([each for each in rest if each.version], build)):
                raise
            sources += more
            self.install_wheels([each for each in rest if each not in more], options)
        return [self._built(package, build) for package in sources]

    def install_wheels(self, packages: Collection[LockedPackage], options: Sequence[str]) -> None:
        if packages:
            self._run([*INSTALL, *options], packages, None)

    def _is_wheel(self, package: LockedPackage) -> bool:
        address = self._urls[package.name].partition(" @ ")[2]
        return not package.commit and urlsplit(address).path.endswith(".whl")

    def _without_wheels(self, packages: list[LockedPackage], build: Build) -> list[LockedPackage]:
        """Those of which no locked wheel suits this machine."""
        with suppress(BadInput):  # the installation's own failure says more
            output = self._run([*COMPILE, "--no-deps", "--format=pylock.toml"], packages, build)
            offered = {
                each["name"]: {wheel["hashes"].get("sha256") for wheel in each.get("wheels", ())}
                for each in bounded_loads(output).get("packages", ())
            }
            return [
                package
                for package in packages
                if offered.get(package.name, set()).isdisjoint(
                    [None, *(each.partition(":")[2] for each in package.hashes)]
                )
            ]
        return []

    def _built(self, package: LockedPackage, build: Build) -> Path:
        """Have uv fetch and check its source. A new cache holds nothing left by another build."""
        wheels = []

        def build_and_keep(folder: Path) -> Path:
            wheels.append(build(folder))
            return wheels[-1]

        cache = self._indexes.new_folder()
        words = [*INSTALL, f"--cache-dir={cache}", f"--target={self._indexes.new_folder()}"]
        self._run(words, [package], build_and_keep)
        if wheels:
            return wheels[-1]
        # uv has its own backend built in, and then asks nobody. The locked one must make the wheel.
        trees = (tree for pattern in _SOURCE_TREES for tree in sorted(cache.glob(pattern)))
        for file in (file for tree in trees for file in sorted(tree.rglob(PYPROJECT), key=_depth)):
            with suppress(BadInput):
                if Pyproject(file).name == package.name:
                    break
        else:
            raise BadInput(f"uv fetched no source of {package.name}.", self._remedy)
        return build(file.parent)

    def _run(self, words: list[str], packages: Iterable[LockedPackage], build: Build | None) -> str:
        lines = {
            p.name: (f"{p.name}=={p.version}" if p.version else self._urls[p.name])
            for p in packages
        }
        files = ["-"]
        # Also for a package with an address, which may need that index's credentials.
        if sources := {name: index for name, index in self._sources.items() if name in lines}:
            files.append(self._indexes.as_pyproject(sources, sources))
        words = [*words, *(files if words[1] == "compile" else (f"-r{file}" for file in files))]
        words += self._indexes.overrides(lines[p.name] for p in packages if p.commit)
        pins = [lines[package.name] + hash_options(package.hashes) for package in packages]
        return self._indexes.run(words, pins, _FAILURE, self._remedy, build)


def install_built(uv: Uv, wheels: Collection[Path], prefix: Path, cache: Path) -> None:
    """Add wheels that the jail has made, with no setting of the user's and no network."""
    if wheels:
        words = [*INSTALL, "--no-config", "--offline", f"--cache-dir={cache}", f"--prefix={prefix}"]
        uv.without_settings().run(
            [*words, *map(os.fspath, wheels)],
            (),
            "A wheel that was built cannot be installed",
            "Correct that package.",
        )


def _depth(path: Path) -> tuple[int, Path]:
    return len(path.parts), path
