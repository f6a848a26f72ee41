"""The MRENCLAVE of a staged bundle. Deriving it takes a second, so it is kept beside the copy."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.base.files import replacing
from enclave.backends.gramine.installation import Installation, find_gramine, find_signing_tool
from enclave.bundle.identity import Enclave
from enclave.bundle.index import LAUNCH_FILES
from enclave.bundle.read import require_unaltered
from enclave.bundle.stage import StagedBundle

FORMAT = 1

_deriving = threading.Lock()  # a pool asks for the same bundle many times at once


class _Record(msgspec.Struct, frozen=True):
    format: int
    enclave: Enclave
    gramine: Installation
    stamps: list[tuple[str, int, int, int]]


def staged_enclave(bundle: StagedBundle) -> tuple[Enclave, Installation]:
    """Return its identity and its Gramine, derived again whenever a file of Gramine's changes."""
    path = bundle.root.with_name("enclave")
    if not (record := _current_record(path)):
        with _deriving:
            record = _current_record(path) or _new_record(path, bundle)
    return record.enclave, record.gramine


def _current_record(path: Path) -> _Record | None:
    with suppress(OSError, ValueError):
        record = msgspec.json.decode(path.read_bytes(), type=_Record)
        if record.format == FORMAT and record.stamps == _stamps(record.gramine):
            return record
    return None


def _new_record(path: Path, bundle: StagedBundle) -> _Record:
    from enclave.backends.gramine.derive import derive_enclave

    entries, changed = bundle.measured()
    require_unaltered(changed)
    gramine = find_gramine()
    stamps = _stamps(gramine)
    files = {name: bundle.read(name) for name in LAUNCH_FILES if bundle.holds(name)}
    enclave = derive_enclave(bundle.config, entries, files, gramine)
    record = _Record(FORMAT, enclave, gramine, stamps)
    with replacing(path, durable=False) as file:
        file.write(msgspec.json.encode(record))
    return record


def _stamps(gramine: Installation) -> list[tuple[str, int, int, int]]:
    paths = [str(find_signing_tool()), *(f"{gramine.folder}/{name}" for name in gramine.files)]
    states = map(os.stat, paths)
    return [(p, s.st_ino, s.st_size, s.st_ctime_ns) for p, s in zip(paths, states, strict=True)]
