"""How commands speak. Text from manifests, agents and peers passes through `printable`."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

_OURS = "enclave:"


def printable(text: str) -> str:
    """Escape all that a terminal would act on rather than show, except for line breaks."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def show(text: str = "") -> None:
    """Print a command's result."""
    _write(text, sys.stdout)


def say(text: str) -> None:
    """Print a remark of our own, on stderr, where it cannot mix with a result."""
    _write(text, sys.stderr)


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str) -> str:
    cells = [["-" if cell in (None, "") else str(cell) for cell in row] for row in rows]
    if not cells:
        return if_empty
    lines = [[head.upper() for head in heads], *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def _write(text: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"  # an ASCII locale cannot show it all
    shown = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    if shown.startswith(_OURS) and stream and stream.isatty() and os.getenv("TERM") != "dumb":
        shown = f"\x1b[0;7m{_OURS}\x1b[m{shown.removeprefix(_OURS)}"  # no agent gets reverse video
    print(shown, file=stream, flush=True)
