"""Writes the packs and indexes that `enclave.guest.importer` reads."""

import hashlib
import marshal
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from enclave.bundle.index import FOLDER, Entry, is_within, parents
from enclave.bundle.layers import Layer
from enclave.guest.importer import MODULES, ROOTS, Blob, Table

# Later versions mark shared objects, and so depend on reference counts in this process.
PLAIN_MARSHAL = 2


def add_pack(
    layer: Layer, name: str, roots: Collection[str], bytecode: Mapping[str, bytes]
) -> None:
    """Index every file that the layer has below `roots`, and pack the modules' bytecode."""
    entries = layer.summary.entries
    below = [entry for entry in entries if any(is_within(entry.path, root) for root in roots)]
    add_index(layer, name, below, bytecode)


def add_index(
    layer: Layer, name: str, entries: Iterable[Entry], bytecode: Mapping[str, bytes]
) -> None:
    """Add a pack of this bytecode, and an index of the hashes of `entries`."""
    pack = bytearray()

    def store(data: bytes) -> Blob:
        pack.extend(data)
        return len(pack) - len(data), len(data), hashlib.sha256(data).digest()

    tables: dict[str, Table] = defaultdict(dict)
    for entry in sorted(entries, key=lambda entry: entry.path):
        for path in (entry.path, *parents(entry.path)):
            folder, _, leaf = path.rpartition("/")
            tables[folder].setdefault(leaf, None)
        if entry.mode != FOLDER:
            code = store(bytecode[entry.path]) if entry.path in bytecode else None
            folder, _, leaf = entry.path.rpartition("/")
            tables[folder][leaf] = (entry.size, bytes.fromhex(entry.sha256), code)
    folders = {path: store(marshal.dumps(table, PLAIN_MARSHAL)) for path, table in tables.items()}
    layer.add(f"{MODULES}/{name}.pack", bytes(pack))
    layer.add(f"{MODULES}/{name}.index", marshal.dumps(folders, PLAIN_MARSHAL))


def add_roots(layer: Layer, roots: Mapping[str, str | None], path: str = ROOTS) -> None:
    """Record which pack holds each folder's modules. None leaves it to Python's own finder."""
    layer.add(path, marshal.dumps(sorted(roots.items(), reverse=True), PLAIN_MARSHAL))
