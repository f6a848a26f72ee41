"""Wheels and archives on this machine, which can change with no new version."""

import os
from collections.abc import Collection
from pathlib import Path

from packaging.utils import canonicalize_name

from attest.base.files import sha256_of
from attest.errors import BadInput
from enclave.builder.packages.indexes import COMPILE, Indexes
from enclave.builder.packages.lock import LockedPackage
from enclave.builder.packages.pins import ARCHIVE, local_path, same_version
from enclave.builder.packages.project import Project


def required_files(project: Project) -> dict[str, str]:
    """The SHA-256 of each file that the project requires by its path, by the package's name."""
    files = {}
    for pin in (*project.direct, *project.pins):
        origin = project.lock if project.lock and pin in project.pins else project.files[0]
        path = pin.address and local_path(pin.address, origin.parent)
        if path and os.path.isfile(path) and pin.applies(project.target):
            files[pin.name] = _hash(path)
    return dict(sorted(files.items()))


def unlocked_files(
    indexes: Indexes, required: Collection[str], packages: Collection[LockedPackage]
) -> list[str]:
    """The SHA-256 of each local file that is offered for `packages` and is not a locked one."""
    versions = {package.name: package.version for package in packages if package.version}
    hashes = set(required)
    for place in _local_indexes(indexes):
        for files in (place, *(place / name for name in versions)):
            for name in os.listdir(files) if os.access(f"{files}/", os.R_OK) else ():
                found = ARCHIVE.fullmatch(name)
                version = found and versions.get(canonicalize_name(found["name"]))
                if found and version and same_version(version, found["version"]):
                    hashes.add(_hash(files / name))
    return sorted(hashes - {each.partition(":")[2] for p in packages for each in p.hashes})


def _local_indexes(indexes: Indexes) -> list[Path]:
    """The folders among the indexes and `--find-links` in all of uv's settings."""
    words = [*COMPILE, "-", "--offline", "--emit-index-url", "--emit-find-links"]
    try:
        output = indexes.run(words, (), "", "")
    except BadInput:  # such as a folder that is gone, which an installation would report
        return []
    given = [line.partition(" ")[2] for line in output.splitlines() if line.startswith("--")]
    # uv repeats a relative path as it was written, without the settings file that it is in.
    settings = Path(os.environ.get("UV_CONFIG_FILE", "")).absolute().parent
    starts = (indexes.uv.folder, *indexes.uv.folder.parents, settings)
    paths = {local_path(location, start) for location in given for start in starts}
    return [path for path in paths if path and os.path.isdir(path)]


def _hash(path: Path) -> str:
    try:
        return sha256_of(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Make it readable.") from None
