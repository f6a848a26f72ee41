"""Matches the host's folders to the ones that a bundle declares. It can add none."""

import os
from collections.abc import Mapping
from pathlib import Path

from attest.errors import BadInput
from enclave.base.home import private_folders, state_folder
from enclave.config import BundleConfig
from enclave.jail.spec import Mount
from enclave.run.paths import holds_our_code, passes_through, require_outside


def host_mounts(
    config: BundleConfig, sources: Mapping[str, Path], home: Path, bundle: Path
) -> list[Mount]:
    """The jail's mounts for `sources`: one for each folder that the bundle needs, and no more."""
    declared = {folder.path: folder.mode for folder in config.files if folder.mode != "measured"}
    if unknown := sorted(sources.keys() - declared.keys()):
        raise BadInput(
            f"The bundle has no read or write folder at {', '.join(unknown)}.",
            f"It has: {', '.join(declared) or 'none'}. To add one, edit the manifest and rebuild.",
        )
    if missing := sorted(declared.keys() - sources.keys()):
        raise BadInput(
            f"The bundle needs a host folder for {', '.join(missing)}.",
            f"Add {' '.join(f'--mount {path}=DIR' for path in missing)}.",
        )
    for folder in config.sealed:  # these are sent to the guest, and never mounted
        del declared[folder.path]
    # The next run would take its network rules, limits and folders' modes from a forgery.
    writable = {path: sources[path] for path, mode in declared.items() if mode == "write"}
    require_outside({"The bundle": bundle}, writable)
    return [
        _mount(Path(sources[path]).absolute(), path, mode == "write", home)
        for path, mode in declared.items()
    ]


def _mount(source: Path, target: str, writable: bool, home: Path) -> Mount:
    real = Path(os.path.realpath(source))
    # Measured copies stay in ENCLAVE_HOME, even for a runner with a home of its own.
    own = {*private_folders(home), *private_folders(state_folder())}
    for named in own:
        private = named.resolve()
        overlaps = private.is_relative_to(real) or real.is_relative_to(private)
        if overlaps or (writable and named != private and passes_through(named, real)):
            raise BadInput(
                f"{source} overlaps {private}, the runner's own folder.",
                f"Give {target} a folder of its own.",
            )
    if writable and holds_our_code(real):
        raise BadInput(
            f"The agent could write to {source}, where the runner looks for its own code.",
            f"Give {target} a folder of its own, which holds no entry of PATH or of sys.path.",
        )
    try:
        # Not through a link, which the jail is about to refuse.
        if writable and os.path.realpath(source) == os.path.normpath(source):
            source.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"Cannot create {source} for {target}: {error.strerror}.", "Choose another folder."
        ) from None
    if source.exists() and not source.is_dir():
        raise BadInput(f"{source} is not a folder.", f"Give {target} a folder.")
    return Mount(source, target, writable=writable)
