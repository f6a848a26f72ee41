"""What the shim does when a program starts another, as its `processes.c` has it."""

import os
import struct
from itertools import takewhile

from enclave.backends.sim.foresight import evades_shim
from enclave.services.rehearsal.inspecting import followed, read_memory, read_path
from enclave.services.rehearsal.tracing import Call, Substitute

_MAX_INTERPRETERS = 4
_MAX_VARIABLES = 1024  # more would not fit on the small stack of `posix_spawn`
_ONE_ARENA = b"MALLOC_ARENA_MAX=1\0"
_ARENAS = b"MALLOC_ARENA_MAX="


def evading_program(call: Call) -> str | None:
    """The static or Go program that an `execve` would start, itself or by a script's first line."""
    path = read_path(call.thread, call.arguments[0])
    for _ in range(_MAX_INTERPRETERS + 1):
        with followed(call.thread, path) as link:
            if not (os.path.isfile(link) and os.access(link, os.X_OK)):
                break
            with open(link, "rb") as file:
                line = file.readline(256)
                if evades_shim(file):
                    return os.readlink(link)
        if not (line.startswith(b"#!") and (words := line[2:].split())):
            break
        path = os.fsdecode(words[0])
    return None


def with_one_arena(call: Call) -> Substitute | None:
    """An `execve`'s environment with that variable, or each thread would reserve 64 MiB."""
    table = call.arguments[2]
    raw = read_memory(call.thread, table, 8 * _MAX_VARIABLES) if table else bytes(8)
    kept = list(takewhile(bool, struct.unpack_from(f"<{len(raw) // 8}Q", raw)))
    starts = (read_memory(call.thread, each, len(_ARENAS)) for each in kept)
    if len(kept) == len(raw) // 8 or _ARENAS in starts:
        return None
    pointers = struct.Struct(f"<{len(kept) + 2}Q")
    return Substitute(
        2,
        pointers.size + len(_ONE_ARENA),
        lambda at: pointers.pack(*kept, at + pointers.size, 0) + _ONE_ARENA,
    )
