"""Reads a requirements file, a pyproject.toml or a pylock.toml, for what decides the result."""

import os
import re
from pathlib import Path

import msgspec
from msgspec.structs import replace

from attest.base.files import read_text
from attest.errors import BadInput
from enclave.builder.packages.pins import Target, parse_pin
from enclave.builder.packages.poetry import POETRY_LOCK, with_poetry
from enclave.builder.packages.project import Project
from enclave.builder.packages.pylock import PYLOCK, is_pylock, with_pylock
from enclave.builder.packages.pyproject import MAX_FILE_BYTES, PYPROJECT, Pyproject, require_known
from enclave.builder.packages.uv import Uv
from enclave.builder.packages.uv_project import UV_LOCK, sources_of, with_uv_lock

# The guest's one dependency, and the public CA roots. They are locked with the agent's packages.
ALWAYS = ("certifi", "cryptography>=42")
FOR_SEALING = "pyrage>=1.4"

MAX_FILES = 64

_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_WHERE_FROM = re.compile(r"-i|-f|--(index-url|extra-index-url|find-links|no-index|trusted-host)")
_FILE_KIND = re.compile(r"--(no|only)-binary")
_FIND_LINKS = re.compile(r"(-f|--find-links)[\s=]*(.+)")
_UV_CHOICES = ("sources", "constraint-dependencies", "override-dependencies")
_LIST_SUFFIXES = (".txt", ".in", ".pip", ".lock")
_THIS_PYTHON = Target()


def read_requirements(
    path: Path | None, uv: Uv, *, sealing: bool = False, target: Target = _THIS_PYTHON
) -> Project:
    """Read the file that the manifest names, and add what the guest needs."""
    chosen = (*(f"extra {name}" for name in target.extras), *(f"group {n}" for n in target.groups))
    own = (*ALWAYS, FOR_SEALING) if sealing else ALWAYS
    project = Project(target=target, digest_inputs=chosen, own=own)
    if path and path.name in (UV_LOCK, POETRY_LOCK):
        path = path.with_name(PYPROJECT)
    is_list = path is None or path.suffix != ".toml"
    if chosen and is_list:
        raise BadInput(
            "The manifest has `extras` or `groups`, which only a project defines.",
            "Point `requirements` at a pyproject.toml or a pylock.toml, or remove those keys.",
        )
    if path is None:
        return project
    if is_list:
        project = _read_list(project, path)
    else:
        project = (
            with_pylock(project, path) if is_pylock(path) else _read_pyproject(project, path, uv)
        )
    # Beside a mere list of requirements, only a `src` folder shows that it needs installing.
    if (not is_list or path.with_name("src").is_dir()) and (
        Pyproject(path.with_name(PYPROJECT)).is_installed
    ):
        return replace(project, itself=path.parent, digest_inputs=(*project.digest_inputs, "."))
    return project


def _read_list(project: Project, path: Path) -> Project:
    files: list[Path] = []
    digest_inputs, locations, direct = [], [], []
    for inclusion, line, file in _lines(path, files):
        if links := _FIND_LINKS.fullmatch(line):
            beside = file.parent / links[2]  # uv also tries this before its working folder
            line = f"--find-links {beside.resolve().as_uri()}" if beside.exists() else line
        if _WHERE_FROM.match(line) or _FILE_KIND.match(line):
            locations.append(line)
        if not _WHERE_FROM.match(line):
            digest_inputs.append(inclusion + " ".join(line.split()))
            if not line.startswith("-") and (pin := parse_pin(line)):
                direct.append(pin)
    return replace(
        project,
        files=tuple(files),
        digest_inputs=tuple(digest_inputs),
        direct=tuple(direct),
        inputs=(str(path),),
        pins=tuple(pin for pin in direct if pin.hashes and pin.applies(project.target)),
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
            kind, other = include[1].lstrip("-")[0], (path.parent / name).resolve()
            # An index would be asked for each line of it, as a package's name.
            if not (other.is_relative_to(files[0].parent) or other.suffix in _LIST_SUFFIXES):
                raise BadInput(
                    f"{path} includes {other}, which is outside its folder.",
                    "If that is a list of requirements, give it a name that ends in .txt.",
                )
            included = _lines(other, files)
            lines += [(f"{kind} {inclusion}", each, file) for inclusion, each, file in included]
        elif line.strip():
            lines.append(("", line.strip(), path))
    return lines


def _read_pyproject(project: Project, path: Path, uv: Uv) -> Project:
    pyproject, target = Pyproject(path), project.target
    root, is_dynamic = pyproject.workspace_root(), pyproject.has_dynamic_dependencies
    pylock = path.with_name(PYLOCK)
    describes = pyproject.has_metadata or pyproject.poetry or pyproject.uv.workspace
    if not (describes or is_dynamic or (pyproject.groups and target.groups)):
        if pylock.exists():
            return with_pylock(project, pylock)
        require_known(path, target, [], [])
        return project  # it holds only the settings of other tools

    project = _with_dependencies(project, pyproject, root)
    has_uv_lock = (root.folder / UV_LOCK).exists()
    chooses = any(pyproject.poetry.get(key) for key in ("source", "dependencies", "group"))
    if not has_uv_lock and (chooses or path.with_name(POETRY_LOCK).exists()):
        if pyproject.uv.sources:
            raise BadInput(
                f"{path} has [tool.uv.sources], but Poetry's settings or lock choose packages too.",
                "Run `uv lock` to build from uv's alone, or remove one tool's settings.",
            )
        return with_poetry(project, pyproject)
    unlisted = is_dynamic or "optional-dependencies" in pyproject.metadata.dynamic
    extras = list(target.extras if unlisted else pyproject.extras)
    require_known(path, target, extras, list(pyproject.groups))
    if has_uv_lock:
        return with_uv_lock(project, pyproject, root, uv)
    return with_pylock(project, pylock) if pylock.exists() else project


def _with_dependencies(project: Project, pyproject: Pyproject, root: Pyproject) -> Project:
    target, path = project.target, pyproject.path
    dependencies = pyproject.dependencies(target)
    digest_inputs = [*dependencies, _uv_choices(pyproject)]
    digest_inputs += [_uv_choices(root)] if root is not pyproject else []
    # These may remove a dependency, which a lock is then right to lack.
    changed = map(str, (*root.uv.override_dependencies, *root.uv.exclude_dependencies))
    removable = {pin.name for pin in map(parse_pin, changed) if pin}
    paths = {
        name: str(each.folder / str(source.get("path", "")))  # a member is no file to hash
        for each in (root, pyproject)
        for name, source in sources_of(each, target)
        if "path" in source or source.get("workspace")
    }
    pins = filter(None, map(parse_pin, dependencies))
    listed = [replace(pin, address=paths.get(pin.name, pin.address)) for pin in pins]

    words = [str(path), *(f"--extra={name}" for name in target.extras)]
    words += [f"--group={path}:{name}" for name in target.groups]
    members: list[Path] = []
    if not (pyproject.has_metadata or pyproject.has_dynamic_dependencies):
        words, members = words[1:], pyproject.members()  # a bare root stands for all of them
        digest_inputs += [os.path.relpath(member, pyproject.folder) for member in members]
    return replace(
        project,
        files=(path,),
        digest_inputs=(*project.digest_inputs, *digest_inputs),
        direct=tuple(pin for pin in listed if pin.address or pin.name not in removable),
        inputs=tuple(words),
        listed=tuple(
            ("" if Pyproject(member / PYPROJECT).is_virtual else "-e ") + member.as_uri()
            for member in members
        ),
    )


def _uv_choices(pyproject: Pyproject) -> str:
    table = pyproject.tools.get("uv", {})
    chosen = {key: table[key] for key in _UV_CHOICES if key in table}
    return msgspec.json.encode(chosen, order="sorted").decode()
