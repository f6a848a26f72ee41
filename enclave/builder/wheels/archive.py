"""Reads a wheel that a backend has made."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from attest.errors import BadInput
from enclave.builder.packages.pyproject import MAX_FILE_BYTES

_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
# poetry-core copies `^1 || ^2` into the metadata, though the standard has no `||`.
_ALTERNATIVES = re.compile(rb"(?m)^(Requires-Dist: \S+) \([^)\n]*\|\|[^)\n]*\)")


def names(wheel: Path) -> list[str]:
    """The path of each file in it."""
    with _opened(wheel) as archive:
        return archive.namelist()


def requirements(wheel: Path) -> list[str]:
    """Its `Requires-Dist` lines."""
    lines = _metadata(wheel).decode(errors="replace").splitlines()
    return sorted(line for line in lines if line.startswith("Requires-Dist:"))


def move_installable(wheel: Path, folder: Path) -> None:
    """Move it, less any range of versions for which uv would refuse it. The lock has chosen."""
    if not _ALTERNATIVES.search(_metadata(wheel)):
        shutil.move(wheel, folder)
        return
    with _opened(wheel) as archive, zipfile.ZipFile(folder / wheel.name, "w") as copy:
        for member in archive.infolist():
            data = archive.read(member)
            is_metadata = _METADATA.fullmatch(member.filename)
            copy.writestr(member, _ALTERNATIVES.sub(rb"\1", data) if is_metadata else data)


def _metadata(wheel: Path) -> bytes:
    with _opened(wheel) as archive:
        for name in filter(_METADATA.fullmatch, archive.namelist()):
            with archive.open(name) as file:
                return file.read(MAX_FILE_BYTES)
    return b""


@contextmanager
def _opened(wheel: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error):
        cause = f"{wheel.name}, which its build backend made, is no zip file."
        raise BadInput(cause, "Correct that package.") from None
