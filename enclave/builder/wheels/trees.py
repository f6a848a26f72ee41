"""Copies of a package's source, the same for the same files wherever and whenever they are made."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from attest.base.files import sha256_of
from enclave.builder.packages.pyproject import PYPROJECT
from enclave.builder.recognition import by_content
from enclave.builder.selection import Selection
from enclave.builder.sources import Sources
from enclave.builder.wheels.jailed import EPOCH

# Backends fail without these, which an owner may well keep out of the bundle.
_DESCRIPTIONS = ("README*", "LICEN[CS]E*")
_CACHE_TAG = "CACHEDIR.TAG"
_GIT_STATE = (".git", ".ok")  # the second is uv's mark on a finished checkout


class Tree(msgspec.Struct, frozen=True):
    """The files of the package in `folder`, by their relative paths. None is an empty file."""

    folder: Path
    files: Mapping[str, Path | None]

    def digest(self) -> str:
        facts = [(os.fsencode(name), _identity(file)) for name, file in sorted(self.files.items())]
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()

    def copy_to(self, copy: Path) -> Path:
        for name, file in sorted(self.files.items()):
            path = copy / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if file and file.is_symlink():
                path.symlink_to(os.readlink(file))  # only the jail ever follows it
                continue
            if file:
                shutil.copyfile(file, path)
            path.touch()
            path.chmod(0o755 if file and _is_program(file) else 0o644)
            os.utime(path, (EPOCH, EPOCH))
        return copy


def is_fetched(folder: Path) -> bool:
    """Whether it lies in a cache, such as uv's, and so is none of the owner's folders."""
    return any(os.path.isfile(above / _CACHE_TAG) for above in folder.parents)


def fetched_tree(folder: Path) -> Tree:
    """All that uv has unpacked or checked out."""
    return Tree(folder, {str(path.relative_to(folder)): path for path in _files_below(folder)})


def local_tree(folder: Path, selection: Selection, requirements: tuple[Path, ...]) -> Tree:
    """The owner's files that may enter a bundle, and those that describe the package."""
    described = (
        path.name for pattern in _DESCRIPTIONS for path in folder.glob(pattern) if path.is_file()
    )
    files: dict[str, Path | None] = dict.fromkeys(described)
    files |= {name: source for name, source in Sources(folder, selection) if source}
    for path in requirements:  # setup.py often reads them
        if path.is_relative_to(folder) and path.suffix in (".txt", ".in") and not by_content(path):
            files[str(path.relative_to(folder))] = path
    if (folder / PYPROJECT).is_file():
        files[PYPROJECT] = (folder / PYPROJECT).resolve()
    return Tree(folder, files)


def _files_below(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name not in _GIT_STATE:
            if path.is_symlink() or path.is_file():
                yield path
            elif path.is_dir():
                yield from _files_below(path)


def _identity(file: Path | None) -> object:
    if file is None:
        return None
    if file.is_symlink():
        return os.fsencode(os.readlink(file))
    return sha256_of(file), _is_program(file)


def _is_program(file: Path) -> bool:
    return bool(file.stat().st_mode & stat.S_IXUSR)
