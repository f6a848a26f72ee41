"""Collecting mistakes, each with its place and the likely fix."""

import re
from collections.abc import Iterable
from pathlib import Path

from attest.errors import BadInput

MAX_FAULTS_SHOWN = 50

_Faults = dict[str, list[str]]  # by key


def shown(value: object) -> str:
    """A user's value, made short and inert enough for a message."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "This number"  # Python refuses to print the largest ones
    written = repr(value)
    return written if len(written) <= 80 else f"{written[:77]}..."


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """Suggest the closest known word. If none is close, say `otherwise` or list them all."""
    import difflib

    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower()[:80], names, n=1):
        return f"Did you mean `{names[close[0]]}`?"
    return otherwise or f"Use one of: {', '.join(names.values())}."


class Place:
    """A position in a file, at which faults are noted. `place / "key" / 0` is one further in."""

    def __init__(self, source: Path | str, key: str = "", faults: _Faults | None = None) -> None:
        self.source = source
        self.key = key
        self._faults = {} if faults is None else faults

    def __truediv__(self, step: str | int) -> "Place":
        if isinstance(step, int):
            key = f"{self.key}#{step + 1}"
        else:
            name = step if re.fullmatch(r"[\w-]{1,80}", step) else shown(step)
            key = f"{self.key}.{name}" if self.key else name
        return Place(self.source, key, self._faults)

    def fault(self, cause: str, remedy: str = "") -> None:
        line = f"{self.source}: {self.key}: {cause} {remedy}".rstrip()
        self._faults.setdefault(self.key, []).append(line)

    @property
    def faulty(self) -> bool:
        """Tells a value that was wrong from one that was left out: both read as None."""
        return self.key in self._faults

    def raise_faults(self) -> None:
        """Raise all that was noted anywhere in the file, one fault a line."""
        lines = [line for noted in self._faults.values() for line in noted]
        if (more := len(lines) - MAX_FAULTS_SHOWN) > 0:
            lines[MAX_FAULTS_SHOWN:] = [f"{self.source}: and {more} more."]
        if lines:
            raise BadInput("\n".join(lines))
