"""The requests that the measured index answers, for `measured.c`. Each path is absolute."""

import errno
import os
import stat
from functools import lru_cache

from enclave.guest import view
from enclave.guest.shim import ELSEWHERE
from enclave.guest.shim.files import pack_entry
from enclave.guest.shim.process import Process, Reply

_MAX_SHOWN = 1000  # characters of a path


def verify(
    _: Process, may_refuse_file: int, error: int, mode: int, size: int, path: bytes
) -> Reply:
    """Nothing if Gramine found there what the index has, and otherwise what to say and stop."""
    name, entry = view.follow(os.fsdecode(path))
    if entry == view.UNMEASURED:
        agrees = True
    elif entry == view.ABSENT:
        agrees = -error in view.NOT_THERE
    elif isinstance(entry, str):
        agrees = not error and (not mode or stat.S_ISDIR(mode))
    elif error:
        agrees = bool(may_refuse_file)
    else:
        agrees = not mode or (stat.S_ISREG(mode) and size == entry[0])
    if agrees:
        return None
    said = (
        f"enclave: {ascii(name)[:_MAX_SHOWN]} is missing or is not what was measured. Stopping.\n"
    )
    return len(said), 0, said.encode()


def listing(_: Process, _id: int, place: int, room: int, _c: int, path: bytes) -> Reply:
    """A folder's entries from `place` on, as `getdents64` gives them. The extra is the next."""
    folder, entry = view.follow(os.fsdecode(path))
    if entry != view.FOLDER:
        return ELSEWHERE
    entries, found = _entries(folder), bytearray()
    while place < len(entries) and len(found) + len(entries[place]) <= room:
        found += entries[place]
        place += 1
    return (len(found), place, bytes(found)) if found or place >= len(entries) else -errno.EINVAL


@lru_cache(maxsize=16)
def _entries(folder: str) -> list[bytes]:
    """In the order of their names. Their inodes are made up, and are never 0."""
    table = {".": None, "..": None, **dict(sorted(view.table_of(folder).items()))}
    found = []
    for place, (name, file) in enumerate(table.items(), 1):
        inode = hash((folder, name)) % 2**63 + 1
        mode = stat.S_IFREG if file else stat.S_IFDIR
        found.append(pack_entry(os.fsencode(name), inode, mode, place))
    return found
