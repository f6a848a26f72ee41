"""Keeps the files that the runner and the next build rely on out of the agent's reach.

In a folder that it can write to, an agent could forge a report, or leave a link that makes the
runner overwrite a file of the host, or hand it one as a secret.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from attest.errors import BadInput
from enclave.bundle.stage import stage
from enclave.config import Folder

__all__ = ["check_beside_bundle", "check_beside_manifest"]

_MAX_LINKS = 40

Paths = Mapping[str, Path]


def check_beside_bundle(bundle: Path, mounts: Paths, own: Paths) -> None:
    """`own` has the runner's files, by the option that named each."""
    if any(_passes_through(path, folder) for path in own.values() for folder in mounts.values()):
        with stage(bundle) as staged:  # only it says which folders are writable
            _require_outside(own, _writable(staged.config.files, mounts))


def check_beside_manifest(path: Path, mounts: Paths, own: Paths) -> None:
    """The manifest's own folders were checked against its sources. `mounts` may replace them."""
    from enclave.manifest import load_manifest

    try:
        manifest = load_manifest(path)
    except BadInput:  # the run will say so, in a report that must still go to a safe place
        _require_outside(own, mounts)
        return
    writable = _writable(manifest.files, {**manifest.host_folders, **mounts})
    _require_outside(own, writable)
    sources = [manifest.folder, *manifest.measured_folders.values()]
    inputs = [*sources, *manifest.ca_files, *filter(None, [manifest.requirements])]
    left_out = [each.resolve() for each in manifest.host_folders.values()]
    for target, folder in writable.items():
        real = folder.resolve()
        is_built = any(real.is_relative_to(each.resolve()) for each in sources)
        if any(each.resolve().is_relative_to(real) for each in inputs) or (
            is_built and not any(map(real.is_relative_to, left_out))
        ):
            raise BadInput(
                f"What the agent writes to {target}, in {folder}, would enter its next build.",
                "Choose a folder apart from its sources, or name it as `from` in the manifest.",
            )


def _writable(declared: tuple[Folder, ...], mounts: Paths) -> Paths:
    targets = {folder.path for folder in declared if folder.mode == "write"}
    return {path: folder for path, folder in mounts.items() if os.path.normpath(path) in targets}


def _require_outside(own: Paths, writable: Paths) -> None:
    for option, path in own.items():
        for target, folder in writable.items():
            if _passes_through(path, folder):
                raise BadInput(
                    f"{option} {path} is in {folder}, which the agent can write to as {target}.",
                    "Choose a path outside it.",
                )


def _passes_through(path: Path, folder: Path) -> bool:
    """Whether any name on the way to `path`, through links too, is looked up inside `folder`."""
    real = os.path.realpath(folder)
    return any(place.is_relative_to(real) for place in _places_searched(path))


def _places_searched(path: Path) -> Iterator[Path]:
    here, names, links = Path("/"), list(path.absolute().parts[1:]), 0
    while names:
        name = names.pop(0)
        if name == "..":
            here = here.parent
            continue
        yield here
        if links < _MAX_LINKS and os.path.islink(here / name):
            links += 1
            names[:0] = (here / os.readlink(here / name)).parts[1:]
            here = Path("/")
        else:
            here /= name
