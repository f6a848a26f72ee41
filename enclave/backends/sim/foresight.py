"""What a build can tell of Gramine's differences, on a machine that has no Gramine."""

import io
import re
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

from enclave.backends.seam import Packager, Roots
from enclave.bundle.index import PROGRAM
from enclave.bundle.layers import Layer
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.guest.shim.differences import DIFFERENCES

_HEADER, _SEGMENT = struct.Struct("<4s28xQ16xH"), struct.Struct("<I4xQ40x")
_INTERPRETER, _NOTE, _NOTE_NAME = 3, 4, 12
_LIBRARY = re.compile(r"\.(so[.\d]*|node)$")  # which needs no loader of its own


class SimPackager(Packager):
    """Adds nothing to the bundle but warnings."""

    def fill(
        self, layer: Layer, below: Sequence[Layer], config: BundleConfig, roots: Roots
    ) -> None:
        if config.is_for_gramine:  # this refuses the limits and the names that --gramine would
            from enclave.backends.gramine import places, translate

            entries = [entry for each in below for entry in each.summary.entries]
            translate.translate(config, config.sgx, entries, {places.LIBRARY_OS: ""})
        if config.agent.backend != "sim":
            layer.summary.warnings += _warnings(below, config)


def _warnings(below: Sequence[Layer], config: BundleConfig) -> Iterator[str]:
    """An agent that names no backend hears only of what would fail aloud."""
    rows = [row for row in DIFFERENCES.values() if row.error or config.is_for_gramine]
    words = {name.rpartition(".")[2].encode() for row in rows for name in row.python}
    for layer in below:
        for entry in layer.within(layout.AGENT_FOLDER):
            if entry.path.endswith(".py") and 0 < entry.size <= 2**20:
                source = layer.read(entry)
                if any(word in source for word in words):  # parsing them all would be slow
                    from enclave.backends.gramine.packaging import warnings_for

                    messages = tuple(row.message for row in rows)
                    yield from (w for w in warnings_for(entry.path, source) if w.endswith(messages))
            elif entry.mode == PROGRAM and not _LIBRARY.search(entry.path):
                yield from _if_static(entry.path, io.BytesIO(layer.read(entry)))
    for name in config.agent.programs:
        with suppress(OSError), open(shutil.which(name) or "", "rb") as file:
            yield from _if_static(f"/usr/bin/{name}", file)


def _if_static(path: str, file: BinaryIO) -> Iterator[str]:
    if evades_shim(file):
        yield f"{path}: {DIFFERENCES['static_program'].message}"


def evades_shim(file: BinaryIO) -> bool:
    """Whether it is a static program or one in Go, by the test that the shim makes."""

    def read(length: int, at: int) -> bytes:
        file.seek(at)
        return file.read(length)

    try:
        magic, table, count = _HEADER.unpack(read(_HEADER.size, 0))
        if magic != b"\x7fELF":
            return False
        segments = list(_SEGMENT.iter_unpack(read(count * _SEGMENT.size, table)))
        is_go = any(read(2, at + _NOTE_NAME) == b"Go" for kind, at in segments if kind == _NOTE)
    except (struct.error, OverflowError, ValueError):
        return False
    return is_go or all(kind != _INTERPRETER for kind, _ in segments)
