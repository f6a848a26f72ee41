"""The change to a manifest that would allow a denial. No I/O.

The agent chose the names, so each change must first pass the manifest's own checks, beside the
entries that are there already. One that they refuse, or would spell differently, is not offered.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import msgspec

from attest.base.documents import Place, Table
from attest.base.net.hosts import patterns_for
from attest.errors import BadInput
from enclave.config import BundleConfig, Limits, NetworkRule
from enclave.events.network import ADDRESSES_ONLY
from enclave.events.report import Event
from enclave.manifest import clashes, keys

Entry = Mapping[str, Any]


class Change(msgspec.Struct, frozen=True):
    """One entry to add to a table of the manifest, or to amend there."""

    table: Literal["network", "files", "limits", "agent"]
    entry: Entry
    amends: bool = False  # an entry that the manifest has, as opposed to adding one

    def toml(self) -> str:
        head = f"[[{self.table}]]" if self.table in ("network", "files") else f"[{self.table}]"
        lines = [f"{head}  # change the one that is there" if self.amends else head]
        # A JSON string of printable characters is a TOML string too.
        lines += [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in self.entry.items()]
        if self.table == "files" and not self.amends:
            # Never filled in: the agent's path must not pick a folder of the host.
            lines.append('# from = "a folder of yours"')
        return "\n".join(lines)


def change_for(
    denial: Event, config: BundleConfig, limits: Mapping[str, float], folder: str
) -> Change | None:
    """The change, if one would help. `folder` is a refused file's, before any escaping."""
    match denial.kind:
        case "lookup" | "connect" | "address":
            return _network(denial, config)
        case "read" | "write":
            return _files(folder, denial.kind, config)
        case "program":
            return _program(denial.path.rpartition("/")[2], config)
        case "limit":
            return _limit(denial.name, limits, amends=config.limits != Limits())
    return None


def reconciled(changes: Mapping[Event, Change | None]) -> dict[Event, Change | None]:
    """Make one run's changes fit into a manifest together."""
    folders = [each for each in changes.values() if each and each.table == "files"]
    folders.sort(key=lambda each: len(each.entry["path"]))  # outermost first
    # A look-up names no port, but the guest may have said which one was wanted.
    wanted = {event.host: each for event, each in changes.items() if event.kind == "connect"}
    added = [each.entry["programs"] for each in changes.values() if each and each.table == "agent"]
    programs = list(dict.fromkeys(name for names in added for name in names))

    def settled(event: Event, change: Change | None) -> Change | None:
        if change and event.kind == "lookup":
            return wanted.get(event.host) or change
        if change and change.table == "agent":
            return msgspec.structs.replace(change, entry={"programs": programs})
        if change and change.table == "files":
            outer = next(each for each in folders if _holds(each, change))
            writes = any(each.entry["mode"] == "write" for each in folders if _holds(outer, each))
            entry = {**outer.entry, "mode": "write" if writes else "read"}
            return msgspec.structs.replace(outer, entry=entry)
        return change

    return {event: settled(event, change) for event, change in changes.items()}


def _holds(outer: Change, inner: Change) -> bool:
    return PurePosixPath(inner.entry["path"]).is_relative_to(outer.entry["path"])


def _network(denial: Event, config: BundleConfig) -> Change | None:
    if "*" in denial.host:  # the parser would take it, as a wildcard
        return None
    if denial.reason.startswith(ADDRESSES_ONLY):
        return None
    if denial.host in config.relayed_hosts:  # a rule for it would move its upstream's port
        return None
    rule = NetworkRule(denial.host, denial.port) if denial.port else NetworkRule(denial.host)
    entry: dict[str, Any] = {"host": rule.host, "port": rule.port}
    others = [{"host": each.host, "port": each.port} for each in config.network]
    covering = ({"host": pattern, "port": rule.port} for pattern in patterns_for(rule.host))
    if denial.kind == "connect" and any(each in others for each in covering):
        return None  # the rule is there, and was withdrawn from this run
    amends = denial.kind == "address" and entry in others
    if amends:
        others.remove(entry)
    if denial.kind == "address":
        entry["private"] = True
    fits = _fits(keys.NETWORK_RULE, entry, others, clashes.check_network)
    return Change("network", entry, amends) if fits else None


def _files(folder: str, mode: str, config: BundleConfig) -> Change | None:
    paths = [each.path for each in config.files]
    there = next((path for path in paths if PurePosixPath(folder).is_relative_to(path)), None)
    entry = {"path": there or folder, "mode": mode}
    others = [{"path": path} for path in paths if path != there]
    fits = _fits(keys.FOLDER, entry, others, clashes.check_folders)
    return Change("files", entry, amends=there is not None) if fits else None


def _program(name: str, config: BundleConfig) -> Change | None:
    listed = config.agent.programs
    entry = {"programs": [*listed, name]}
    fits = name not in listed and _read(keys.AGENT, {"name": "a", "entry": "a", **entry})
    return Change("agent", entry, amends=True) if fits else None


def _limit(name: str, limits: Mapping[str, float], *, amends: bool) -> Change | None:
    """Twice as much, in the first spelling that the key takes."""
    if not limits.get(name):
        return None
    more = 2 * limits[name]
    for typed in (f"{more // 2**20:.0f}MiB", f"{more // 2**10:.0f}KiB", f"{more:.15g}s", more):
        if _read(keys.LIMITS, {name: typed}).get(name) == more:
            return Change("limits", {name: typed}, amends)
    return None


def _fits(
    table: Table,
    entry: Entry,
    others: Sequence[Entry],
    check: Callable[[Sequence[Entry], Place], None],
) -> bool:
    whole = _read(table, entry)  # with every key that `check` may ask for
    if len(others) >= keys.MAX_ENTRIES or not entry.items() <= whole.items():
        return False
    top = Place(Path())
    check([{**whole, **each} for each in (*others, entry)], top)
    return _is_sound(top)


def _read(table: Table, entry: Entry) -> Entry:
    top = Place(Path())
    values: Entry = table.read(dict(entry), top)
    return values if _is_sound(top) else {}


def _is_sound(top: Place) -> bool:
    try:
        top.raise_faults()
    except BadInput:
        return False
    return True
