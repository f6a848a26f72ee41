"""What a project has fixed about a package, with `--hash` or in a lock of its own."""

import os
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.markers import Marker, default_environment
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from attest.errors import BadInput
from enclave.builder.packages.lock import HASH, LockedPackage
from enclave.builder.packages.uv import without_credentials

ARCHIVE = re.compile(r"(?P<name>[\w.-]+?)-(?P<version>\d[^/-]*?)(-[^/]*\.whl|\.tar\.gz|\.zip)")
_UNNAMED = re.compile(rf"(.*/)?{ARCHIVE.pattern}(\[.*\])?(#\S*)?(\s*;(?P<marker>.*))?")
_COMMIT = re.compile(r"git\+\S*@([0-9a-f]{40})\b")


class Target(msgspec.Struct, frozen=True):
    """What to install for: a version of Python, and the project's chosen extras and groups."""

    python: str = platform.python_version()
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def environment(self) -> dict[str, str]:
        """The values that markers are judged by."""
        full = self.python.rstrip("+")
        return {name: str(value) for name, value in default_environment().items()} | {
            "python_version": ".".join(full.split(".")[:2]),
            "python_full_version": full,
            "implementation_version": full,
        }


class Pin(msgspec.Struct, frozen=True):
    """A requirement: perhaps with a version if from an index, or else with an `address`."""

    name: str
    version: str | None = None
    address: str | None = None
    hashes: tuple[str, ...] = ()
    marker: str = ""

    @property
    def commit(self) -> str | None:
        """The commit, if the address is a Git repository's and names one."""
        found = _COMMIT.match(self.address or "")
        return found[1] if found else None

    def applies(self, target: Target) -> bool:
        """Whether its marker holds."""
        try:
            return not self.marker or Marker(self.marker).evaluate(target.environment())
        except (ValueError, KeyError):
            cause = f"The marker `{self.marker}` of {self.name} cannot be evaluated."
            raise BadInput(cause, "Correct it.") from None

    def describes(self, package: LockedPackage) -> bool:
        """Whether `package` is this release, leaving its hashes aside."""
        if self.address:
            return not package.version and self.commit in (None, package.commit)
        return not self.version or same_version(self.version, package.version or "")


def parse_pin(line: str) -> Pin | None:
    """Parse a line of a requirements file. Return None if it does not show the package's name."""
    text, *options = re.split(r"\s+--(?=hash|config-settings)", line.strip())
    given = [re.sub(r"\Ahash[\s=]*", "", each) for each in options if each.startswith("hash")]
    hashes = checked_hashes((each.strip("'\"") for each in given), text)
    if "@ " not in text and (file := _UNNAMED.fullmatch(text)):
        address = re.sub(r"(\[[^/]*\])?\s*(;.*)?\Z", "", text)
        name = text.partition("@")[0] if re.match(r"[\w.-]+@", text) else file["name"]
        address = re.sub(r"\A[\w.-]+@", "", address)
        return Pin(canonicalize_name(name), None, address, hashes, file["marker"] or "")
    try:
        parsed = Requirement(text)
    except InvalidRequirement:
        if hashes:
            raise BadInput(
                f"Cannot tell which package the hashes of `{without_credentials(text)}` are for.",
                "Write it as `name==version` or `name @ URL`.",
            ) from None
        return None
    exact = [s.version for s in parsed.specifier if s.operator == "==" and "*" not in s.version]
    version, marker = min(exact, default=None), str(parsed.marker or "")
    return Pin(canonicalize_name(parsed.name), version, parsed.url, hashes, marker)


def parse_output(output: str, lock: Path | None = None) -> Iterator[Pin]:
    """Yield each requirement that uv printed. Unless it comes from `lock`, it needs a hash."""
    origin = f" in {lock}" if lock else ""
    for line in map(str.strip, output.replace("\\\n", " ").splitlines()):
        if not line or line.startswith(("#", "--")):
            continue
        pin = parse_pin(line)
        if not pin or not (lock or pin.hashes or pin.commit):
            raise BadInput(
                f"No hash can pin the requirement `{without_credentials(line)}`{origin}.",
                "Require it from an index, a URL, a Git repository, or a folder that exists.",
            )
        yield pin


def split_folders(output: str, start: Path, target: Target) -> tuple[str, list[Path]]:
    """Take the local folders out of requirements that uv printed. Paths begin at `start`."""
    rest, folders = [], []
    for line in output.replace("\\\n", " ").splitlines():
        text, _, marker = line.partition(" ; ")
        address = re.sub(r"\A(-e )?([\w.-]+ @ )?", "", text.strip())
        path = local_path(address, start) if address else None
        if not (path and os.path.isdir(path)):
            rest.append(line)
        elif Pin(path.name, marker=marker).applies(target):
            folders.append(path.resolve())
    return "\n".join(rest), folders


def checked_hashes(hashes: Iterable[str], owner: str) -> tuple[str, ...]:
    """Validate hashes, and return them in the form and order that the lock has."""
    found = sorted({each.lower() for each in hashes})
    if not all(re.match(HASH, each) for each in found):
        raise BadInput(
            f"A hash of `{without_credentials(owner)}` is malformed.",
            "Write it as sha256: and 64 hexadecimal digits.",
        )
    return tuple(found)


def same_version(one: str, other: str) -> bool:
    """As `==one` would judge `other`: 1.0 is 1.0.0, and also 1.0+cpu."""
    try:
        return Version(one) in (Version(other), Version(Version(other).public))
    except InvalidVersion:
        return one == other


def local_path(address: str, folder: Path) -> Path | None:
    """Where an address leads on this machine, with `folder` as uv's working folder."""
    address = os.path.expandvars(address.replace("${PROJECT_ROOT}", str(folder)))
    if address.startswith("file:"):
        return folder / unquote(urlsplit(address).path)
    return None if "://" in address else folder / os.path.expanduser(address.partition("#")[0])
