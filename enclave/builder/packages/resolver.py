"""Resolves and installs packages with uv, within what the project has pinned."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import tomli_w
from msgspec.structs import replace

from attest.base.documents import bounded_loads
from attest.errors import BadInput
from enclave.builder.packages.lock import LOCK_NAME, LockedPackage, strong
from enclave.builder.packages.pins import Pin, parse_output, pinned
from enclave.builder.packages.pip_settings import Setting, pip_settings
from enclave.builder.packages.project import Project, index_option, relock
from enclave.builder.packages.requirements import Requirements
from enclave.builder.packages.uv import Uv

_COMPILE = ["pip", "compile", "--no-header", "--no-annotate"]
_INSTALL = ["pip", "install", "--quiet", "--no-deps", "--verify-hashes", "--no-compile-bytecode"]
_DEFAULT_INDEX = re.compile(r"-i|--index-url")
_UNRESOLVED = "The agent's requirements cannot be resolved"
_CHECK_INDEX = "Check the requirements, the index's credentials, and that this machine reaches it."


class Resolver:
    """Runs uv for one project. `scratch` is a private folder that lasts as long as the build."""

    def __init__(self, requirements: Requirements, uv: Uv, scratch: Path) -> None:
        self._own, self._project = requirements.own, requirements.project
        self._uv = replace(uv, environment={**self._project.variables, **uv.environment})
        self._scratch = scratch
        self._indexes = _added_indexes(self._project, pip_settings(os.environ))
        self._input = [str(file) for file in self._project.files[:1]]
        if self._project.translation:
            text = tomli_w.dumps(self._project.translation)
            self._input = [self._written("pyproject.toml", [text])]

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
            chosen = pinned(old if old and old.is_strong else package, self._project.pins)
            packages.append(chosen if chosen.is_strong else self._rehashed(chosen, address))
        return tuple(packages)

    def install(self, packages: Collection[LockedPackage], prefix: Path, *, afresh: bool) -> None:
        """Install `packages` under `prefix`. uv refuses any file whose hash is not theirs.

        With `afresh`, uv looks at each file again, even if its own cache has the locked one.
        """
        urls: dict[str, str] = {}
        if not all(package.version for package in packages):
            urls = self._urls(packages)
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

    def locations(self) -> list[str]:
        """The indexes and `--find-links` that uv would search, from all of its settings."""
        words = [*_COMPILE, "-", "--offline", "--emit-index-url", "--emit-find-links"]
        try:
            output = self._uv.run(words, [*self._project.locations, *self._indexes], "", "")
        except BadInput:  # such as a folder that is gone, which an installation would report
            return []
        return [line.partition(" ")[2] for line in output.splitlines() if line.startswith("--")]

    def _require_current(self, lock: Path) -> None:
        """The project's own lock must hold all that the project needs. The guest may add more."""
        pins = self._project.pins
        # Before any index is asked, since the lock may be all that says where a package is.
        names = {pin.name for pin in pins}
        lacking = [p.name for p in self._project.direct if p.name not in names and p.applies()]
        if not lacking:
            remedy = f"If {lock.name} is out of date: {relock(lock)} {_CHECK_INDEX}"
            failure = f"{_UNRESOLVED} to the versions in {lock}"
            lacking = [
                package.name
                for package, _ in _parsed(self._run_compile((), (), failure, remedy))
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

    def _compile(self, preferred: Iterable[LockedPackage]) -> list[tuple[LockedPackage, str]]:
        """Each package that the agent and the guest need, with its address if it has one."""
        lock = self._project.lock
        failure = f"{_UNRESOLVED} to the versions in {lock}" if lock else _UNRESOLVED
        remedy = f"The guest also needs {' and '.join(self._own)}. {_CHECK_INDEX}"
        return _parsed(self._run_compile(self._own, preferred, failure, remedy))

    def _run_compile(
        self, more: Iterable[str], preferred: Iterable[LockedPackage], failure: str, remedy: str
    ) -> str:
        pins = self._project.pins if self._project.lock else ()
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
        self._uv.run(words, [*self._indexes, *more], failure, remedy)
        return Path(result).read_text()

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


def _added_indexes(project: Project, pip: Mapping[str, Setting]) -> list[str]:
    """The project's, and then pip's. As lines of requirements, they yield to uv's own settings."""
    lines = list(project.indexes)
    extra, default = pip["extra-index-url"], pip["index-url"]
    lines += [index_option("--extra-index-url", url, extra.source) for url in extra.value.split()]
    if default.value and not any(map(_DEFAULT_INDEX.match, (*project.locations, *lines))):
        lines.append(index_option("--index-url", default.value, default.source))
    return lines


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
