"""`.enclaveignore`, which is written like `.gitignore`."""

from fnmatch import fnmatchcase
from pathlib import Path
from unicodedata import normalize

import msgspec

from attest.files import read_text

IGNORE_NAME = ".enclaveignore"
MAX_BYTES = 256 * 1024


class _Rule(msgspec.Struct, frozen=True):
    names: list[str]
    admits: bool
    folders_only: bool


class IgnoreRules:
    def __init__(self, text: str) -> None:
        # Composed, so that a pattern with accents matches however the file system spells them.
        lines = [line.strip() for line in normalize("NFC", text).split("\n")]
        self._rules = [_rule(line) for line in lines if line.strip("!/") and line[0] != "#"]

    @classmethod
    def of(cls, folder: Path) -> "IgnoreRules":
        path = folder / IGNORE_NAME
        return cls(read_text(path, MAX_BYTES, "the ignore list") if path.exists() else "")

    def ignores(self, relative: str, *, is_folder: bool) -> bool:
        names = normalize("NFC", relative).split("/")
        for rule in reversed(self._rules):
            if (is_folder or not rule.folders_only) and _matches(rule.names, names):
                return not rule.admits
        return False


def _rule(line: str) -> _Rule:
    pattern = line.removeprefix("!").rstrip("/")
    anchored = "/" in pattern
    names = [_fnmatch_pattern(name) for name in pattern.split("/") if name not in ("", ".")]
    if names[-1:] == ["**"]:
        names.append("*")  # what is in the folder, not the folder itself
    return _Rule(names if anchored else ["**", *names], line[0] == "!", line[-1] == "/")


def _fnmatch_pattern(name: str) -> str:
    first, *escaped = name.replace("[^", "[!").split("\\")
    return first + "".join(f"[{p[0]}]{p[1:]}" if p[:1] in ("*", "?", "[") else p for p in escaped)


def _matches(patterns: list[str], names: list[str]) -> bool:
    reached = {0}  # how many names the patterns so far can have consumed
    for pattern in patterns:
        if pattern == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], pattern)}
        if not reached:
            return False
    return len(names) in reached
