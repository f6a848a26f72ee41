"""Poetry's sources and `poetry.lock`, beside a `[project]` table, put in uv's terms."""

import os
import re
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import quote

import msgspec
from msgspec.structs import replace
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from attest.errors import BadInput
from enclave.builder.packages.pins import Pin, checked_hashes
from enclave.builder.packages.project import Project, index_option, read_own_lock, relock, shaped

POETRY_LOCK = "poetry.lock"
_PUBLIC = "pypi"  # Poetry's name for its default source, which has no `url`
# In the order in which they are asked. `default` and `secondary` are Poetry 1's.
_Priority = Literal["default", "primary", "secondary", "supplemental", "explicit"]


class _Source(msgspec.Struct):
    name: str
    url: str = ""
    priority: _Priority = "primary"


class _Settings(msgspec.Struct):
    source: list[_Source] = []
    dependencies: dict[str, str | dict[str, Any] | list[dict[str, Any]]] = {}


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


def with_poetry(project: Project, dependencies: list[str], table: dict[str, Any]) -> Project:
    """Add what `[tool.poetry]`, which is `table`, and the lock say of the `dependencies`."""
    path = project.files[0]
    settings = shaped(table, _Settings, path, "Correct [tool.poetry].")
    python = str(settings.dependencies.pop("python", ""))
    lock = path.with_name(POETRY_LOCK) if path.with_name(POETRY_LOCK).exists() else None
    locked = _locked(lock) if lock else []
    urls = {each.name: each.url for each in settings.source if each.name.lower() != _PUBLIC}
    chosen = _chosen_sources(settings, urls, path, has_lock=lock is not None)
    wanted = _parsed(dependencies, path)
    direct = {canonicalize_name(requirement.name) for requirement in wanted}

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
            wanted += _parsed([pin.name], path)  # uv gives a source to direct dependencies alone
    for requirement in wanted:
        if address := addresses.get(canonicalize_name(requirement.name)):
            requirement.url, requirement.specifier = address, SpecifierSet()

    indexes = [{"name": _word(name), "url": urls[name], "explicit": True} for name in urls]
    sources = {n: {"index": _word(source)} for n, source in chosen.items() if n not in addresses}
    translation = {
        "project": {"name": "enclave-agent", "version": "0", "dependencies": [*map(str, wanted)]},
        # As a workspace of its own, so that uv looks for none in the folders above.
        "tool": {"uv": {"index": indexes, "sources": sources, "workspace": {}}},
    }
    all_placed = bool(locked) and all(package.groups is not None for package, _ in locked)
    choices = [[(each.name, each.priority) for each in settings.source], settings.dependencies]
    encoded = [msgspec.json.encode(each).decode() for each in choices if each]
    return replace(
        project,
        files=(path, lock) if lock else (path,),
        digest_inputs=(*project.digest_inputs, *encoded),
        python=project.python or _standard_range(python),
        pins=tuple(pin for _, pin in locked),
        lock=lock,
        indexes=_searched(settings.source, path, all_placed=all_placed),
        translation=translation,
        variables={
            f"UV_INDEX_{re.sub('[-.]', '_', _word(name)).upper()}_{part}": value
            for name in urls
            for part, value in _credentials(name).items()
        },
    )


def _standard_range(python: str) -> str:
    """Poetry's usual spellings of a range of Pythons. Any other is left to be judged as it is."""
    python = re.sub(r"\A\^(\d+)(\S*)\Z", r">=\1\2,==\1.*", python)
    return re.sub(r"\A~(\d+\.\d+)(\S*)\Z", r">=\1\2,==\1.*", python).removeprefix("*")


def _locked(path: Path) -> list[tuple[_Package, Pin]]:
    """The packages that the main group may need here."""
    lock = read_own_lock(path, _Lock)
    if not lock.metadata.lock_version.startswith("2."):
        raise BadInput(
            f"{path} has format {lock.metadata.lock_version}; this release reads 2.",
            f"{relock(path)} Use Poetry 2.",
        )
    locked = []
    for package in lock.package:
        markers, name = package.markers, canonicalize_name(package.name)
        marker = markers if isinstance(markers, str) else markers.get("main", "")
        hashes = checked_hashes((file.hash for file in package.files), f"{name} in {path}")
        pin = Pin(name, package.version, None, hashes, marker)
        if (package.groups is None or "main" in package.groups) and pin.applies():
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
    settings: _Settings, urls: dict[str, str], path: Path, *, has_lock: bool
) -> dict[str, str]:
    """The source that `[tool.poetry.dependencies]` names for each package."""
    chosen: dict[str, str] = {}
    for name, given in settings.dependencies.items():
        is_source_alone = isinstance(given, dict) and given.keys() <= {"source"}
        if not (has_lock or is_source_alone):
            raise BadInput(
                f"{path} says more of {name} under [tool.poetry.dependencies] than its source, "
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


def _searched(sources: list[_Source], path: Path, *, all_placed: bool) -> tuple[str, ...]:
    """Where to look for a package that has no source of its own."""
    private = [each for each in sources if each.name.lower() != _PUBLIC]
    private.sort(key=lambda each: get_args(_Priority).index(each.priority))
    has_primary = any(each.priority in ("default", "primary") for each in private)
    replaces_public = has_primary and len(private) == len(sources)
    if all_placed and not replaces_public:
        return ()
    urls = [_with_credentials(each) for each in private if each.priority != "explicit"]
    # The last is named twice, so that it is still asked where uv's settings have another default.
    lines = [index_option("--extra-index-url", url, path) for url in urls]
    return (*lines, f"--index-url {urls[-1]}") if replaces_public else tuple(lines)


def _parsed(dependencies: list[str], path: Path) -> list[Requirement]:
    try:
        return [Requirement(each) for each in dependencies]
    except InvalidRequirement as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(f"A dependency of {path} is malformed: {cause}.", "Correct it.") from None


def _credentials(source: str) -> dict[str, str]:
    prefix = f"POETRY_HTTP_BASIC_{source.upper().replace('-', '_')}"
    found = {part: os.environ.get(f"{prefix}_{part}") for part in ("USERNAME", "PASSWORD")}
    return {part: value for part, value in found.items() if value}


def _with_credentials(source: _Source) -> str:
    given = _credentials(source.name)
    if not given or "@" in source.url:
        return source.url
    user, password = (quote(given.get(part, ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return source.url.replace("://", f"://{user}:{password}@", 1)


def _word(name: str) -> str:
    """A source's name, in the characters that uv allows for an index's."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", name)
