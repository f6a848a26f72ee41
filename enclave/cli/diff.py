"""`enclave diff`: say why two bundles' measurements differ. Like `diff`, it exits 1 if they do."""

import argparse
import re
from itertools import groupby
from pathlib import Path

import msgspec

from attest.errors import Refused
from enclave.bundle.archive import Bundle
from enclave.bundle.compare import Difference, differences
from enclave.bundle.read import hash_bundle
from enclave.cli.inspect import identified_if_possible, known_measurement
from enclave.cli.output import say, show, show_json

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
    first, second = _read(arguments.first), _read(arguments.second)
    measurements = [known_measurement(first), known_measurement(second)]
    # Another signing key changes a file, but not MRENCLAVE.
    same = measurements[0] and measurements[0] == measurements[1]
    found = [] if same else differences(first, second)
    before, after = (each or "(no MRENCLAVE on this machine)" for each in measurements)
    if arguments.json:
        show_json(
            {
                "ok": not found,
                "measurements": measurements,
                "differences": msgspec.to_builtins(found),
            }
        )
    elif not found:
        show(f"Both measure {before}")
        if first.enclave != second.enclave:
            show("They are signed with different keys.")
    else:
        show(f"- {before}  {arguments.first}")
        show(f"+ {after}  {arguments.second}")
        for part, group in groupby(found, key=lambda difference: difference.part):
            changes = list(group)
            show(f"\n{_HEADINGS[part]}")
            for change in changes[:_LINES_PER_PART]:
                show(f"  {_line(change)}".replace("\n", "\\n"))
            if len(changes) > _LINES_PER_PART:
                show(f"  and {len(changes) - _LINES_PER_PART:,} more, which --json lists")
    return 1 if found else 0


def _read(path: Path) -> Bundle:
    bundle = hash_bundle(path)
    try:
        return identified_if_possible(bundle)
    except Refused as refusal:  # finding what was altered is this command's job
        say(f"enclave: warning: {path}: {refusal.cause}")
        return bundle


def _line(change: Difference) -> str:
    before, after = _brief(change.before), _brief(change.after)
    if before is None:
        return f"+ {change.name}: {after}"
    if after is None:
        return f"- {change.name}: {before}"
    return f"~ {change.name}: {before} -> {after}"


def _brief(value: str | None) -> str | None:
    return value and re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}$", r"\1", value)
