"""Explains why two bundles have different measurements."""

import json
from collections.abc import Iterator

import msgspec

from enclave.bundle.archive import Bundle
from enclave.bundle.index import CONTENTS, FILE, FOLDER, LAUNCH_FILES, PROGRAM, SBOM, is_within
from enclave.contract import layout
from enclave.guest.importer import MODULES


class Difference(msgspec.Struct, frozen=True):
    """`before` is None for what was added, and `after` for what was removed."""

    part: str
    name: str
    before: str | None
    after: str | None


def differences(first: Bundle, second: Bundle) -> list[Difference]:
    """List the changes, settings before files. It is empty only if they hold the same files."""
    if first.digest == second.digest:
        return []
    before, after = _facts(first), _facts(second)
    found = [change for part in before for change in _compare(part, before[part], after[part])]
    files = [
        msgspec.structs.replace(change, part=_part_of(change.name, first, second))
        for change in _compare("", _files(first), _files(second))
    ]
    found += sorted((file for file in files if file.part != "derived"), key=lambda file: file.part)
    # What the build derives from the rest is worth a mention only if nothing else differs.
    return found or files or [Difference("integrity", "the stored index", "one", "another")]


def _compare(part: str, before: dict[str, str], after: dict[str, str]) -> Iterator[Difference]:
    for name in sorted({*before, *after}):
        if before.get(name) != after.get(name):
            yield Difference(part, name, before.get(name), after.get(name))


def _facts(bundle: Bundle) -> dict[str, dict[str, str]]:
    """All that is compared but the files, by part."""
    settings = msgspec.to_builtins(bundle.config) | {"broker": None}
    return {
        "integrity": dict.fromkeys(bundle.altered, "altered since the build"),
        "manifest": dict(_flatten("", settings)),
        "broker": {"identity": bundle.config.broker.fingerprint},
        "version": {**bundle.contents.packages, "Python": bundle.contents.python},
    }


def _flatten(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}" if name else key, inner)
    elif isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value):
        for number, table in enumerate(value, 1):
            yield f"{name}[{number}]", json.dumps(table, ensure_ascii=False)
    elif value is not None:
        yield name, json.dumps(value, ensure_ascii=False)


def _files(bundle: Bundle) -> dict[str, str]:
    kinds = {FILE: "bytes", PROGRAM: "bytes, executable"}
    return {
        e.path: "folder" if e.mode == FOLDER else f"{e.size:,} {kinds[e.mode]}, {e.sha256}"
        for e in bundle.entries
    }


def _part_of(path: str, *bundles: Bundle) -> str:
    folders = {
        "derived": [MODULES, CONTENTS, SBOM, layout.CONFIG, *LAUNCH_FILES],
        "data": [folder.path for bundle in bundles for folder in bundle.config.files],
        "agent": [layout.AGENT_FOLDER, layout.PROJECT_PACKAGES],
        "guest": [layout.GUEST_FOLDER],
        "roots": [layout.CA_BUNDLE],
        "packages": [bundle.contents.site_packages for bundle in bundles],
    }
    for part, roots in folders.items():
        if any(is_within(path, root) for root in roots):
            return part
    return "system"
