"""What a project asks for, and what it has pinned, in one form whichever tool it is written for."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec.structs import replace
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from attest.base.documents import load_toml
from attest.errors import BadInput
from enclave.builder.packages.lock import HASH, LockedPackage, strong
from enclave.builder.packages.uv import without_credentials

MAX_FILE_BYTES = 4 * 2**20
MAX_LOCK_BYTES = 32 * 2**20

_Shape = TypeVar("_Shape")

ARCHIVE = re.compile(r"(?P<name>[\w.-]+?)-(?P<version>\d[^/-]*?)(-[^/]*\.whl|\.tar\.gz|\.zip)")
_UNNAMED = re.compile(rf"(.*/)?{ARCHIVE.pattern}(\[.*\])?(#\S*)?(\s*;(?P<marker>.*))?")
_COMMIT = re.compile(r"git\+\S*@([0-9a-f]{40})\b")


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

    def applies(self) -> bool:
        """Whether its marker holds. The interpreter that runs this is the one that is bundled."""
        try:
            return not self.marker or Marker(self.marker).evaluate()
        except (ValueError, KeyError):
            cause = f"The marker `{self.marker}` of {self.name} cannot be evaluated."
            raise BadInput(cause, "Correct it.") from None

    def describes(self, package: LockedPackage) -> bool:
        """Whether `package` is this release, leaving its hashes aside."""
        if self.address:
            return not package.version and self.commit in (None, package.commit)
        return not self.version or same_version(self.version, package.version or "")


class Project(msgspec.Struct, frozen=True):
    """What the agent and the guest need installed."""

    files: tuple[Path, ...] = ()  # the one that the manifest names, then the others that were read
    digest_inputs: tuple[str, ...] = ()  # a change to any of these outdates enclave.lock
    direct: tuple[Pin, ...] = ()  # the requirements that it names itself
    python: str = ""  # its `requires-python`
    pins: tuple[Pin, ...] = ()  # those whose markers hold
    lock: Path | None = None  # its own lock, in which every package that it needs must have a pin
    overrides: tuple[str, ...] = ()  # those under which that lock was made
    # Options of a requirements file that say where packages are: its own, and those that we add.
    locations: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()
    # A pyproject.toml for uv to read in place of one that it does not understand.
    translation: dict[str, Any] | None = None
    variables: dict[str, str] = {}  # for uv, unless the user has set them
    own: tuple[str, ...] = ()  # what the guest needs

    @property
    def digest(self) -> str:
        """Unchanged by comments, order, a move to a mirror, or a new password."""
        inputs = sorted(map(without_credentials, (*self.own, *self.digest_inputs)))
        return hashlib.sha256("\n".join(inputs).encode()).hexdigest()


def shaped(document: object, shape: type[_Shape], path: Path, remedy: str) -> _Shape:
    """The part of a TOML document that `shape` describes."""
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} cannot be read: {error}.", remedy) from None


def read_own_lock(path: Path, shape: type[_Shape]) -> _Shape:
    """Read uv.lock or poetry.lock."""
    return shaped(load_toml(path, MAX_LOCK_BYTES, "the lock"), shape, path, relock(path))


def relock(lock: Path) -> str:
    """The remedy for a uv.lock or a poetry.lock that is damaged or out of date."""
    return f"Run `{lock.stem} lock` in {lock.parent}."


def index_option(option: str, url: str, origin: object) -> str:
    """A line of a requirements file, in which `url` cannot begin another line or option."""
    if not re.fullmatch(r"[^\s-]\S*", url):
        raise BadInput(
            f"An index's address in {origin} is empty or has a space in it.",
            "Give a URL, with %20 for a space.",
        )
    return f"{option} {url}"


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
                "Put a local package in the agent's folder, or build a wheel of it and require "
                "that.",
            )
        yield pin


def checked_hashes(hashes: Iterable[str], owner: str) -> tuple[str, ...]:
    """Validate hashes, and return them in the form and order that the lock has."""
    found = sorted({each.lower() for each in hashes})
    if not all(re.match(HASH, each) for each in found):
        raise BadInput(
            f"A hash of `{without_credentials(owner)}` is malformed.",
            "Write it as sha256: and 64 hexadecimal digits.",
        )
    return tuple(found)


def pinned(package: LockedPackage, pins: Iterable[Pin]) -> LockedPackage:
    """`package` with the hashes that every pin of it allows, in place of the index's."""
    given = [
        set(strong(pin.hashes) or pin.hashes)
        for pin in pins
        if pin.name == package.name and pin.hashes
        if not (pin.version and package.version) or pin.describes(package)
    ]
    if not given:
        return package
    if not (allowed := set.intersection(*given)):
        raise BadInput(
            f"The requirements give {package.name} two sets of hashes with none in common.",
            "Keep the right one.",
        )
    return replace(package, hashes=tuple(sorted(allowed)))


def obeys(package: LockedPackage, pins: Iterable[Pin]) -> bool:
    """Whether a lock that holds `package` can install nothing that the `pins` rule out."""
    own = [pin for pin in pins if pin.name == package.name]
    if own and not any(pin.describes(package) for pin in own):
        return False
    allowed = strong(pinned(package, own).hashes)
    return not allowed or set(package.hashes) <= set(allowed)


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
