"""`.gitignore` and `.enclaveignore`. pathspec translates each line; the walk is git's.

Only files that a clone has are read, so no user's global excludes and no `.git/info/exclude`:
whoever rebuilds a bundle must get the same one.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from attest.base.files import read_text
from attest.errors import BadInput

IGNORE_NAME = ".enclaveignore"
GIT_IGNORE_NAME = ".gitignore"
MAX_BYTES = 256 * 1024
MAX_WILDCARDS = 8  # in one line: each multiplies the time that a failing match can take


class _Rule(NamedTuple):
    pattern: str
    matches: Callable[[str], object]
    ignores: bool
    folders_only: bool


class IgnoreLists:
    """The lists of one name in `top` and the folders below it."""

    def __init__(self, name: str, top: Path) -> None:
        self._name, self._top = name, top
        # For each folder, the lists that apply in it, nearest first, and where each one lies.
        self._lists: dict[Path, list[tuple[str, list[_Rule]]]] = {}

    @classmethod
    def of_git(cls, folder: Path) -> "IgnoreLists":
        """Those of the repository that holds `folder`, or with none, those from `folder` down."""
        ancestors = [folder, *folder.parents]
        top = next((each for each in ancestors if os.path.lexists(each / ".git")), folder)
        lists = cls(GIT_IGNORE_NAME, top)
        # A build is asked for even in a folder that git ignores as a whole, as with `*`.
        for step in reversed(ancestors[: ancestors.index(top)]):
            while (found := lists._deciding(step, is_folder=True)) and found[1].ignores:
                found[0].remove(found[1])
        return lists

    def ignores(self, path: Path, *, is_folder: bool) -> bool | None:
        """False if a `!` line admits `path` itself, and None if no line is about it."""
        found = self._deciding(path, is_folder=is_folder)
        return found[1].ignores if found else None

    def admits_below(self, folder: Path) -> bool:
        """Whether a `!` line spells out a path inside `folder`."""
        return any(
            not rule.ignores and rule.pattern.lstrip("/").startswith(f"{_below(base, folder)}/")
            for base, rules in self._applying(folder.parent)
            for rule in rules
        )

    def _deciding(self, path: Path, *, is_folder: bool) -> tuple[list[_Rule], _Rule] | None:
        for base, rules in self._applying(path.parent):
            relative = _below(base, path)
            for rule in reversed(rules):
                if (is_folder or not rule.folders_only) and rule.matches(relative):
                    return rules, rule
        return None

    def _applying(self, folder: Path) -> list[tuple[str, list[_Rule]]]:
        if folder not in self._lists:
            above = [] if folder in (self._top, folder.parent) else self._applying(folder.parent)
            file = folder / self._name
            own = [(str(folder), _read_rules(file))] if file.is_file() else []
            self._lists[folder] = own + above
        return self._lists[folder]


def _below(base: str, path: Path) -> str:
    # Composed, so that a pattern with accents matches however the file system spells them.
    return normalize("NFC", str(path).removeprefix(base).lstrip("/"))


def _read_rules(path: Path) -> list[_Rule]:
    rules = []
    text = normalize("NFC", read_text(path, MAX_BYTES, "the ignore list"))
    for number, line in enumerate(text.split("\n"), 1):
        if (rule := _rule(line.lstrip())) is None:
            continue
        if len(re.findall(r"\*+", line)) > MAX_WILDCARDS:
            cause = f"{path}: line {number} has more than {MAX_WILDCARDS} wildcards."
            raise BadInput(cause, "Simplify it.")
        rules.append(rule)
    return rules


def _rule(line: str) -> _Rule | None:
    line = re.sub(r"\A(!?)\./", r"\1/", line if line.endswith("\\ ") else line.rstrip())
    try:
        source, ignores = GitIgnoreSpecPattern.pattern_to_regex(line.rstrip("/"))
        if source is None:
            return None
        regex = re.compile(source, re.DOTALL)
    except (ValueError, re.error):  # git also passes over a line that is no pattern
        return None
    # Through its one group, pathspec's expression also matches what is inside a matching folder.
    # A walk judges each name for itself, as git does.
    matches = regex.fullmatch if regex.groupindex else regex.search
    return _Rule(line.removeprefix("!"), matches, bool(ignores), line.endswith("/"))
