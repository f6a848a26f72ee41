"""The bundle's bill of materials, in CycloneDX 1.6.

It is measured, so it follows from the layers and the lock alone: no time, no serial number, no
index's address, and nothing from the build machine's package manager.
"""

import os
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

import msgspec

from enclave.base.release import VERSION
from enclave.builder.libraries import libraries_in
from enclave.builder.machine import system
from enclave.builder.packages.lock import Lock, LockedPackage
from enclave.bundle import index
from enclave.bundle.index import Entry
from enclave.bundle.layers import Distribution, Layer, check_entries
from enclave.config import BundleConfig
from enclave.contract import layout

_Component = dict[str, object]

# Where auditwheel puts the libraries that it grafts into a wheel, and where programs keep theirs.
_GRAFTED = re.compile(r"(\.libs|\A/(opt|usr/lib/programs)/.+)/[^/]+\.so(\.[^/]+)?\Z")
_SYSTEM_DATA = {"time zones": system.ZONES, "C.UTF-8 locale": system.LOCALE}


def bill_of_materials(
    config: BundleConfig, lock: Lock, layers: Sequence[Layer], of_backend: Iterable[_Component]
) -> bytes:
    """Return the document as JSON. `of_backend` are the components that the host supplies."""
    entries = [entry for layer in layers for entry in layer.summary.entries]
    files = {entry.path: entry for entry in entries}
    locked = {package.name: package for package in lock.packages}
    distributions = [each for layer in layers for each in layer.summary.distributions]
    version = lock.python.version
    python = _file("platform", "CPython", files[layout.PYTHON]) | {
        "version": version,
        "purl": f"pkg:generic/cpython@{quote(version)}",
        "cpe": f"cpe:2.3:a:python:python:{version}:*:*:*:*:*:*:*",
    }
    guest = _tree("framework", "enclave-runner guest", layout.GUEST_FOLDER, entries)
    measured = [folder.path for folder in config.files if folder.mode == "measured"]
    shared = [entry for entry in entries if ".so" in entry.path]
    grafted = [entry.path for entry in shared if entry.sha256 and _GRAFTED.search(entry.path)]
    libraries = sorted([*libraries_in(shared).values(), *grafted])
    components = [
        python,
        guest | {"version": VERSION},
        *(_package(each, locked.get(each.name), files[each.record]) for each in distributions),
        *(_file("library", os.path.basename(path), files[path]) for path in libraries),
        *(_file("application", os.path.basename(path), files[path]) for path in system.PROGRAMS),
        *(
            _file("application", name, files[f"/usr/bin/{name}"], files=digest)
            for name, digest in lock.programs.items()
        ),
        *(_tree("data", name, folder, entries) for name, folder in _SYSTEM_DATA.items()),
        _file("data", "CA roots", files[layout.CA_BUNDLE]),
        *(_tree("data", path, path, entries) for path in measured),
        *of_backend,
    ]
    agent = _tree("application", config.agent.name, layout.AGENT_FOLDER, entries)
    builder = {"type": "application", "name": "enclave-runner", "version": VERSION}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"tools": {"components": [builder]}, "component": agent},
        "components": components,
        "dependencies": [
            {"ref": agent["bom-ref"], "dependsOn": [each["bom-ref"] for each in components]}
        ],
    }
    return msgspec.json.encode(document)


def _package(installed: Distribution, locked: LockedPackage | None, record: Entry) -> _Component:
    """Its own hash is of RECORD, which lists its files' hashes. The lock's are of downloads.

    The lock has no entry for a package that was built from one of the owner's folders.
    """
    purl = f"pkg:pypi/{installed.name}@{quote(installed.version)}"
    commit = {"commit": locked.commit} if locked and locked.commit else {}
    component = _file("library", installed.name, record, **commit)
    component |= {"bom-ref": purl, "version": installed.version, "purl": purl}
    if installed.licence:
        named = {"license": {"name": installed.licence}}
        component["licenses"] = [{"expression": installed.licence} if installed.spdx else named]
    if locked and locked.hashes:
        hashes = [_hash(*each.split(":")) for each in locked.hashes]
        component["externalReferences"] = [{"type": "distribution", "url": purl, "hashes": hashes}]
    return component


def _tree(kind: str, name: str, folder: str, entries: Iterable[Entry]) -> _Component:
    """A folder's hash is that of an index of it alone."""
    prefix = f"{folder}/"
    inside = check_entries([entry for entry in entries if entry.path.startswith(prefix)])
    return _file(kind, name, Entry(prefix, index.FOLDER, sha256=index.measure(inside)))


def _file(kind: str, name: str, entry: Entry, **properties: str) -> _Component:
    given = {"path": entry.path, **properties}.items()
    return {
        "type": kind,
        "bom-ref": entry.path,
        "name": name,
        "hashes": [_hash("sha256", entry.sha256)],
        "properties": [{"name": f"enclave-runner:{key}", "value": value} for key, value in given],
    }


def _hash(algorithm: str, digest: str) -> dict[str, str]:
    return {"alg": algorithm.replace("sha", "SHA-"), "content": digest}
