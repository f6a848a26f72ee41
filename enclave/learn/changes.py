"""A proposal: changes to a manifest, each with its reason, and remarks for its owner."""

from typing import Literal, NamedTuple

import msgspec
from msgspec import field


class Change(NamedTuple):
    """Adds an `entry` to an array of tables, `set`s a key, or `append`s to a key's array."""

    action: Literal["entry", "set", "append"]
    where: tuple[str | int, ...]  # the keys that lead there
    value: object
    why: str


class Proposal(msgspec.Struct):
    """Each text is one printable line that holds no secret."""

    changes: list[Change] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # why an ordinary run may fail all the same
    refused: list[str] = field(default_factory=list)  # what the run tried in vain
    unused: list[str] = field(default_factory=list)  # of the manifest's entries, which are kept
    notes: list[str] = field(default_factory=list)
    run_options: list[str] = field(default_factory=list)  # that `enclave run --dev` will need

    def add(self, table: str, entry: dict[str, object], why: str) -> None:
        self.changes.append(Change("entry", (table,), entry, why))

    def set(self, table: str, key: str, value: object, why: str) -> None:
        self.changes.append(Change("set", (*table.split("."), key), value, why))
