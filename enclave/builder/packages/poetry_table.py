"""`[tool.poetry]`, and its dependencies as standard requirements."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from enclave.builder.packages.pins import Pin, Target
from enclave.builder.packages.ranges import poetry_ranges

# In the order in which they are asked. `default` and `secondary` are Poetry 1's.
Priority = Literal["default", "primary", "secondary", "supplemental", "explicit"]


class Source(msgspec.Struct):
    """An index."""

    name: str
    url: str = ""
    priority: Priority = "primary"


Dependencies = dict[str, str | dict[str, Any] | list[dict[str, Any]]]


class Group(msgspec.Struct, rename="kebab"):
    """A dependency group."""

    dependencies: Dependencies = {}
    include_groups: list[str] = []


class Settings(msgspec.Struct, rename="kebab"):
    """The whole table."""

    source: list[Source] = []
    dependencies: Dependencies = {}
    extras: dict[str, list[str]] = {}
    group: dict[str, Group] = {}
    dev_dependencies: Dependencies = {}


def group_tables(settings: Settings, target: Target) -> list[Dependencies]:
    """The dependencies of the target's groups, and of those that they include."""
    groups = {str(canonicalize_name(name)): group for name, group in settings.group.items()}
    names = [name for name in target.groups if name in groups]
    for name in names:  # which grows meanwhile
        included = map(canonicalize_name, groups[name].include_groups)
        names += [each for each in included if each in groups and each not in names]
    return [groups[name].dependencies for name in names]


def translated(
    tables: list[Dependencies], settings: Settings, target: Target, pins: list[Pin], path: Path
) -> Iterator[str]:
    """Poetry's own entries that hold for the target, as standard requirements without addresses."""
    lists = (v for k, v in settings.extras.items() if canonicalize_name(k) in target.extras)
    optional = {canonicalize_name(name) for names in lists for name in names}
    versions = {(pin.name, pin.version) for pin in pins if pin.version}
    for typed, given in (item for table in tables for item in table.items()):
        name = canonicalize_name(typed)
        entries = [{"version": given}] if isinstance(given, str) else given
        for entry in entries if isinstance(entries, list) else [entries]:
            pythons = poetry_ranges(str(entry.get("python", "*")), path)
            if (
                (entry.get("optional") and name not in optional)
                or entry.get("platform", "linux") != "linux"
                or not any(each.contains(target.python, prereleases=True) for each in pythons)
                or not holds(Pin(name, marker=str(entry.get("markers", ""))), target)
            ):
                continue
            ranges = poetry_ranges(str(entry.get("version", "*")), path)
            fitting = (r for r in ranges for n, v in versions if n == name and r.contains(v, True))
            extras = ",".join(map(str, entry.get("extras", ())))
            yield f"{name}[{extras}]{next(fitting, ranges[-1])}"


def holds(pin: Pin, target: Target) -> bool:
    """Judge a marker of Poetry's, in which `extra` stands for all of the chosen ones."""

    def decided(test: re.Match[str]) -> str:
        is_met = (canonicalize_name(test[2]) in target.extras) == (test[1] == "==")
        return f"os_name {'==' if is_met else '!='} 'posix'"

    marker = re.sub(r"""\bextra\s*([=!]=)\s*["']([^"']*)["']""", decided, pin.marker)
    return replace(pin, marker=marker).applies(target)
