"""Resolves and installs packages with uv, within what the project has pinned."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import tomli_w
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from attest.base.documents import bounded_loads
from attest.base.files import sha256_of
from attest.errors import BadInput
from enclave.builder.packages.lock import LOCK_NAME, Lock, LockedPackage, strong
from enclave.builder.packages.pins import ARCHIVE, Pin, local_path, parse_output, same_version
from enclave.builder.packages.pip_settings import added_indexes
from enclave.builder.packages.project import Project, relock
from enclave.builder.packages.uv import Uv

_COMPILE = ["pip", "compile", "--no-header", "--no-annotate"]
_INSTALL = ["pip", "install", "--quiet", "--no-deps", "--verify-hashes", "--no-compile-bytecode"]
_UNRESOLVED = "The agent's requirements cannot be resolved"
_CHECK_INDEX = "Check the requirements, the index's credentials, and that this machine reaches it."


class Resolver:
    """Runs uv for one project. `scratch` is a private folder that lasts as long as the build."""

    def __init__(self, project: Project, uv: Uv, scratch: Path) -> None:
        self.local_files = _required_files(project)
        self._project, self._scratch = project, scratch
        self._uv = replace(uv, environment={**project.variables, **uv.environment})
        self._indexes = added_indexes(project)
        self._input = [str(file) for file in project.files[:1]]
        if project.translation:
            self._input = [self._written("pyproject.toml", [tomli_w.dumps(project.translation)])]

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
        return None

    def resolve(
        self, preferred: Collection[LockedPackage], *, keep_hashes: bool
    ) -> tuple[LockedPackage, ...]:
        """Choose versions, keeping the `preferred` ones where the requirements allow."""
        if self._project.lock:
            self._require_current(self._project.lock)
        # A version that stays keeps its hashes, whatever the index says of it today.
        known = {(p.name, p.version): p for p in preferred if keep_hashes}
        packages = []
        for package, address in self._compile(preferred):
            old = known.get((package.name, package.version)) if package.version else None
            chosen = self._project.pinned(old if old and old.is_strong else package)
            packages.append(chosen if chosen.is_strong else self._rehashed(chosen, address))
        return tuple(packages)

    def install(self, packages: Collection[LockedPackage], prefix: Path, *, afresh: bool) -> None:
        """Install `packages` under `prefix`. uv refuses any file whose hash is not theirs.

        With `afresh`, uv looks at each file again, even if its own cache has the locked one.
        """
        urls = {} if all(package.version for package in packages) else self._urls(packages)
        pins = [
            (f"{p.name}=={p.version}" if p.version else urls[p.name]) + _hash_options(p.hashes)
            for p in packages
        ]
        # The agent's own file is there to say where its indexes are.
        own = [word for file in self._input for word in ("-r", file)]
        options = ["--prefix", str(prefix), *(["--reinstall"] if afresh else [])]
        options += self._overrides(urls[package.name] for package in packages if package.commit)
        pinning = self._project.lock or (self._project.pins and self._project.files[0])
        self._uv.run(
            [*_INSTALL, *own, "-r", "-", *options],
            [*self._indexes, *pins],
            "The locked packages cannot be installed",
            "If a hash differs, the file is not the one that was locked: find out why. If you "
            "rebuilt it, give it a new version. Otherwise check the index and its credentials, or "
            + (f"correct {pinning}." if pinning else f"delete {LOCK_NAME}."),
        )

    def unlocked_files(self, packages: Collection[LockedPackage]) -> list[str]:
        """The SHA-256 of each local file that is offered for `packages` and is not a locked one."""
        versions = {package.name: package.version for package in packages if package.version}
        hashes = set(self.local_files.values())
        for place in self._local_indexes():
            for files in (place, *(place / name for name in versions)):
                for name in os.listdir(files) if os.access(f"{files}/", os.R_OK) else ():
                    found = ARCHIVE.fullmatch(name)
                    version = found and versions.get(canonicalize_name(found["name"]))
                    if found and version and same_version(version, found["version"]):
                        hashes.add(_hash(files / name))
        return sorted(hashes - {each.partition(":")[2] for p in packages for each in p.hashes})

    def _local_indexes(self) -> list[Path]:
        """The folders among the indexes and `--find-links` in all of uv's settings."""
        words = [*_COMPILE, "-", "--offline", "--emit-index-url", "--emit-find-links"]
        try:
            output = self._uv.run(words, [*self._project.locations, *self._indexes], "", "")
        except BadInput:  # such as a folder that is gone, which an installation would report
            return []
        given = [line.partition(" ")[2] for line in output.splitlines() if line.startswith("--")]
        # uv repeats a relative path as it was written, without the settings file that it is in.
        settings = Path(os.environ.get("UV_CONFIG_FILE", "")).absolute().parent
        starts = (self._uv.folder, *self._uv.folder.parents, settings)
        paths = {local_path(location, start) for location in given for start in starts}
        return [path for path in paths if path and os.path.isdir(path)]

    def _require_current(self, lock: Path) -> None:
        """The project's own lock must hold all that the project needs. The guest may add more."""
        pins = self._project.pins
        # Before any index is asked, since the lock may be all that says where a package is.
        names = {pin.name for pin in pins}
        lacking = [p.name for p in self._project.direct if p.name not in names and p.applies()]
        if not lacking:
            lacking = [
                package.name
                for package, _ in self._compile((), with_guest=False)
                if not any(pin.name == package.name and pin.describes(package) for pin in pins)
            ]
        if lacking:
            raise BadInput(
                f"{lock} is out of date: it does not hold the {', '.join(lacking)} that "
                f"{self._project.files[0].name} needs.",
                relock(lock),
            )

    def _urls(self, packages: Collection[LockedPackage]) -> dict[str, str]:
        """The requirements that name an address, which the lock leaves out."""
        found = {package.name: (package, url) for package, url in self._compile(packages)}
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
        self, preferred: Iterable[LockedPackage], *, with_guest: bool = True
    ) -> list[tuple[LockedPackage, str]]:
        """Each package that the agent and the guest need, with its address if it has one."""
        lock, own = self._project.lock, self._project.own if with_guest else ()
        failure = f"{_UNRESOLVED} to the versions in {lock}" if lock else _UNRESOLVED
        remedy = f"The guest also needs {' and '.join(own)}."
        if lock and not with_guest:
            remedy = f"If {lock.name} is out of date: {relock(lock)}"
        pins = self._project.pins if lock else ()
        count = Counter(pin.name for pin in pins)
        # uv prefers the versions that it finds in its output file. Where a lock has several
        # versions of a package and no markers, a preference is all that uv can be given.
        unpinned = [package for package in preferred if not count[package.name]]
        result = self._written("pins.txt", _versions([*pins, *unpinned]))
        options = ["--quiet", "--generate-hashes", "--strip-extras", "--output-file", result]
        if exact := _versions(pin for pin in pins if count[pin.name] == 1):
            options += ["--constraints", self._written("exact.txt", exact)]
        options += self._overrides(f"{pin.name} @ {pin.address}" for pin in pins if pin.commit)
        words = [*_COMPILE, *self._input, "-", *options]
        self._uv.run(words, [*self._indexes, *own], failure, f"{remedy} {_CHECK_INDEX}")
        return _parsed(Path(result).read_text())

    def _rehashed(self, package: LockedPackage, address: str) -> LockedPackage:
        """Replace MD5 with the SHA-256 of each file that suits this machine and has that MD5."""
        hashes = set(strong(package.hashes))
        weak = sorted(set(package.hashes) - hashes)
        places = [*self._project.locations, *self._indexes]
        failure = f"{package.name} has only an MD5 hash, and no file of it matches"
        refusal = BadInput(f"{failure}.", _CHECK_INDEX)
        for url in [address] if address else self._files(package):
            line = f"{package.name} @ {url}"
            words = [*_COMPILE, "-", "--no-deps", "--generate-hashes"]
            ((file, _),) = _parsed(self._uv.run(words, [*places, line], _UNRESOLVED, _CHECK_INDEX))
            # uv checks a hash only as it installs.
            words = [*_INSTALL, "-r", "-", "--reinstall", "--target", str(self._scratch / "trial")]
            try:
                self._uv.run(words, [*places, line + _hash_options(weak)], failure, _CHECK_INDEX)
                hashes.update(strong(file.hashes))
            except BadInput as error:
                refusal = error
        if not hashes:
            raise refusal
        return replace(package, hashes=tuple(sorted(hashes)))

    def _files(self, package: LockedPackage) -> list[str]:
        """The addresses of its wheels that suit this machine, or else of its source."""
        exact = self._written("exact.txt", _versions([package]))
        words = [*_COMPILE, *self._input, "-", "--no-deps", "--format=pylock.toml", "-c", exact]
        output = self._uv.run(words, [*self._indexes, package.name], _UNRESOLVED, _CHECK_INDEX)
        (found,) = (p for p in bounded_loads(output)["packages"] if p["name"] == package.name)
        return [each.get("url") or each["path"] for each in found.get("wheels") or [found["sdist"]]]

    def _overrides(self, commits: Iterable[str]) -> list[str]:
        """Options under which a locked commit prevails over a branch in the project's file."""
        lines = [*self._project.overrides, *commits]
        return ["--overrides", self._written("overrides.txt", lines)] if lines else []

    def _written(self, name: str, lines: Iterable[str]) -> str:
        (self._scratch / name).write_text("\n".join(lines), encoding="utf-8")
        return str(self._scratch / name)


def _versions(packages: Iterable[Pin | LockedPackage]) -> list[str]:
    return [f"{each.name}=={each.version}" for each in packages if each.version]


def _hash_options(hashes: Iterable[str]) -> str:
    return "".join(f" --hash={digest}" for digest in hashes)


def _parsed(output: str) -> list[tuple[LockedPackage, str]]:
    """uv's result, as what the lock keeps of each package and the address that it leaves out."""
    return [
        (LockedPackage(pin.name, pin.version, pin.commit, pin.hashes), pin.address or "")
        for pin in parse_output(output)
    ]


def _required_files(project: Project) -> dict[str, str]:
    """The SHA-256 of each file that the project requires by its path, by the package's name."""
    files = {}
    for pin in (*project.direct, *project.pins):
        origin = project.lock if project.lock and pin in project.pins else project.files[0]
        path = pin.address and local_path(pin.address, origin.parent)
        if path and os.path.isfile(path) and pin.applies():
            files[pin.name] = _hash(path)
    return dict(sorted(files.items()))


def _hash(path: Path) -> str:
    try:
        return sha256_of(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Make it readable.") from None
