"""`enclave diff`: say why two bundles' measurements differ. Like `diff`, it exits 1 if they do."""

import argparse
import re
from itertools import groupby
from pathlib import Path

import msgspec

from enclave.bundle.compare import Difference, differences
from enclave.bundle.read import read_bundle
from enclave.cli.output import show, show_json

_HEADINGS = {
    "integrity": "Files that do not match the bundle's own index",
    "manifest": "Manifest",
    "broker": "Pinned broker",
    "version": "Versions",
    "agent": "The agent's files",
    "data": "Folders",
    "guest": "The guest (another release of enclave-runner)",
    "roots": "Trusted CA roots",
    "packages": "Packages' files",
    "system": "Interpreter, libraries and scripts",
    "derived": "Files that the build generates",
}
_LINES_PER_PART = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A")
    parser.add_argument("second", type=Path, metavar="B")
    parser.add_argument("--json", action="store_true", help="print one object with every change")


def run(arguments: argparse.Namespace) -> int:
    first, second = read_bundle(arguments.first), read_bundle(arguments.second)
    found = differences(first, second)
    if arguments.json:
        show_json(
            {
                "ok": not found,
                "measurements": [first.measurement, second.measurement],
                "differences": msgspec.to_builtins(found),
            }
        )
    elif not found:
        show(f"Both measure {first.measurement}")
    else:
        show(f"- {first.measurement}  {arguments.first}")
        show(f"+ {second.measurement}  {arguments.second}")
        for part, group in groupby(found, key=lambda difference: difference.part):
            changes = list(group)
            show(f"\n{_HEADINGS[part]}")
            for change in changes[:_LINES_PER_PART]:
                show(f"  {_line(change)}".replace("\n", "\\n"))
            if len(changes) > _LINES_PER_PART:
                show(f"  and {len(changes) - _LINES_PER_PART:,} more, which --json lists")
    return 1 if found else 0


def _line(change: Difference) -> str:
    before, after = _brief(change.before), _brief(change.after)
    if before is None:
        return f"+ {change.name}: {after}"
    if after is None:
        return f"- {change.name}: {before}"
    return f"~ {change.name}: {before} -> {after}"


def _brief(value: str | None) -> str | None:
    return value and re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}$", r"\1", value)
