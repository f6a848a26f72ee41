"""The packages' layer: what uv installed, less every trace of where and when."""

import csv
import io
import os
import re
from collections.abc import Collection
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_name

from attest.errors import BadInput
from attest.wire.encoding import b64url
from enclave.builder.libraries import Libraries
from enclave.builder.packages.uv import without_credentials
from enclave.builder.python import GUEST_PREFIX, Interpreter, compile_modules
from enclave.bundle.index import Entry
from enclave.bundle.layers import Distribution, Layer
from enclave.contract import layout

SCRIPTS = os.path.dirname(layout.PYTHON)
CERTIFI_ROOTS = "certifi/cacert.pem"

INSTALLER_NOTES = re.compile(
    r".*\.dist-info/(direct_url\.json|uv_cache\.json|uv_build\.json|REQUESTED|INSTALLER|RECORD)"
)
# Installers fall back on the second form when the interpreter's path is long or has spaces.
_SHEBANG = re.compile(rb"#![^\n]*python[^\n]*\n|#!/bin/sh\n'''exec' [^\n]*\n' '''\n")
# A backend copies a dependency's address from pyproject.toml, with any password in it.
_ADDRESSED = re.compile(rb"(?m)^Requires-Dist:.*://.*")
_LICENCE_NAME = re.compile(r"(?!UNKNOWN)[\w.+() ,-]{1,120}")
_CONSOLE_SCRIPT = """\
#!{python}
import sys
from {module} import {name}
if __name__ == "__main__":
    sys.exit({function}())
"""


def fill_packages(
    layer: Layer, prefix: Path, site: str, pack: str, python: Interpreter, below: Collection[Layer]
) -> None:
    """Take in the installation at `prefix`. Its modules go to the guest's folder `site`."""
    folders = sorted({path.resolve() for path in prefix.glob("**/*-packages/*.dist-info")})
    folders = [folder for folder in folders if folder.parent.parent.name.startswith("python3")]
    installed = {folder: _installed_files(folder, prefix.resolve(), site) for folder in folders}
    # Where two packages bring the same file, the installer has kept one.
    files = {path: source for own in installed.values() for path, source in own.items()}
    taken = {entry.path for each in below for entry in each.summary.entries}
    if clashes := sorted(taken & files.keys()):
        raise BadInput(
            f"{clashes[0]} comes from one of the packages, and is in the bundle already.",
            "Rename that script or file.",
        )
    scripts = {path: text for folder in folders for path, text in _console_scripts(folder).items()}
    for path, source in sorted(files.items()):
        if path == f"{site}/{CERTIFI_ROOTS}":
            layer.summary.withheld[path] = source.read_bytes()
        elif os.path.dirname(path) == SCRIPTS:
            text = scripts.get(path) or _script(source)
            layer.add(path, text, executable=True)
            if text.startswith(f"#!{layout.PYTHON}\n".encode()):
                layer.summary.python_scripts.append(os.path.basename(path))
        elif path.endswith(".dist-info/METADATA"):
            layer.add(path, _ADDRESSED.sub(_without_credentials, source.read_bytes()))
        else:
            layer.add_file(path, source)
    added = {entry.path: entry for entry in layer.summary.entries}
    for folder, own in installed.items():
        record = f"{site}/{folder.name}/RECORD"
        layer.add(record, _record([*own, record], added, site))
        layer.summary.distributions.append(_described(folder, record))
    Libraries(layer, python, below).satisfy(files)
    layer.add_pack(pack, layer.within(site), compile_modules(layer, site, python))


def _without_credentials(line: re.Match[bytes]) -> bytes:
    return os.fsencode(without_credentials(os.fsdecode(line[0])))


def _described(folder: Path, record: str) -> Distribution:
    metadata = PathDistribution(folder).metadata
    # The older field is free text, and often the whole licence.
    spdx = metadata.get_all("License-Expression", [])
    licence = next(filter(_LICENCE_NAME.fullmatch, spdx or metadata.get_all("License", [])), "")
    name = canonicalize_name(metadata["Name"])
    return Distribution(name, metadata["Version"], record, licence, bool(spdx))


def _installed_files(folder: Path, prefix: Path, site: str) -> dict[str, Path]:
    """One package's files, by their path in the guest."""
    files = {}
    with open(folder / "RECORD", newline="", encoding="utf-8") as record:
        names = sorted(row[0] for row in csv.reader(record) if row)
    for name in names:
        source = Path(os.path.normpath(folder.parent / name))
        if INSTALLER_NOTES.fullmatch(name) or "__pycache__" in name.split("/"):
            continue
        if not source.is_relative_to(prefix):
            raise BadInput(
                f"{folder.name} claims a file outside its installation: {name!r}.",
                "Do not use this package.",
            )
        if source.is_file() and source.is_relative_to(folder.parent):
            files[f"{site}/{source.relative_to(folder.parent)}"] = source
        elif source.is_file():
            files[f"{GUEST_PREFIX}/{source.relative_to(prefix)}"] = source
    return files


def _console_scripts(folder: Path) -> dict[str, bytes]:
    """Written here, because the installer's wording changes from release to release."""
    return {
        f"{SCRIPTS}/{point.name}": _CONSOLE_SCRIPT.format(
            python=layout.PYTHON,
            module=point.module,
            name=point.attr.partition(".")[0],
            function=point.attr,
        ).encode()
        for point in PathDistribution(folder).entry_points
        if point.group in ("console_scripts", "gui_scripts") and point.attr
    }


def _script(source: Path) -> bytes:
    data = source.read_bytes()
    shebang = _SHEBANG.match(data)
    return f"#!{layout.PYTHON}\n".encode() + data[shebang.end() :] if shebang else data


def _record(paths: list[str], added: dict[str, Entry], site: str) -> bytes:
    """A RECORD for the files as they are in the bundle. One that was not added has no hash."""
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for path in paths:
        facts: tuple[object, object] = "", ""
        if file := added.get(path):
            facts = f"sha256={b64url(bytes.fromhex(file.sha256))}", file.size
        rows.writerow([os.path.relpath(path, site), *facts])
    return text.getvalue().encode()
