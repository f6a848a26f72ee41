"""Poetry's dependencies, sources and `poetry.lock`, put in uv's terms."""

import os
import re
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import quote

import msgspec
from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from attest.base.documents import load_toml
from attest.errors import BadInput
from enclave.builder.packages.pins import Pin, Target, checked_hashes
from enclave.builder.packages.poetry_table import (
    Dependencies,
    Group,
    Priority,
    Settings,
    Source,
    group_tables,
    holds,
    translated,
)
from enclave.builder.packages.project import MAX_LOCK_BYTES, Project, index_option, relock, shaped
from enclave.builder.packages.pyproject import Pyproject, require_known

POETRY_LOCK = "poetry.lock"
_PUBLIC = "pypi"  # Poetry's name for its default source, which has no `url`


class _Origin(msgspec.Struct):
    type: Literal["legacy", "git", "url", "file", "directory"]
    url: str
    reference: str = ""
    resolved_reference: str = ""
    subdirectory: str = ""


class _File(msgspec.Struct):
    hash: str


class _Package(msgspec.Struct):
    name: str
    version: str
    files: list[_File] = []
    source: _Origin | None = None
    # Since format 2.1. Before, a lock does not say which packages are for development only.
    groups: list[str] | None = None
    markers: str | dict[str, str] = ""


class _Metadata(msgspec.Struct, rename="kebab"):
    lock_version: str


class _Lock(msgspec.Struct):
    metadata: _Metadata
    package: list[_Package] = []


def with_poetry(project: Project, pyproject: Pyproject) -> Project:
    """Add what `[tool.poetry]` and the lock say."""
    path, target = pyproject.path, project.target
    settings = shaped(pyproject.poetry, Settings, path, "Correct [tool.poetry].")
    settings.dependencies.pop("python", None)
    if settings.dev_dependencies:
        settings.group.setdefault("dev", Group()).dependencies.update(settings.dev_dependencies)
    extras, groups = [*pyproject.extras, *settings.extras], [*pyproject.groups, *settings.group]
    require_known(path, target, extras, groups)
    lock = path.with_name(POETRY_LOCK) if path.with_name(POETRY_LOCK).exists() else None
    locked = _locked(lock, target) if lock else []
    urls = {each.name: each.url for each in settings.source if each.name.lower() != _PUBLIC}
    tables = [settings.dependencies, *group_tables(settings, target)]
    chosen = _chosen_sources(tables, urls, path, has_lock=lock is not None)

    # Where [project] lists the dependencies, Poetry's own table only says more about them.
    own_tables = tables[1:] if pyproject.metadata.dependencies else tables
    older = [*translated(own_tables, settings, target, [pin for _, pin in locked], path)]
    wanted = [*map(pyproject.requirement, (*pyproject.dependencies(target), *older))]
    addresses = _place(wanted, locked, urls, chosen)
    folders = {
        pin.name: (path.parent / package.source.url).resolve()
        for package, pin in locked
        if package.source and package.source.type == "directory"
    }
    all_placed = bool(locked) and all(package.groups is not None for package, _ in locked)
    choices = [[(each.name, each.priority) for each in settings.source], *tables]
    encoded = [msgspec.json.encode(each).decode() for each in choices if each]
    first, last = _searched(settings.source, path, all_placed=all_placed)
    if lock:  # its hashes decide, and the older format does not place every package
        first, last = (*last, *first), ()
    return replace(
        project,
        files=(path, lock) if lock else (path,),
        digest_inputs=(*project.digest_inputs, *encoded, *older),
        direct=(*project.direct, *(Pin(pyproject.requirement(each).name) for each in older)),
        pins=tuple(pin for _, pin in locked if pin.name not in folders),
        lock=lock,
        is_complete=all_placed,
        folders=folders,
        # A wheel of Poetry's names its path dependencies by where they seemed to be in the jail.
        overrides=tuple(str(each) for each in wanted if each.name in folders),
        indexes=first,
        last_indexes=last,
        inputs=(),
        translated=tuple(map(str, wanted)),
        sources={
            name: {"name": _word(source), "url": urls[source], "explicit": True}
            for name, source in chosen.items()
            if name not in addresses
        },
        variables={
            f"UV_INDEX_{re.sub('[-.]', '_', _word(name)).upper()}_{part}": value
            for name in urls
            for part, value in _credentials(name).items()
        },
    )


def _place(
    wanted: list[Requirement],
    locked: list[tuple[_Package, Pin]],
    urls: dict[str, str],
    chosen: dict[str, str],
) -> dict[str, str]:
    """Give each package the source that the lock has. Return those that are addresses."""
    direct = {requirement.name for requirement in wanted}
    addresses = {}
    for package, pin in locked:
        origin = package.source
        if origin is None or (package.groups is None and pin.name not in direct):
            continue
        if pin.address:
            addresses[pin.name] = pin.address
        else:
            urls.setdefault(origin.reference, origin.url)
            chosen.setdefault(pin.name, origin.reference)
        if pin.name not in direct:
            wanted.append(Requirement(pin.name))  # uv gives a source to direct dependencies alone
    for requirement in wanted:
        if address := addresses.get(requirement.name):
            requirement.url, requirement.specifier = address, SpecifierSet()
    return addresses


def _locked(path: Path, target: Target) -> list[tuple[_Package, Pin]]:
    """The packages that the main group and the target's may need here."""
    lock = shaped(load_toml(path, MAX_LOCK_BYTES, "the lock"), _Lock, path, relock(path))
    if not lock.metadata.lock_version.startswith("2."):
        raise BadInput(
            f"{path} has format {lock.metadata.lock_version}; this release reads 2.",
            f"{relock(path)} Use Poetry 2.",
        )
    locked = []
    for package in lock.package:
        markers, name = package.markers, canonicalize_name(package.name)
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", name):
            raise BadInput(f"{path} has a package without a proper name.", relock(path))
        hashes = checked_hashes((file.hash for file in package.files), f"{name} in {path}")
        pin = Pin(name, package.version, None, hashes)
        groups = [
            g
            for g in package.groups or ["main"]
            if canonicalize_name(g) in ("main", *target.groups)
        ]
        tests = (markers if isinstance(markers, str) else markers.get(each, "") for each in groups)
        if any(holds(replace(pin, marker=marker), target) for marker in tests):
            if package.source and package.source.type != "legacy":  # which means an index
                pin = replace(pin, version=None, address=_address(package.source, path))
            locked.append((package, pin))
    return locked


def _address(origin: _Origin, lock: Path) -> str:
    folder = f"#subdirectory={quote(origin.subdirectory)}" if origin.subdirectory else ""
    if origin.type == "git":
        url = re.sub(r"\A([^/:]+@[^/:]+):", r"ssh://\1/", origin.url)  # from scp's form
        return f"git+{url}@{origin.resolved_reference}{folder}"
    if origin.type == "url":
        return origin.url + folder
    return (lock.parent / origin.url).resolve().as_uri() + folder


def _chosen_sources(
    tables: list[Dependencies], urls: dict[str, str], path: Path, *, has_lock: bool
) -> dict[str, str]:
    """The source that Poetry's tables of dependencies name for each package."""
    chosen: dict[str, str] = {}
    for name, given in (item for table in tables for item in table.items()):
        is_source_alone = isinstance(given, dict) and given.keys() <= {"source"}
        if not (has_lock or is_source_alone):
            raise BadInput(
                f"{path} says more of {name} under [tool.poetry] than its source, "
                f"and there is no {POETRY_LOCK} to tell what Poetry makes of that.",
                relock(path.with_name(POETRY_LOCK)),
            )
        source = str(given.get("source", _PUBLIC)) if isinstance(given, dict) else _PUBLIC
        if source.lower() == _PUBLIC:
            continue
        declared = [each for each in urls if each.lower() == source.lower()]
        if not declared:
            raise BadInput(
                f"{path} takes {name} from the source {source!r}, which it does not define.",
                "Add it under [[tool.poetry.source]].",
            )
        chosen[canonicalize_name(name)] = declared[0]
    return chosen


def _searched(
    sources: list[Source], path: Path, *, all_placed: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Where to look for a package that has no source of its own: first, and if all else fails."""
    private = [each for each in sources if each.name.lower() != _PUBLIC]
    private.sort(key=lambda each: get_args(Priority).index(each.priority))
    primary = [_with_credentials(s) for s in private if s.priority in ("default", "primary")]
    others = [_with_credentials(s) for s in private if s.priority in ("secondary", "supplemental")]
    replaces_public = primary and len(private) == len(sources)
    if all_placed and not replaces_public:
        return (), ()
    first, last = (
        tuple(index_option("--extra-index-url", url, path) for url in urls)
        for urls in (primary, others)
    )
    # The last is named twice, so that it is still asked where uv's settings have another default.
    return ((*first, f"--index-url {primary[-1]}") if replaces_public else first), last


def _credentials(source: str) -> dict[str, str]:
    prefix = f"POETRY_HTTP_BASIC_{source.upper().replace('-', '_')}"
    found = {part: os.environ.get(f"{prefix}_{part}") for part in ("USERNAME", "PASSWORD")}
    return {part: value for part, value in found.items() if value}


def _with_credentials(source: Source) -> str:
    given = _credentials(source.name)
    if not given or "@" in source.url:
        return source.url
    user, password = (quote(given.get(part, ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return source.url.replace("://", f"://{user}:{password}@", 1)


def _word(name: str) -> str:
    """A source's name, in the characters that uv allows for an index's."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", name)
