"""Keeps the files that the runner and the next build rely on out of the agent's reach.

In a folder that it can write to, an agent could forge a report, or leave a link that makes the
runner overwrite a file of the host or hand it one as a secret, or leave code for it to run.
"""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from attest.errors import BadInput
from enclave.bundle.stage import stage
from enclave.config import Folder

_MAX_LINKS = 40
_OUR_PACKAGES = frozenset(("enclave", "attest", "sim"))
_OUR_PARENT = str(Path(__file__).parents[2])  # an editable install may keep it off sys.path

Paths = Mapping[str, Path]


def check_beside_bundle(bundle: Path, mounts: Paths, own: Paths) -> None:
    """Refuse a run whose agent could write to `own`: the runner's files, by their option."""
    if any(passes_through(path, folder) for path in own.values() for folder in mounts.values()):
        with stage(bundle) as staged:  # only it says which folders are writable
            require_outside(own, _writable(staged.config.files, mounts))


def check_beside_manifest(path: Path, mounts: Paths, own: Paths) -> None:
    """The same for a manifest, whose agent must not be able to write to its sources either."""
    from enclave.manifest import load_manifest

    try:
        manifest = load_manifest(path)
    except BadInput:  # the run will say so, in a report that must still go to a safe place
        require_outside(own, mounts)
        return
    writable = _writable(manifest.files, {**manifest.host_folders, **mounts})
    require_outside(own, writable)
    sources = [manifest.folder, *manifest.measured_folders.values()]
    inputs = [*sources, *manifest.ca_files, *filter(None, [manifest.requirements])]
    left_out = [each.resolve() for each in manifest.host_folders.values()]
    for target, folder in writable.items():
        real = folder.resolve()
        is_built = any(real.is_relative_to(each.resolve()) for each in sources)
        if any(passes_through(each / "any", folder) for each in (path, *inputs)) or (
            is_built and not any(map(real.is_relative_to, left_out))
        ):
            raise BadInput(
                f"What the agent writes to {target}, in {folder}, would enter its next build.",
                "Choose a folder apart from its sources, or name it as `from` in the manifest.",
            )


def _writable(declared: tuple[Folder, ...], mounts: Paths) -> Paths:
    targets = {folder.path for folder in declared if folder.mode == "write" and not folder.sealed}
    return {path: folder for path, folder in mounts.items() if os.path.normpath(path) in targets}


def require_outside(own: Paths, writable: Paths) -> None:
    """Refuse any path in `own` that is looked up through one of the `writable` folders."""
    for option, path in own.items():
        for target, folder in writable.items():
            if passes_through(path, folder):
                raise BadInput(
                    f"{option} {path} is in {folder}, which the agent can write to as {target}.",
                    "Choose a path outside it.",
                )


def passes_through(path: Path, folder: Path) -> bool:
    """Whether any name on the way to `path`, through links too, is looked up inside `folder`."""
    return os.path.realpath(folder) in _places_searched(os.fspath(path))


def holds_our_code(folder: Path) -> bool:
    """Whether a file made in `folder` could be imported or run by the runner, or by a later one.

    The runner imports some modules only when it needs them, so it could even be by this one.
    """
    real = os.path.realpath(folder)
    modules = [os.path.abspath(each) for each in (*sys.path, _OUR_PARENT)]
    programs = [os.path.dirname(sys.executable), *map(os.path.abspath, os.get_exec_path())]
    if real in _ways_into(frozenset((*modules, *programs))):
        return True
    for root in set(map(_real, modules)):
        if real.startswith(f"{root}/"):
            name = real.removeprefix(f"{root}/").partition("/")[0]
            if root.endswith("-packages") or name in _OUR_PACKAGES | sys.stdlib_module_names:
                return True
    return False


_real = functools.cache(os.path.realpath)


@functools.cache  # every launch asks
def _ways_into(folders: frozenset[str]) -> frozenset[str]:
    return frozenset(place for folder in folders for place in _places_searched(f"{folder}/any"))


def _places_searched(path: str) -> Iterator[str]:
    here, links = "/", 0
    names = (path if os.path.isabs(path) else f"{os.getcwd()}/{path}").split("/")
    while names:
        name = names.pop(0)
        if name == "..":
            here = os.path.dirname(here)
        elif name not in ("", "."):
            yield here
            below = os.path.join(here, name)
            if links < _MAX_LINKS and os.path.islink(below):
                links += 1
                names[:0] = os.path.join(here, os.readlink(below)).split("/")
                here = "/"
            else:
                here = below
