"""uv's sources and `uv.lock`."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from attest.base.documents import parse_toml
from attest.base.files import read_text
from enclave.builder.packages.pins import Pin, Target, local_path, parse_output, split_folders
from enclave.builder.packages.project import MAX_LOCK_BYTES, Project, index_option, relock, shaped
from enclave.builder.packages.pyproject import PYPROJECT, Pyproject
from enclave.builder.packages.uv import Uv, without_credentials
from enclave.builder.packages.uv_settings import own_cache

UV_LOCK = "uv.lock"
# Nearly all of a lock, and slow to parse. uv reads these itself.
_WHEEL_LINE = re.compile(r"(?m)^    \{ url = .* \},$")
_FOLDER_KINDS = ("editable", "directory", "virtual")


class _Package(msgspec.Struct):
    name: str
    source: dict[str, str] = {}


class _Lock(msgspec.Struct):
    version: int
    package: list[_Package] = []


def sources_of(pyproject: Pyproject, target: Target) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each entry of `[tool.uv.sources]` that holds for the target, with its package's name."""
    for name, given in pyproject.uv.sources.items():
        for source in given if isinstance(given, list) else [given]:
            pin = Pin(canonicalize_name(name), marker=str(source.get("marker", "")))
            conditions = (("extra", target.extras), ("group", target.groups))
            unmet = (
                canonicalize_name(str(source[k])) not in v for k, v in conditions if k in source
            )
            if pin.applies(target) and not any(unmet):
                yield pin.name, source


def chosen_indexes(folders: Iterable[Path], target: Target) -> dict[str, dict[str, Any]]:
    """The index that the projects in `folders`, or their workspaces, name for each package."""
    chosen: dict[str, dict[str, Any]] = {}
    for folder in folders:
        own = Pyproject(folder / PYPROJECT)
        projects = own, own.workspace_root()
        defined = {
            index.get("name"): index | {"url": _absolute(str(index.get("url")), each.folder)}
            for each in reversed(projects)
            for index in each.uv.index
        }
        for name, source in (pair for each in projects for pair in sources_of(each, target)):
            if "index" in source and (index := defined.get(source["index"])):
                chosen.setdefault(name, index)
    return chosen


def _absolute(url: str, folder: Path) -> str:
    path = local_path(url, folder)
    return path.as_uri() if path else url


def with_uv_lock(project: Project, pyproject: Pyproject, root: Pyproject, uv: Uv) -> Project:
    """Add the pins of the lock at `root`, which is the project or its workspace."""
    path, target = root.folder / UV_LOCK, project.target
    text = _WHEEL_LINE.sub("", read_text(path, MAX_LOCK_BYTES, "the lock"))
    packages = shaped(parse_toml(text.encode(), path), _Lock, path, relock(path)).package
    export = ["export", "--frozen", "--format=requirements.txt", "--no-default-groups"]
    export += ["--no-emit-project"] if pyproject.has_metadata else ["--all-packages"]
    export += ["--no-header", "--no-annotate", *(f"--extra={name}" for name in target.extras)]
    export += [f"--group={name}" for name in target.groups]
    # uv refuses --frozen together with this variable. The resolver checks that the lock is current.
    environment = {name: value for name, value in uv.environment.items() if name != "UV_LOCKED"}
    exporter = replace(uv, environment=environment)
    listed = exporter.run(export, (), f"{path} cannot be read", relock(path))
    listed, wanted = split_folders(listed, root.folder, target)
    pins = [pin for pin in parse_output(listed, path) if pin.applies(target)]
    pins = [replace(p, address=p.address and _absolute(p.address, root.folder)) for p in pins]
    local = {
        (root.folder / each.source[kind]).resolve(): (each.name, kind)
        for each in packages
        for kind in _FOLDER_KINDS
        if kind in each.source
    }
    virtual = tuple(folder for folder, (_, kind) in local.items() if kind == "virtual")
    folders = {local[folder][0]: folder for folder in wanted if folder in local}

    names = {pin.name for pin in pins}
    used = Counter(each.source.get("registry", "") for each in packages if each.name in names)
    # An index that only the locking machine's settings named is still where its packages are.
    # One with few packages is asked before one with many, which is likely a public one's mirror.
    projects = [pyproject, root, *(Pyproject(folder / PYPROJECT) for folder in folders.values())]
    explicit = [str(i.get("url")) for each in projects for i in each.uv.index if i.get("explicit")]
    known = {without_credentials(url).rstrip("/") for url in (*explicit, _public_index(uv))}
    others = [url for url, _ in reversed(used.most_common()) if url.rstrip("/") not in known]
    places = (os.path.relpath(folder, root.folder) for folder in folders.values())
    return replace(
        project,
        files=(*project.files, path),
        digest_inputs=(*project.digest_inputs, *places),
        pins=tuple(pins),
        lock=path,
        is_complete=True,
        folders=folders,
        virtual=virtual,
        # With UV_CONFIG_FILE, `uv lock` still reads these, and `uv pip` does not.
        overrides=tuple(each for each in root.uv.override_dependencies if isinstance(each, str)),
        indexes=tuple(index_option("--extra-index-url", u, path) for u in others if "://" in u),
    )


def _public_index(uv: Uv) -> str:
    """The one that uv takes when nothing is set, and for which the user may have set a mirror."""
    words = ["pip", "compile", "-", "--no-config", "--no-header", "--emit-index-url"]
    words.append(f"--cache-dir={own_cache()}")  # for what it learns of the interpreter
    return uv.without_settings().run(words, (), "uv does not work", "Install it again.").split()[-1]
