"""Resolves packages with uv, within what the project has pinned."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from attest.base.documents import bounded_loads
from attest.errors import BadInput
from enclave.builder.packages.gate import Build
from enclave.builder.packages.indexes import CHECK_INDEX, COMPILE, INSTALL, Indexes, hash_options
from enclave.builder.packages.installer import Installer
from enclave.builder.packages.local_files import required_files
from enclave.builder.packages.lock import LOCK_NAME, Lock, LockedPackage, strong
from enclave.builder.packages.pins import Pin, checked_hashes, parse_output
from enclave.builder.packages.pip_folders import require_only_copies
from enclave.builder.packages.project import Project, relock
from enclave.builder.packages.pyproject import PYPROJECT, Pyproject
from enclave.builder.packages.uv_project import chosen_indexes

_UNRESOLVED = "The agent's requirements cannot be resolved"
# A line of uv's output that is neither `name==version` nor a remote address.
_LOCAL = re.compile(r"(?![\w.-]+==|--|\s*(#|\Z)|([\w.-]+ @ )?(?!file:)[a-z+]+://)")

_Found = list[tuple[LockedPackage, str]]  # each with its address, if it has one


class Resolution(NamedTuple):
    """All that is to be installed."""

    packages: tuple[LockedPackage, ...]
    folders: tuple[Path, ...]  # of local projects


class Resolver:
    """`build` makes the wheel of a source whose dependencies only its backend can tell."""

    def __init__(self, project: Project, indexes: Indexes, build: Build | None = None) -> None:
        self.local_files = required_files(project)
        self._project, self._indexes, self._build = project, indexes, build
        self._inputs = list(project.inputs)
        if project.translated is not None:
            self._inputs = [indexes.as_pyproject(project.translated, project.sources)]

    def why_stale(self, lock: Lock) -> str | None:
        """Why the lock's packages are not what the project asks for, if they are not."""
        project = self._project
        if lock.requirements != project.digest:
            return "was written for other requirements"
        for package in lock.packages:
            now = self.local_files.get(package.name)
            if now and lock.local_files.get(package.name, now) != now:
                return f"was written before the file of {package.name} changed"
            if not package.is_strong:
                return f"has only an MD5 hash for {package.name}"
            if not project.allows(package):
                return f"disagrees with {project.lock or project.files[0]} about {package.name}"
        if lacking := self._further_pins(lock.packages):
            return f"disagrees with {project.lock} about {lacking[0].name}"
        return None

    def resolve(
        self,
        preferred: Collection[LockedPackage],
        *,
        keep_hashes: bool,
        changed: Iterable[Path] = (),
    ) -> Resolution:
        """Choose versions, keeping the `preferred` ones where the requirements allow.

        uv must forget what it knows of the local projects in `changed`.
        """
        project = self._project
        names = {Pyproject(folder / PYPROJECT).name for folder in changed}
        refresh = [f"--refresh-package={name}" for name in sorted(names) if name]
        if project.lock and project.files[0] != project.lock:
            self._require_current(project.lock, refresh)
        found, folders = self._compile(preferred, refresh)
        for pin in self._further_pins([package for package, _ in found]):
            found.append(_as_locked(pin))
        # A version that stays keeps its hashes, whatever the index says of it today.
        known = {(p.name, p.version): p for p in preferred if keep_hashes}
        packages = []
        for package, address in sorted(found, key=lambda each: each[0].name):
            old = known.get((package.name, package.version)) if package.version else None
            chosen = project.pinned(old if old and old.is_strong else package)
            packages.append(chosen if chosen.is_strong else self._rehashed(chosen, address))
        settled = {*preferred}
        pinned = {pin.name for pin in project.pins}
        require_only_copies(
            self._indexes, [p for p in packages if p not in settled and p.name not in pinned]
        )
        folders += project.folders.values() if project.is_complete else ()
        folders += [project.itself] if project.itself else []
        return Resolution(tuple(packages), tuple(sorted(set(folders))))

    def installer(self, resolution: Resolution) -> Installer:
        """Find the addresses and the indexes, which the lock leaves out."""
        project = self._project
        own = [file.parent for file in project.files[:1] if file.name == PYPROJECT]
        sources = chosen_indexes([*own, *resolution.folders], project.target) | project.sources
        return Installer(self._indexes, self._urls(resolution.packages), sources)

    def _further_pins(self, packages: Iterable[LockedPackage]) -> list[Pin]:
        """What a complete lock holds besides `packages`."""
        names = {package.name for package in packages}
        pins = self._project.pins if self._project.is_complete else ()
        return [pin for pin in pins if pin.name not in names]

    def _require_current(self, lock: Path, options: list[str]) -> None:
        """The project's own lock must hold all that the project needs. The guest may add more."""
        project, pins = self._project, self._project.pins
        # Before any index is asked, since the lock may be all that says where a package is.
        names = {pin.name for pin in pins} | project.folders.keys()
        from_index = (p for p in project.direct if not p.address and p.applies(project.target))
        lacking = [pin.name for pin in from_index if pin.name not in names]
        if not lacking:
            found, folders = self._compile((), options, with_guest=False)
            new = set(folders) - {
                project.files[0].parent,
                *project.folders.values(),
                *project.virtual,
            }
            lacking = [
                each.name for each in sorted(new) if not Pyproject(each / PYPROJECT).is_virtual
            ]
            lacking += [
                package.name
                for package, _ in found
                if not any(pin.name == package.name and pin.describes(package) for pin in pins)
            ]
        if lacking:
            raise BadInput(
                f"{lock} is out of date: it does not hold the {', '.join(lacking)} that "
                f"{project.files[0].name} needs.",
                relock(lock),
            )

    def _urls(self, packages: Collection[LockedPackage]) -> dict[str, str]:
        """The requirement of each package that comes from an address."""
        if all(package.version for package in packages):
            return {}
        pinned = [
            _as_locked(p) for p in self._further_pins(()) if p.commit or (p.address and p.hashes)
        ]
        found = {each.name: (each, url) for each, url in (*pinned, *self._compile(packages)[0])}
        urls = {}
        for package in (package for package in packages if not package.version):
            now, url = found.get(package.name, (package, ""))
            if now.version or not url or bool(now.commit) != bool(package.commit):
                raise BadInput(
                    f"The requirements no longer lead to the {package.name} in {LOCK_NAME}.",
                    f"Restore {LOCK_NAME} from version control, or delete it.",
                )
            url = url.replace(f"@{now.commit}", f"@{package.commit}")
            urls[package.name] = f"{package.name} @ {url}"
        return urls

    def _compile(
        self,
        preferred: Iterable[LockedPackage],
        options: Iterable[str] = (),
        *,
        with_guest: bool = True,
    ) -> tuple[_Found, list[Path]]:
        """Each package that the agent and the guest need, and each local project."""
        project, indexes = self._project, self._indexes
        lock, own = project.lock, project.own if with_guest else ()
        failure = f"{_UNRESOLVED} to the versions in {lock}" if lock else _UNRESOLVED
        remedy = f"The guest also needs {' and '.join(own)}. " if own else ""
        if lock and not with_guest:
            remedy = f"If {lock.name} is out of date: {relock(lock)} "
        pins = project.pins if lock else ()
        count = Counter(pin.name for pin in pins)
        # uv prefers the versions that it finds in its output file. Where a lock has several
        # versions of a package and no markers, a preference is all that uv can be given.
        unpinned = [package for package in preferred if not count[package.name]]
        result = indexes.written("pins.txt", _versions([*pins, *unpinned]))
        words = [*COMPILE, *self._inputs, "-", *options]
        if exact := [*_versions(p for p in pins if count[p.name] == 1), *project.constraints]:
            words += ["--constraints", indexes.written("exact.txt", exact)]
        words += indexes.overrides(f"{pin.name} @ {pin.address}" for pin in pins if pin.commit)

        def run(*more: str) -> str:
            lines = [*project.listed, *own]
            return indexes.run([*words, *more], lines, failure, remedy + CHECK_INDEX, self._build)

        run("--quiet", "--generate-hashes", "--strip-extras", "--output-file", result)
        output = Path(result).read_text().replace("\\\n", " ").splitlines()
        found = _parsed("\n".join(line for line in output if not _LOCAL.match(line)))
        if not any(map(_LOCAL.match, output)):
            return found, []
        # That format repeats a path as it was written, in whichever project wrote it.
        chosen = indexes.written("chosen.txt", _versions(package for package, _ in found))
        files, folders = _local(run("--format=pylock.toml", "-c", chosen), indexes.uv.folder)
        names = {package.name for package, _ in found}
        return [*found, *(each for each in files if each[0].name not in names)], folders

    def _rehashed(self, package: LockedPackage, address: str) -> LockedPackage:
        """Replace MD5 with the SHA-256 of each file that suits this machine and has that MD5."""
        hashes, run = set(strong(package.hashes)), self._indexes.run
        weak = sorted(set(package.hashes) - hashes)
        failure = f"{package.name} has only an MD5 hash, and no file of it matches"
        refusal = BadInput(f"{failure}.", CHECK_INDEX)
        for url in [address] if address else self._files(package):
            line = f"{package.name} @ {url}"
            words = [*COMPILE, "-", "--no-deps", "--generate-hashes"]
            ((file, _),) = _parsed(run(words, [line], _UNRESOLVED, CHECK_INDEX, self._build))
            # uv checks a hash only as it installs.
            words = [*INSTALL, "-r", "-", "--reinstall", f"--target={self._indexes.new_folder()}"]
            try:
                run(words, [line + hash_options(weak)], failure, CHECK_INDEX, self._build)
                hashes.update(strong(file.hashes))
            except BadInput as error:
                refusal = error
        if not hashes:
            raise refusal
        return replace(package, hashes=tuple(sorted(hashes)))

    def _files(self, package: LockedPackage) -> list[str]:
        """The addresses of its wheels that suit this machine, or else of its source."""
        exact = self._indexes.written("exact.txt", _versions([package]))
        words = [*COMPILE, *self._inputs, "-", "--no-deps", "--format=pylock.toml", "-c", exact]
        output = self._indexes.run(words, [package.name], _UNRESOLVED, CHECK_INDEX, self._build)
        (found,) = (p for p in bounded_loads(output)["packages"] if p["name"] == package.name)
        return [each.get("url") or each["path"] for each in found.get("wheels") or [found["sdist"]]]


def _versions(packages: Iterable[Pin | LockedPackage]) -> list[str]:
    return [f"{each.name}=={each.version}" for each in packages if each.version]


def _as_locked(pin: Pin) -> tuple[LockedPackage, str]:
    if not (pin.hashes or pin.commit):
        raise BadInput(
            f"The project's lock has no hash for {pin.name}.",
            "Lock it from an index that publishes hashes.",
        )
    return LockedPackage(pin.name, pin.version, pin.commit, pin.hashes), pin.address or ""


def _local(pylock: str, start: Path) -> tuple[_Found, list[Path]]:
    """The archives and the folders on this machine in uv's result."""
    files, folders = [], []
    for package in bounded_loads(pylock).get("packages", ()):
        if folder := package.get("directory"):
            folders.append((start / folder["path"]).resolve())
        elif "path" in (archive := package.get("archive", {})):
            hashes = (f"{kind}:{digest}" for kind, digest in archive["hashes"].items())
            address = (start / archive["path"]).resolve().as_uri()
            name = package["name"]
            files.append(_as_locked(Pin(name, None, address, checked_hashes(hashes, name))))
    return files, folders


def _parsed(output: str) -> _Found:
    """uv's result, as what the lock keeps of each package and the address that it leaves out."""
    return [*map(_as_locked, parse_output(output))]
