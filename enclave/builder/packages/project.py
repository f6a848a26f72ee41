"""What a project asks for, in one form whichever tool it is written for."""

import hashlib
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from attest.errors import BadInput
from enclave.builder.packages.lock import LockedPackage, strong
from enclave.builder.packages.pins import Pin, Target
from enclave.builder.packages.uv import without_credentials

MAX_LOCK_BYTES = 32 * 2**20

_Shape = TypeVar("_Shape")


class Project(msgspec.Struct, frozen=True):
    """What the agent and the guest need installed."""

    target: Target
    files: tuple[Path, ...] = ()  # the one that the manifest names, then the others that were read
    digest_inputs: tuple[str, ...] = ()  # a change to any of these outdates enclave.lock
    direct: tuple[Pin, ...] = ()  # the requirements that it names itself
    # What uv resolves: words of its command line, lines of requirements, and lines of constraints.
    inputs: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    itself: Path | None = None  # its own folder, if that is a package to install
    pins: tuple[Pin, ...] = ()  # those whose markers hold
    lock: Path | None = None  # its own lock, in which every package that it needs must have a pin
    is_complete: bool = False  # whether every pin of that lock is to be installed
    # That lock's local folders: those to install, by name, and those that only list dependencies.
    folders: dict[str, Path] = {}
    virtual: tuple[Path, ...] = ()
    overrides: tuple[str, ...] = ()  # those under which that lock was made
    # Options of a requirements file that say where packages are: its own, those that we add, and
    # the indexes to ask after the default one.
    locations: tuple[str, ...] = ()
    indexes: tuple[str, ...] = ()
    last_indexes: tuple[str, ...] = ()
    # For a project that uv does not understand: its dependencies, and their own indexes.
    translated: tuple[str, ...] | None = None
    sources: dict[str, dict[str, Any]] = {}
    variables: dict[str, str] = {}  # for uv, unless the user has set them
    own: tuple[str, ...] = ()  # what the guest needs

    @property
    def digest(self) -> str:
        """Unchanged by comments, order, a move to a mirror, or a new password."""
        inputs = sorted(map(without_credentials, (*self.own, *self.digest_inputs)))
        return hashlib.sha256("\n".join(inputs).encode()).hexdigest()

    def pinned(self, package: LockedPackage) -> LockedPackage:
        """`package` with the hashes that every pin of it allows, in place of the index's."""
        given = [
            set(strong(pin.hashes) or pin.hashes)
            for pin in self.pins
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
        return msgspec.structs.replace(package, hashes=tuple(sorted(allowed)))

    def allows(self, package: LockedPackage) -> bool:
        """Whether a lock that holds `package` can install nothing that the pins rule out."""
        own = [pin for pin in self.pins if pin.name == package.name]
        if own and not any(pin.describes(package) for pin in own):
            return False
        allowed = strong(self.pinned(package).hashes)
        return not allowed or set(package.hashes) <= set(allowed)


def shaped(document: object, shape: type[_Shape], path: Path, remedy: str) -> _Shape:
    """The part of a TOML document that `shape` describes."""
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} cannot be read: {error}.", remedy) from None


def relock(lock: Path) -> str:
    """The remedy for a project's lock that is damaged or out of date."""
    if lock.suffix == ".toml":
        return f"Write {lock.name} again, with the tool that made it."
    return f"Run `{lock.stem} lock` in {lock.parent}."


def index_option(option: str, url: str, origin: object) -> str:
    """A line of a requirements file, in which `url` cannot begin another line or option."""
    if not re.fullmatch(r"[^\s-]\S*", url):
        raise BadInput(
            f"An index's address in {origin} is empty or has a space in it.",
            "Give a URL, with %20 for a space.",
        )
    return f"{option} {url}"
