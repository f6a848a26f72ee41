"""This machine's Gramine in an image: what launches an enclave, and what derives its MRENCLAVE."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from enclave.backends.gramine import places
from enclave.backends.gramine.installation import Installation, find_signing_tool
from enclave.builder.libraries import Libraries
from enclave.bundle.layers import Layer
from enclave.contract import layout

FOLDER = "/usr/lib/gramine"
BINDINGS = "/usr/lib/python3/gramine-packages"  # `find_gramine` looks for such a folder by its tool

_LOADERS = ("direct/loader", "sgx/loader")
_LAUNCH_FILES = ("direct/libpal.so", places.SGX_PAL)


def add_gramine(
    layer: Layer, libraries: Libraries, gramine: Installation, present: Collection[str]
) -> None:
    """Add Gramine. `present` names the top-level packages that the image's Python already has."""
    for name in sorted({*gramine.files, *_LAUNCH_FILES}):
        if (source := Path(gramine.folder, name)).exists():
            layer.add_file(f"{FOLDER}/{name}", source)
    for name in _LOADERS:
        if (source := Path(gramine.folder, name)).exists():
            libraries.add_native(f"{FOLDER}/{name}", source)
    script = find_signing_tool().read_bytes().partition(b"\n")[2]
    layer.add(
        "/usr/bin/gramine-sgx-sign", f"#!{layout.PYTHON}\n".encode() + script, executable=True
    )
    for name, location in sorted(gramine.modules().items()):
        if name in present:
            continue
        for path, source in _sources(name, Path(location)):
            text = source.read_bytes()
            if name == "graminelibos":  # it records where it was installed
                text = text.replace(os.fsencode(gramine.folder), FOLDER.encode())
            layer.add(f"{BINDINGS}/{path}", text)


def _sources(name: str, location: Path) -> Iterator[tuple[str, Path]]:
    """Native modules stay behind: they are optional speed-ups, built for another Python."""
    if location.name == "__init__.py":
        for source in sorted(location.parent.rglob("*.py")):
            yield f"{name}/{source.relative_to(location.parent)}", source
    elif location.suffix == ".py":
        yield location.name, location
