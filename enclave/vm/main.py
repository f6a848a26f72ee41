"""One bundle and one run, in this order:

1. Take the bundle's index as bytes, and fix their digest in the hardware's evidence.
2. Only then parse the index, and copy each file into memory, checked against it. Nothing reads a
   file until all have matched. So all that is parsed or run is covered by the fixed digest.
3. Launch the jail, take one order, and report.

Imports are slow under emulation, so a child process does step 2 while this one imports step 3.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from attest.base.files import write_all
from attest.errors import BadInput, Problem, Unavailable
from enclave.bundle.index import MAX_INDEX_BYTES
from enclave.carrier.prelude import LENGTH, MAGIC, sized
from enclave.host.vm import Hardware
from enclave.vm.receiving import read_exactly, receive_files

_BUFFER_BYTES = 2**20


def serve(carrier: int, home: Path, open_hardware: Callable[[], Hardware]) -> None:
    """Serve the host at the other end of the descriptor, with `home` as the folder to work in."""
    with open(carrier, "rb", _BUFFER_BYTES, closefd=False) as source:
        try:
            index, hardware = _read_index(source), open_hardware()
            hardware.fix_bundle(digest := hashlib.sha256(index).digest())
            copied = _in_child(lambda: receive_files(index, source, home / "bundle"))
            from enclave.vm import session

            copied()
        except Problem as problem:
            with suppress(OSError), open(carrier, "wb", closefd=False) as sink:
                write_all(sink, _only_frame(problem))
                while source.read(_BUFFER_BYTES):  # until the host has read that, and hangs up
                    pass
            return
    session.serve(carrier, home, digest.hex(), hardware)


def _read_index(source: BinaryIO) -> bytes:
    if read_exactly(source, len(MAGIC)) != MAGIC:
        raise BadInput("The VM's image is of another release.", "Export it with this one.")
    if (size := int.from_bytes(read_exactly(source, LENGTH.size))) > MAX_INDEX_BYTES:
        raise BadInput(f"The bundle's index is larger than {MAX_INDEX_BYTES:,} bytes.")
    return read_exactly(source, size)


def _in_child(work: Callable[[], None]) -> Callable[[], None]:
    """Start the work. The function that is returned waits for it, and raises its problem."""
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        except Problem as problem:
            os.write(theirs, f"{problem.cause}\0{problem.remedy}".encode(errors="replace"))
        finally:
            os._exit(1)
    os.close(theirs)

    def wait() -> None:
        with open(ours, encoding="utf-8") as pipe:
            cause, _, remedy = pipe.read().partition("\0")
        if os.waitpid(pid, 0)[1]:
            raise Unavailable(cause or "The VM could not copy the bundle.", remedy)

    return wait


def _only_frame(problem: Problem) -> bytes:
    """All that a VM says if it gets no further than the prelude."""
    from enclave.carrier import frames, messages

    failed = sized(messages.encode(messages.Failed.of(problem)))
    return frames.HEADER.pack(frames.DATA, len(failed), 0) + failed
