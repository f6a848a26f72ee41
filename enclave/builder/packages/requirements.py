"""Reads a requirements file, or a pyproject.toml and its uv.lock, for what decides the result."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from attest.base.documents import load_toml
from attest.base.files import read_text
from attest.errors import BadInput
from enclave.builder.packages.pins import Pin, parse_output, parse_pin
from enclave.builder.packages.poetry import POETRY_LOCK, with_poetry
from enclave.builder.packages.project import Project, index_option, read_own_lock, relock, shaped
from enclave.builder.packages.uv import Uv, without_credentials

# The guest's one dependency, and the public CA roots. They are locked with the agent's packages.
ALWAYS = ("certifi", "cryptography>=42")
FOR_SEALING = "pyrage>=1.4"

MAX_FILES = 64
MAX_FILE_BYTES = 4 * 2**20
_UV_LOCK = "uv.lock"

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_WHERE_FROM = re.compile(r"-i|-f|--(index-url|extra-index-url|find-links|no-index|trusted-host)")
_FIND_LINKS = re.compile(r"(-f|--find-links)[\s=]*(.+)")
_UV_CHOICES = ("sources", "constraint-dependencies", "override-dependencies")


class _Metadata(msgspec.Struct, rename="kebab"):
    dependencies: list[str] = []
    dynamic: list[str] = []
    requires_python: str = ""


class _Tools(msgspec.Struct):
    uv: dict[str, Any] = {}
    poetry: dict[str, Any] = {}


class _Pyproject(msgspec.Struct):
    project: _Metadata | None = None
    tool: _Tools = msgspec.field(default_factory=_Tools)


class _UvTables(msgspec.Struct, rename="kebab"):
    sources: dict[str, dict[str, Any] | list[dict[str, Any]]] = {}
    index: list[dict[str, Any]] = []
    override_dependencies: list[Any] = []
    exclude_dependencies: list[Any] = []


class _UvPackage(msgspec.Struct):
    name: str
    source: dict[str, str] = {}


class _UvLock(msgspec.Struct):
    version: int
    package: list[_UvPackage] = []


def read_requirements(path: Path | None, uv: Uv, *, sealing: bool = False) -> Project:
    """Read a requirements file or a pyproject.toml, and add what the guest needs."""
    project = Project()
    if path:
        project = _read_pyproject(path, uv) if path.suffix == ".toml" else _read_list(path)
    return replace(project, own=(*ALWAYS, FOR_SEALING) if sealing else ALWAYS)


def require_python(project: Project, version: str) -> None:
    """Refuse an interpreter that the project's `requires-python` rules out."""
    try:
        fits = SpecifierSet(project.python).contains(version.rstrip("+"), prereleases=True)
    except InvalidSpecifier:
        raise BadInput(
            f"The Python that {project.files[0]} asks for is not a range of versions.",
            'Write it under [project], like requires-python = ">=3.11".',
        ) from None
    if not fits:
        raise BadInput(
            f"{project.files[0]} requires Python {project.python}, but the bundle would hold the "
            f"Python that runs this build, {version}.",
            "Install enclave-runner under a Python that fits and build with that, or widen "
            "requires-python.",
        )


def _read_list(path: Path) -> Project:
    files: list[Path] = []
    digest_inputs, locations, direct = [], [], []
    for inclusion, line, file in _lines(path, files):
        if links := _FIND_LINKS.fullmatch(line):
            beside = file.parent / links[2]  # uv also tries this before its working folder
            line = f"--find-links {beside.resolve().as_uri()}" if beside.exists() else line
        if _WHERE_FROM.match(line):
            locations.append(line)
        else:
            digest_inputs.append(inclusion + " ".join(line.split()))
            if not line.startswith("-") and (pin := parse_pin(line)):
                direct.append(pin)
    return Project(
        tuple(files),
        tuple(digest_inputs),
        tuple(direct),
        pins=tuple(pin for pin in direct if pin.hashes and pin.applies()),
        locations=tuple(locations),
    )


def _lines(path: Path, files: list[Path]) -> list[tuple[str, str, Path]]:
    """Each line with its file, after an `r ` or a `c ` for each inclusion that leads to it."""
    if path in files:
        return []
    if len(files) >= MAX_FILES:
        raise BadInput(f"{files[0]} includes more than {MAX_FILES} files.", "Merge some of them.")
    files.append(path)
    lines = []
    text = read_text(path, MAX_FILE_BYTES, "the requirements")
    for line in re.sub(r"(?m)(^|[ \t])#.*", "", text).replace("\\\n", " ").split("\n"):
        if include := _INCLUDE.fullmatch(line.strip()):
            name = include[2].strip("'\"")
            if "://" in name:
                raise BadInput(
                    f"{path} includes a file by URL, so a lock cannot tell when it changes.",
                    "Save that file beside the requirements and include it by name.",
                )
            kind = include[1].lstrip("-")[0]
            included = _lines((path.parent / name).resolve(), files)
            lines += [(f"{kind} {inclusion}", each, file) for inclusion, each, file in included]
        elif line.strip():
            lines.append(("", line.strip(), path))
    return lines


def _read_pyproject(path: Path, uv: Uv) -> Project:
    remedy = "Correct the file."
    document = shaped(load_toml(path, MAX_FILE_BYTES, "the requirements"), _Pyproject, path, remedy)
    metadata, tools = document.project, document.tool
    if metadata is None or "dependencies" in metadata.dynamic:
        raise BadInput(
            f"{path} does not list its dependencies under [project].",
            'Write `dependencies = ["..."]` there, or point `requirements` at a requirements.txt.',
        )
    tables = shaped(tools.uv, _UvTables, path, remedy)
    chosen = {key: tools.uv[key] for key in _UV_CHOICES if key in tools.uv}
    digest_inputs = (*metadata.dependencies, msgspec.json.encode(chosen, order="sorted").decode())
    # These may remove a dependency, which a lock is then right to lack.
    changed = map(str, (*tables.override_dependencies, *tables.exclude_dependencies))
    removable = {pin.name for pin in map(parse_pin, changed) if pin}
    listed = [_placed(pin, tables) for pin in map(parse_pin, metadata.dependencies) if pin]
    direct = [pin for pin in listed if pin.address or pin.name not in removable]
    project = Project((path,), digest_inputs, tuple(direct), metadata.requires_python)
    if lock := _find_uv_lock(path.parent):
        # With UV_CONFIG_FILE, `uv lock` still reads the project's overrides, and `uv pip` does not.
        overrides = tuple(each for each in tables.override_dependencies if isinstance(each, str))
        explicit = [str(each.get("url")) for each in tables.index if each.get("explicit")]
        return _with_uv_lock(replace(project, overrides=overrides), lock, explicit, uv)
    chooses = tools.poetry.get("source") or tools.poetry.get("dependencies")
    if not (chooses or path.with_name(POETRY_LOCK).exists()):
        return project
    if tables.sources:
        raise BadInput(
            f"{path} has [tool.uv.sources], but Poetry's settings or lock choose packages too.",
            "Run `uv lock` to build from uv's alone, or remove one tool's settings.",
        )
    return with_poetry(project, metadata.dependencies, tools.poetry)


def _placed(pin: Pin, tables: _UvTables) -> Pin:
    """`pin` with the path that `[tool.uv.sources]` gives it here, if any."""
    for name, given in tables.sources.items():
        for source in given if isinstance(given, list) else [given]:
            marked = Pin(canonicalize_name(name), marker=str(source.get("marker", "")))
            if marked.name == pin.name and "path" in source and marked.applies():
                return replace(pin, address=str(source["path"]))
    return pin


def _find_uv_lock(folder: Path) -> Path | None:
    """The project's own lock, or that of the workspace of which it is a member."""
    if (folder / _UV_LOCK).exists():
        return folder / _UV_LOCK
    for root in folder.parents:
        if os.path.isfile(root / _UV_LOCK):
            sources = [
                package.source for package in read_own_lock(root / _UV_LOCK, _UvLock).package
            ]
            member = str(folder.relative_to(root))
            if any(member in (each.get("editable"), each.get("virtual")) for each in sources):
                return root / _UV_LOCK
    return None


def _with_uv_lock(project: Project, path: Path, explicit: list[str], uv: Uv) -> Project:
    """Add the lock's pins. The `explicit` indexes serve only the packages that name them."""
    packages = read_own_lock(path, _UvLock).package
    export = ["export", "--frozen", "--format=requirements.txt", "--no-default-groups"]
    export += ["--no-emit-project", "--no-header", "--no-annotate"]
    # uv refuses --frozen together with this variable. The resolver checks that the lock is current.
    environment = {name: value for name, value in uv.environment.items() if name != "UV_LOCKED"}
    exporter = replace(uv, environment=environment)
    listed = exporter.run(export, (), f"{path} cannot be read", relock(path))
    pins = [pin for pin in parse_output(listed, path) if pin.applies()]
    names = {pin.name for pin in pins}
    used = Counter(each.source.get("registry", "") for each in packages if each.name in names)
    # An index that only the locking machine's settings named is still where its packages are.
    # One with few packages is asked before one with many, which is likely a public one's mirror.
    known = {without_credentials(url).rstrip("/") for url in (*explicit, _public_index(uv))}
    others = [url for url, _ in reversed(used.most_common()) if url.rstrip("/") not in known]
    indexes = [index_option("--extra-index-url", url, path) for url in others if "://" in url]
    files = (*project.files, path)
    return replace(project, files=files, pins=tuple(pins), lock=path, indexes=tuple(indexes))


def _public_index(uv: Uv) -> str:
    """The one that uv takes when nothing is set, and for which the user may have set a mirror."""
    bare = {name: value for name, value in uv.environment.items() if not name.startswith("UV_")}
    words = ["pip", "compile", "-", "--no-config", "--no-cache", "--no-header", "--emit-index-url"]
    output = replace(uv, environment=bare).run(words, (), "uv does not work", "Install it again.")
    return output.split()[-1]
