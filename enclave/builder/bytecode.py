"""Compiles a layer's modules, so that the same sources give the same bytes on any machine."""

import marshal
import os
from concurrent.futures import ThreadPoolExecutor

from enclave.builder.probe import Interpreter, run_isolated
from enclave.bundle.index import FOLDER
from enclave.bundle.layers import PLAIN_MARSHAL, Layer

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
    """Return bytecode by path. A file that does not compile is left to fail when imported."""
    jobs = [
        (entry.path, layer.read(entry))
        for entry in sorted(layer.within(root), key=lambda entry: entry.path)
        if entry.path.endswith(".py") and entry.mode != FOLDER
    ]

    def compile_shard(shard: list[tuple[str, bytes]]) -> dict[str, bytes]:
        output = run_isolated(
            interpreter.executable, _COMPILER, marshal.dumps(shard, PLAIN_MARSHAL)
        )
        blobs = marshal.loads(output)  # noqa: S302
        return {path: blob for (path, _), blob in zip(shard, blobs, strict=True) if blob}

    count = min(_SHARDS, len(jobs) // _FILES_PER_SHARD + 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        shards = pool.map(compile_shard, [jobs[start::count] for start in range(count)])
        return {path: blob for shard in shards for path, blob in shard.items()}
