"""Packages that come from files on this machine, which can change under the same name."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from attest.base.files import sha256_of
from attest.errors import BadInput
from enclave.builder.packages.lock import LockedPackage
from enclave.builder.packages.pins import ARCHIVE, local_path, same_version
from enclave.builder.packages.project import Project


def required_files(project: Project) -> dict[str, str]:
    """The SHA-256 of each file that the project requires by its path, by the package's name."""
    files = {}
    for pin in (*project.direct, *project.pins):
        origin = project.lock if project.lock and pin in project.pins else project.files[0]
        path = pin.address and local_path(pin.address, origin.parent)
        if path and os.path.isfile(path) and pin.applies():
            files[pin.name] = _hash(path)
    return dict(sorted(files.items()))


def offered_files(
    locations: Iterable[str], folder: Path, packages: Collection[LockedPackage]
) -> list[str]:
    """The SHA-256 of each file that local indexes and `--find-links` now have for `packages`."""
    versions = {package.name: package.version for package in packages if package.version}
    hashes = set()
    for place in _folders(locations, folder):
        for files in (place, *(place / name for name in versions)):
            for name in os.listdir(files) if os.access(f"{files}/", os.R_OK) else ():
                found = ARCHIVE.fullmatch(name)
                version = found and versions.get(canonicalize_name(found["name"]))
                if found and version and same_version(version, found["version"]):
                    hashes.add(_hash(files / name))
    return sorted(hashes)


def _folders(locations: Iterable[str], folder: Path) -> Iterator[Path]:
    # uv repeats a relative path as it was written, without the settings file that it starts from.
    settings = Path(os.environ.get("UV_CONFIG_FILE", "")).absolute().parent
    for location in locations:
        paths = {local_path(location, start) for start in (folder, *folder.parents, settings)}
        yield from (path for path in paths if path and os.path.isdir(path))


def _hash(path: Path) -> str:
    try:
        return sha256_of(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Make it readable.") from None
