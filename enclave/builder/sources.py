"""Chooses which of the owner's files enter a bundle. The host can read all that does."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from attest.errors import BadInput
from enclave.builder import recognition
from enclave.builder.ignore import GIT_IGNORE_NAME, IGNORE_NAME, IgnoreLists
from enclave.builder.recognition import Finding
from enclave.builder.selection import Selection
from enclave.bundle.index import MAX_DEPTH, MAX_ENTRIES


class Sources:
    """Walks the agent's folder or, if `measured`, a folder that the manifest names."""

    def __init__(self, folder: Path, selection: Selection, *, measured: bool = False) -> None:
        self._root = folder.resolve()
        self._selection = selection
        self._count = 0
        top = selection.folder if self._root.is_relative_to(selection.folder) else self._root
        self._own_lists = IgnoreLists(IGNORE_NAME, top)
        self._git_lists = None if measured else IgnoreLists.of_git(self._root)
        # Folders that git ignores, entered because a `!` line names a path inside.
        self._opened: set[Path] = set()

    def __iter__(self) -> Iterator[tuple[str, Path | None]]:
        """Each file's relative path and real path. A folder has None for the second."""
        try:
            self._require_shareable_root()
            yield from self._walk((self._root,), "")
        except OSError as error:
            raise BadInput(
                f"Cannot read {error.filename}: {error.strerror}.",
                f"Make it readable, or list it in {IGNORE_NAME}.",
            ) from None

    def _require_shareable_root(self) -> None:
        found = recognition.by_members(self._root)
        if found and found.confidential:
            raise BadInput(
                f"{self._root} cannot enter a bundle: {found.reason}.",
                "Keep the agent's files in a folder of their own.",
            )
        for folder in (self._root, *self._root.parents):
            found = self._selection.by_history(folder)
            if found and found.confidential:
                raise BadInput(
                    f"{folder} cannot enter a bundle, which the host can read: {found.reason}.",
                    'Give it to the agent with mode = "read" and sealed = true. If it is not '
                    "confidential, remove any sealed copy beside it, and build with "
                    f"--forget {shlex.quote(str(folder))}.",
                )

    def _walk(self, ancestors: tuple[Path, ...], above: str) -> Iterator[tuple[str, Path | None]]:
        for name in sorted(os.listdir(ancestors[-1])):
            relative, source = above + name, ancestors[-1] / name
            self._count += 1
            if self._count > MAX_ENTRIES or len(ancestors) > MAX_DEPTH:
                raise BadInput(
                    f"{self._root} has more than {MAX_ENTRIES:,} files or {MAX_DEPTH} levels.",
                    f"List what the agent does not need in {IGNORE_NAME}.",
                )
            seen = self._root / relative  # differs from `source` below a link
            if (seen != source and self._is_listed(seen)) or not self._admits(source):
                continue
            real = self._follow(source, ancestors) if source.is_symlink() else source
            if real and real.is_dir():
                # Git keeps no empty folder, so a clone would not have it.
                if inside := list(self._walk((*ancestors, real), f"{relative}/")):
                    yield relative, None
                    yield from inside
            elif real:
                yield relative, real

    def _admits(self, path: Path) -> bool:
        """Rules that a clone can apply too come first, so that the lock must list few files."""
        selection = self._selection
        if path in selection.withheld:
            selection.leave_out(path, selection.withheld[path], warn=False)
            return False
        named = recognition.by_name(path.name)
        if named is not recognition.CLUTTER and self._is_listed(path):
            return False
        found = named or _recognised(path)
        if found is None and path in selection.presumed:
            found = Finding(selection.presumed[path])
        is_asked_for = self._own_lists.ignores(path, is_folder=path.is_dir()) is False
        if found and (found.confidential or found.clutter or not is_asked_for):
            is_surprise = self._git_lists is None or path in selection.presumed
            warn = found.confidential or (is_surprise and not found.clutter)
            selection.leave_out(path, found.reason, warn=warn)
            return False
        known = None if path.is_symlink() else selection.by_history(path)
        if known and (known.confidential or not found):
            selection.leave_out(path, known.reason, warn=not known.clutter, for_the_lock=True)
            return False
        return True

    def _is_listed(self, path: Path) -> bool:
        is_folder = path.is_dir()
        ignored = self._own_lists.ignores(path, is_folder=is_folder)
        reason = f"{IGNORE_NAME} lists it"
        if ignored is None and self._git_lists and not self._is_in_npm_packages(path):
            reason = f"{GIT_IGNORE_NAME} lists it"
            ignored = path.parent in self._opened
            ignored = ignored or self._git_lists.ignores(path, is_folder=is_folder)
            if ignored and is_folder and self._own_lists.admits_below(path):
                self._opened.add(path)
                return False
        if ignored:
            self._selection.leave_out(path, reason, warn=False)
        return bool(ignored)

    def _is_in_npm_packages(self, path: Path) -> bool:
        """A `dist/` or `lib/` in .gitignore is about the project, and would gut its packages."""
        return any(
            folder.name == "node_modules"
            and self._own_lists.ignores(folder, is_folder=True) is False
            for folder in path.parents
        )

    def _follow(self, link: Path, ancestors: tuple[Path, ...]) -> Path | None:
        """A link is copied as what it points to, if that would enter the bundle anyway."""
        real = Path(os.path.realpath(link))
        if not real.is_relative_to(self._root):
            fault = "it is a link out of the folder"
        elif not real.exists() or any(folder.is_relative_to(real) for folder in ancestors):
            fault = "it is a broken or circular link"
        else:
            inner = real.relative_to(self._root)
            steps = [*reversed(inner.parents[:-1]), inner]
            if all(self._admits(self._root / step) for step in steps):
                return real
            fault = "it is a link to something that is left out"
        self._selection.leave_out(link, fault, warn=True)
        return None


def _recognised(path: Path) -> Finding | None:
    if path.is_symlink():
        return None  # its target is judged, once it is known to be in the folder
    if path.is_dir():
        return recognition.by_members(path)
    if path.is_file():
        return recognition.by_content(path)
    return Finding("it is a socket, a pipe or a device", confidential=True)
