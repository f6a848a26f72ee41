"""Warns where an agent's own code seems to use what Gramine lacks, judging by names alone."""

import ast
import warnings
from collections.abc import Iterator

MAX_SOURCE_BYTES = 2**20

_SHARED = "Lock RLock Semaphore BoundedSemaphore Condition Event Barrier Queue SimpleQueue"
_SHARED += " JoinableQueue Pool Value Array shared_memory"
_NO_SHARING = "Gramine has no memory shared between processes. Use threads, or Process and Pipe."
_LACKING = {
    **{f"multiprocessing.{name}": _NO_SHARING for name in _SHARED.split()},
    "multiprocessing.pool.Pool": _NO_SHARING,
    "multiprocessing.pool.ThreadPool": "It needs a shared lock. Use ThreadPoolExecutor.",
    "concurrent.futures.ProcessPoolExecutor": _NO_SHARING,
    "os.mkfifo": "Use os.pipe.",
    "fcntl.flock": "Use fcntl.lockf.",
    **dict.fromkeys(("os.symlink", "os.link"), "Gramine has no links. Copy the file."),
}


def warnings_for(path: str, source: bytes) -> Iterator[str]:
    """Yield a warning for each name in one source file that fails under Gramine."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                imported[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    used: dict[str, int] = {}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and (name := _full_name(node, imported)):
            used.setdefault(name, node.lineno)
    for name, line in used.items():
        if name in _LACKING:
            yield f"{path}:{line} uses {name}, which fails under Gramine. {_LACKING[name]}"


def _full_name(node: ast.expr, imported: dict[str, str]) -> str | None:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name) and node.id in imported:
        return ".".join([imported[node.id], *attributes])
    return None
