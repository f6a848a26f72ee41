"""Resolves and installs packages with uv, which reads its usual settings and variables."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.bundle.lock import LOCK_NAME, LockedPackage, normalized
from enclave.bundle.probe import Interpreter
from enclave.bundle.requirements import Requirements, without_credentials

MAX_MESSAGE = 4000

_PIN = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)(==(?P<version>\S+)| @ )")
_LOCAL_FILE = re.compile(r"(.*/)?(?P<name>[\w.-]+?)-\d[^/]*\.(whl|tar\.gz|zip)( ;.*)?")
_COMMIT = re.compile(r" @ git\+\S*@([0-9a-f]{40})\b")


class Resolver(msgspec.Struct, frozen=True):
    requirements: Requirements
    interpreter: Interpreter
    folder: Path  # the manifest's, where uv looks for its settings
    scratch: Path
    step: Callable[[str], None]  # raises once the build has been cancelled

    def resolve(self, preferred: Iterable[LockedPackage] = ()) -> tuple[LockedPackage, ...]:
        """Choose versions, keeping the `preferred` ones where the requirements allow."""
        return tuple(package for package, _ in self._compile(preferred))

    def install(self, packages: Collection[LockedPackage], prefix: Path) -> None:
        """Install `packages` under `prefix`. uv refuses any file whose hash is not theirs."""
        urls: dict[str, str] = {}
        if not all(package.version for package in packages):
            urls = self._urls(packages)
        pins = [
            (f"{p.name}=={p.version}" if p.version else urls[p.name])
            + "".join(f" --hash={digest}" for digest in p.hashes)
            for p in packages
        ]
        # The agent's own file is there to say where its indexes are.
        own = [word for file in self.requirements.files[:1] for word in ("-r", str(file))]
        options = ["--no-deps", "--verify-hashes", "--no-editable", "--no-compile-bytecode"]
        if commits := [urls[package.name] for package in packages if package.commit]:
            overrides = self.scratch / "commits.txt"  # they prevail over a branch in that file
            overrides.write_text("\n".join(commits))
            options += ["--overrides", str(overrides)]
        self._uv(
            ["install", *own, "-r", "-", "--prefix", str(prefix), *options],
            pins,
            f"The packages in {LOCK_NAME} cannot be installed",
            "If a hash differs, the index now serves other bytes than were locked: find out why. "
            f"Otherwise check the index and its credentials, or delete {LOCK_NAME}.",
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
            urls[package.name] = url.replace(f"@{now.commit}", f"@{package.commit}")
        return urls

    def _compile(self, preferred: Iterable[LockedPackage]) -> list[tuple[LockedPackage, str]]:
        result = self.scratch / "pins.txt"  # uv prefers the versions that it finds in its output
        result.write_text("".join(f"{p.name}=={p.version}\n" for p in preferred if p.version))
        own = map(str, self.requirements.files[:1])
        options = ["--generate-hashes", "--no-header", "--no-annotate", "--strip-extras"]
        self._uv(
            ["compile", *own, "-", "--output-file", str(result), *options],
            self.requirements.own,
            "The agent's requirements cannot be resolved",
            f"The guest also needs {' and '.join(self.requirements.own)}. Check the "
            "requirements, and that this machine reaches the package index.",
        )
        lines = result.read_text().replace("\\\n", " ").splitlines()
        result.unlink()
        return [_parse_pin(line) for line in lines if line.strip() and line[:2] not in ("--", "# ")]

    def _uv(self, words: list[str], stdin: Iterable[str], failure: str, remedy: str) -> None:
        from uv import find_uv_bin

        try:
            program = find_uv_bin()
        except FileNotFoundError:
            raise Unavailable("uv is missing.", "Install enclave-runner again.") from None
        environment = dict(os.environ)
        for name in ("UV_CONFIG_FILE", "UV_CACHE_DIR"):
            if environment.get(name):
                environment[name] = os.path.abspath(environment[name])
        python = ["--python", self.interpreter.executable, "--no-python-downloads"]
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as errors:
            given.write("\n".join(stdin).encode())
            given.seek(0)
            with subprocess.Popen(
                [program, "pip", *words, *python, "--quiet", "--color=never"],
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd=self.requirements.files[0].parent if self.requirements.files else self.folder,
                env=environment,
            ) as uv:
                try:
                    while uv.returncode is None:
                        self.step("")
                        with suppress(subprocess.TimeoutExpired):
                            uv.wait(0.02)
                finally:
                    uv.kill()
            if uv.returncode:
                errors.seek(0)
                said = without_credentials(errors.read().decode(errors="replace")).strip()
                raise BadInput(f"{failure}. uv says:\n{said[:MAX_MESSAGE]}", remedy)


def _parse_pin(line: str) -> tuple[LockedPackage, str]:
    """A line of uv's output, as what the lock keeps and the requirement that it stands for."""
    requirement, *hashes = (part.strip() for part in line.split(" --hash="))
    pin = _PIN.match(requirement) or _LOCAL_FILE.fullmatch(requirement)
    commit = _COMMIT.search(requirement)
    if not pin or not (hashes or commit):
        raise BadInput(
            f"No hash can pin the requirement `{without_credentials(requirement)}`.",
            "Put a local package in the agent's folder, or build a wheel of it and require that.",
        )
    name, version = normalized(pin["name"]), pin.groupdict().get("version")
    package = LockedPackage(name, version, commit[1] if commit else None, tuple(sorted(hashes)))
    return package, requirement
