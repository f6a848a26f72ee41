"""Writes the packs and indexes that `enclave.guest.importer` reads."""

import hashlib
import marshal
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from enclave.bundle.index import FOLDER, Entry, is_within, parents
from enclave.bundle.layers import Layer
from enclave.bundle.probe import Interpreter, run_isolated
from enclave.guest.importer import MODULES, ROOTS, Blob, Table

# Later versions mark shared objects, and so depend on reference counts in this process.
_PLAIN_MARSHAL = 2

# Bytecode depends on which strings the compiling process has interned. So fresh processes do it,
# and which of them gets which file does not depend on the machine.
_SHARDS = 4
_FILES_PER_SHARD = 50
_COMPILER = """
import marshal, sys
def compiled(path, source):
    try:
        return marshal.dumps(compile(source, path, "exec", dont_inherit=True))
    except (SyntaxError, ValueError, RecursionError):
        return None
marshal.dump([compiled(*job) for job in marshal.loads(sys.stdin.buffer.read())], sys.stdout.buffer)
"""


def compile_modules(layer: Layer, root: str, interpreter: Interpreter) -> dict[str, bytes]:
    """Bytecode by path. A file that does not compile is left to fail when it is imported."""
    jobs = [
        (entry.path, layer.read(entry))
        for entry in sorted(layer.summary.entries, key=lambda entry: entry.path)
        if entry.path.endswith(".py") and entry.mode != FOLDER and is_within(entry.path, root)
    ]

    def compile_shard(shard: list[tuple[str, bytes]]) -> dict[str, bytes]:
        output = run_isolated(
            interpreter.executable, _COMPILER, marshal.dumps(shard, _PLAIN_MARSHAL)
        )
        blobs = marshal.loads(output)  # noqa: S302
        return {path: blob for (path, _), blob in zip(shard, blobs, strict=True) if blob}

    count = min(_SHARDS, len(jobs) // _FILES_PER_SHARD + 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        shards = pool.map(compile_shard, [jobs[start::count] for start in range(count)])
        return {path: blob for shard in shards for path, blob in shard.items()}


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
    folders = {path: store(marshal.dumps(table, _PLAIN_MARSHAL)) for path, table in tables.items()}
    layer.add(f"{MODULES}/{name}.pack", bytes(pack))
    layer.add(f"{MODULES}/{name}.index", marshal.dumps(folders, _PLAIN_MARSHAL))


def add_roots(layer: Layer, roots: Mapping[str, str | None], path: str = ROOTS) -> None:
    """Record which pack answers for which folder. None leaves a folder to Python's own finder."""
    layer.add(path, marshal.dumps(sorted(roots.items(), reverse=True), _PLAIN_MARSHAL))
