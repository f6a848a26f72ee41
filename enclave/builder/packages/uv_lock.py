"""`uv.lock`. uv itself says which of its packages the project needs."""

import os
from collections import Counter
from pathlib import Path

import msgspec
from msgspec.structs import replace

from enclave.builder.packages.pins import parse_output
from enclave.builder.packages.project import Project, index_option, read_own_lock, relock
from enclave.builder.packages.uv import Uv, without_credentials

NAME = "uv.lock"


class _Package(msgspec.Struct):
    name: str
    source: dict[str, str] = {}


class _Lock(msgspec.Struct):
    version: int
    package: list[_Package] = []


def find_uv_lock(folder: Path) -> Path | None:
    """The project's own lock, or that of the workspace of which it is a member."""
    if (folder / NAME).exists():
        return folder / NAME
    for root in folder.parents:
        if os.path.isfile(root / NAME):
            sources = [package.source for package in read_own_lock(root / NAME, _Lock).package]
            member = str(folder.relative_to(root))
            if any(member in (each.get("editable"), each.get("virtual")) for each in sources):
                return root / NAME
    return None


def with_uv_lock(project: Project, path: Path, explicit: list[str], uv: Uv) -> Project:
    """Add the lock's pins. The `explicit` indexes serve only the packages that name them."""
    packages = read_own_lock(path, _Lock).package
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
