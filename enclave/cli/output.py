"""How commands speak. Text from manifests, agents and peers passes through `printable`."""

import json
import sys


def printable(text: str) -> str:
    """Escape all that a terminal would act on rather than show, except for line breaks."""
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode()
        for char in text
    )


def show(text: str = "") -> None:
    """Print a command's result."""
    print(printable(text), flush=True)


def say(text: str) -> None:
    """Print a remark of our own, on stderr, where it cannot mix with a result."""
    print(printable(text), file=sys.stderr, flush=True)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)
