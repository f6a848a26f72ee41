"""`pylock.toml`, the standard lock, whose files are fetched from the addresses that it gives."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from msgspec.structs import replace

from attest.base.documents import load_toml
from attest.errors import BadInput
from enclave.builder.packages.pins import Pin, Target, checked_hashes
from enclave.builder.packages.project import MAX_LOCK_BYTES, Project, relock
from enclave.builder.packages.pyproject import require_known
from enclave.builder.packages.uv import without_credentials

if TYPE_CHECKING:
    from packaging.tags import Tag

PYLOCK = "pylock.toml"
_ALGORITHMS = ("sha256", "sha384", "sha512", "md5")


def is_pylock(path: Path) -> bool:
    """Whether it has one of the names that the standard gives such a lock."""
    return bool(re.fullmatch(r"pylock\.([^.]+\.)?toml", path.name))


def pylock_python(path: Path) -> str:
    """Its `requires-python`."""
    return str(load_toml(path, MAX_LOCK_BYTES, "the lock").get("requires-python", ""))


def with_pylock(project: Project, path: Path) -> Project:
    """Add a pin for each package that the lock selects for the project's target."""
    from packaging import pylock

    target = project.target
    try:
        lock = pylock.Pylock.from_dict(load_toml(path, MAX_LOCK_BYTES, "the lock"))
        extras, groups = [*(lock.extras or ())], [*(lock.dependency_groups or ())]
        groups += lock.default_groups or ()
        if (
            not project.files
        ):  # otherwise the project defines them, and the lock is checked for them
            require_known(path, target, [*extras], groups)
        selected = lock.select(
            environment=cast(Any, target.environment()),
            tags=_tags(target),
            extras=[name for name in target.extras if name in extras],
            dependency_groups=[
                *(lock.default_groups or ()),
                *(name for name in target.groups if name in groups),
            ],
        )
        pins, folders = [], {}
        for package, source in selected:
            if isinstance(source, pylock.PackageDirectory):
                folders[str(package.name)] = path.parent / source.path / (source.subdirectory or "")
            else:
                pins.append(_pin(package.name, source, path))
    except (pylock.PylockValidationError, pylock.PylockSelectError) as error:
        cause = without_credentials(str(error))
        raise BadInput(f"{path} cannot be used: {cause}.", relock(path)) from None
    return replace(
        project,
        files=(*project.files, path),
        digest_inputs=(*project.digest_inputs, *(pin.name for pin in pins), *folders),
        pins=tuple(pins),
        lock=path,
        is_complete=True,
        folders={name: folder.resolve() for name, folder in folders.items()},
        constraints=tuple(f"{pin.name} @ {pin.address}" for pin in pins if not pin.commit),
    )


def _pin(name: str, source: Any, lock: Path) -> Pin:
    address = (lock.parent / source.path).resolve().as_uri() if source.path else source.url
    hashes: tuple[str, ...] = ()
    if commit := getattr(source, "commit_id", None):
        address = f"{source.type}+{address}@{commit}"
    else:
        known = (f"{kind}:{source.hashes[kind]}" for kind in _ALGORITHMS if kind in source.hashes)
        hashes = checked_hashes(known, f"{name} in {lock}")
    if folder := getattr(source, "subdirectory", None):
        address += f"#subdirectory={quote(folder)}"
    pin = Pin(name, None, address, hashes)
    if not (pin.hashes or pin.commit) or not re.fullmatch(r"[a-z]\S*", address):
        raise BadInput(
            f"{lock} does not give {name} a URL with a SHA-2 hash or a whole Git commit.",
            relock(lock),
        )
    return pin


def _tags(target: Target) -> "list[Tag]":
    """The kinds of wheel that suit the target's Python on this machine, the best first."""
    from packaging import tags

    version = [int(number) for number in target.python.split(".")[:2]]
    name = f"cp{version[0]}{version[1]}"
    return [*tags.cpython_tags(version, [name]), *tags.compatible_tags(version, name)]
