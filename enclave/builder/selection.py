"""Records which of the owner's files a build takes in, and why it leaves the others out."""

import filecmp
import os
import subprocess
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from attest.errors import BadInput
from enclave.base import private_paths
from enclave.base.home import cache_folder, state_folder
from enclave.base.private_paths import CONFIDENTIAL, REASONS
from enclave.builder.ignore import IGNORE_NAME
from enclave.builder.packages.lock import LOCK_NAME, read_lock
from enclave.builder.recognition import SEALED, Finding, by_content
from enclave.contract.sealed import SUFFIX
from enclave.manifest import Manifest

CODE_SUFFIXES = (".py", ".pyi")


class Selection:
    """The files of one build, each named by its path from the manifest's folder.

    `own` has the build's own files, each with the reason why it stays out. `locked` is what the
    lock leaves out.
    """

    def __init__(
        self, manifest: Manifest, own: Mapping[Path, str], locked: Collection[str]
    ) -> None:
        self.folder = manifest.folder
        self._name = partial(_name, folder=self.folder)
        withheld = {
            **own,
            manifest.path: "the build reads it",
            state_folder(): "it is ENCLAVE_HOME",
            cache_folder(): "it is the build's cache",
            **{host: f"it is mounted at {path}" for path, host in manifest.host_folders.items()},
        }
        # Real paths that stay out, whatever name leads to them.
        self.withheld = {path.resolve(): reason for path, reason in withheld.items()}
        # A build may come before the first `enclave seal`, when only its name gives a folder away.
        self.presumed = {
            self.folder / os.path.basename(each.path): f"it may be the plaintext of {each.path}"
            for each in manifest.files
            if each.sealed and str(manifest.host_folders.get(each.path, SUFFIX)).endswith(SUFFIX)
        }
        self.left_out: dict[str, str] = {}
        self.warnings: list[str] = []
        self.taken_in: set[Path] = set()
        self._measured = set(map(self._name, manifest.measured_folders.values()))
        self._locked = set(locked)
        self._unknown_to_a_clone: set[str] = set()
        self._remembered = private_paths.remembered()
        self._secrets_by_size: dict[int, list[Path]] = defaultdict(list)
        for path, kind in self._remembered.items():
            with suppress(OSError):
                if kind == "secret" and (size := path.stat().st_size):
                    self._secrets_by_size[size].append(path)

    def by_history(self, path: Path) -> Finding | None:
        """Judge a file or a folder by what our commands have done with it."""
        kinds = [self._remembered.get(path), private_paths.marked(path)]
        if kind := next((each for each in REASONS if each in kinds), None):
            return Finding(REASONS[kind], kind in CONFIDENTIAL, clutter=kind == "output")
        with suppress(OSError):
            beside = Path(f"{path}{SUFFIX}")
            if path.is_dir() and beside.is_file() and by_content(beside) is SEALED:
                return Finding(f"{beside.name} looks like its sealed form", confidential=True)
        for secret in self._secrets_by_size.get(path.stat().st_size, ()):
            with suppress(OSError):
                if filecmp.cmp(path, secret, shallow=False):
                    return Finding(f"it is a copy of the secret in {secret}", confidential=True)
        if self._locked and self._name(path) in self._locked:
            return Finding(f"{LOCK_NAME} lists it", confidential=True)
        return None

    def leave_out(self, path: Path, reason: str, *, warn: bool, for_the_lock: bool = False) -> None:
        name = self._name(path)
        if warn and name not in self.left_out:
            self.warnings.append(f"Left out {path}: {reason}.")
        self.left_out.setdefault(name, reason)
        if for_the_lock:
            self._unknown_to_a_clone.add(name)

    def listing(self) -> tuple[dict[str, str], tuple[str, ...]]:
        """What was left out and why, and each file other than code that was taken in."""
        others = {self._name(path) for path in self.taken_in if path.suffix not in CODE_SUFFIXES}
        # What /app lacks may yet be in the bundle, through a measured folder.
        names = sorted(self.left_out.keys() - self._measured - others)
        return {name: self.left_out[name] for name in names}, tuple(sorted(others))

    def for_the_lock(self, *, locked: bool) -> tuple[str, ...]:
        """What a clone must be told to leave out, since it lacks this machine's records."""
        new = self._unknown_to_a_clone - self._locked
        if locked and (name := next(filter(self._is_tracked, sorted(new)), None)):
            raise BadInput(
                f"{name} stays out: {self.left_out[name]}. But git tracks it and {LOCK_NAME} does "
                "not list it, so a clone would build it in.",
                f"List it in {IGNORE_NAME}, or build without --locked to update the lock.",
            )
        # A name that is not in this folder is dropped only when the lock has to change anyway.
        return tuple(sorted(self._unknown_to_a_clone if new and not locked else self._locked))

    def _is_tracked(self, name: str) -> bool:
        git = ["git", "-C", str(self.folder), "-c", "core.fsmonitor=false", "--literal-pathspecs"]
        try:
            return bool(subprocess.run([*git, "ls-files", "--", name], capture_output=True).stdout)
        except FileNotFoundError:  # with no git there is no clone
            return False


def forget(manifest: Manifest, paths: Collection[Path]) -> None:
    """Let builds take in `paths` again, whatever our commands once did with them."""
    for path in paths:
        if not path.exists():
            raise BadInput(f"There is nothing at {path} to forget.", "Check the path.")
        private_paths.forget(path)
    names = {_name(path.resolve(), manifest.folder) for path in paths}
    lock = read_lock(manifest.folder / LOCK_NAME)
    if lock and not names.isdisjoint(lock.left_out):
        rest = tuple(name for name in lock.left_out if name not in names)
        replace(lock, left_out=rest).write(manifest.folder / LOCK_NAME)


def _name(path: Path, folder: Path) -> str:
    return os.fsencode(os.path.relpath(path, folder)).decode(errors="backslashreplace")
