"""The local folders among pip.conf's extra indexes.

Most are partial caches of a public index. uv would take no version that such a folder lacks, so
they are not searched. But one that has a package of its own must not lose it to a public namesake.
"""

import os
import platform
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from packaging.version import InvalidVersion, Version

from attest.base.files import read_limited, sha256_of
from attest.errors import BadInput
from enclave.builder.packages.indexes import COMPILE, Indexes
from enclave.builder.packages.lock import LockedPackage
from enclave.builder.packages.pins import ARCHIVE, local_path, parse_output
from enclave.builder.packages.pip_settings import unsearched_folders

MAX_PAGE_BYTES = 32 * 2**20
_LINK = re.compile(r"""href=["']([^"'#]+)(?:#sha256=([0-9a-f]{64}))?""")


def require_only_copies(indexes: Indexes, packages: Collection[LockedPackage]) -> None:
    """Refuse `packages` if such a folder has one of their names, and files that the index lacks."""
    for url in unsearched_folders():
        if not (folder := local_path(url, Path.cwd())):
            continue
        doubtful = {}
        for package in (each for each in packages if each.version):
            files = _files(folder / package.name)
            if files and files.keys().isdisjoint(package.hashes):
                doubtful[f"{package.name}=={max(files.values())}"] = files.keys()
        published = _published(indexes, doubtful)
        for requirement, hashes in doubtful.items():
            if published.isdisjoint(hashes) and _published(indexes, [requirement]).isdisjoint(
                hashes
            ):
                raise BadInput(
                    f"pip.conf names the folder {folder}, whose {requirement} is not the one on "
                    "the index that this build would take that package from.",
                    f"To take the folder's, set PIP_EXTRA_INDEX_URL={folder.as_uri()}. To take the "
                    "index's, set PIP_CONFIG_FILE=/dev/null.",
                )


def _files(folder: Path) -> dict[str, Version]:
    """The version of each file of one package, by its hash."""
    if not os.path.isfile(folder / "index.html"):
        return {}
    page = read_limited(folder / "index.html", MAX_PAGE_BYTES, "the index").decode(errors="replace")
    files = {}
    for link, digest in _LINK.findall(page):
        path = folder / unquote(link).removeprefix("file://")
        with suppress(OSError, InvalidVersion):
            if found := ARCHIVE.fullmatch(path.name):
                files[f"sha256:{digest or sha256_of(path)}"] = Version(found["version"])
    return files


def _published(indexes: Indexes, requirements: Iterable[str]) -> set[str]:
    """The hashes of these releases, or none if one is missing. pip's Python is the runner's."""
    words = [*COMPILE, "-", "--no-deps", "--generate-hashes"]
    words.append(f"--python-version={platform.python_version().rstrip('+')}")
    with suppress(BadInput):
        if requirements:
            pins = parse_output(indexes.run(words, requirements, "", ""))
            return {digest for pin in pins for digest in pin.hashes}
    return set()
