"""Sends a VM its bundle, as `enclave.carrier.prelude` lays it out."""

from collections.abc import Iterator

from enclave.bundle.index import FOLDER, encode_index
from enclave.bundle.stage import StagedBundle
from enclave.carrier.frames import WINDOW, Carrier
from enclave.carrier.prelude import MAGIC, NUMBER_BYTES


def prelude(bundle: StagedBundle) -> Iterator[bytes]:
    """The VM checks every byte, so a copy that has changed here goes no further."""
    entries = sorted(bundle.measured()[0], key=lambda entry: entry.path)
    index, files = encode_index(entries), [entry for entry in entries if entry.mode != FOLDER]
    yield MAGIC + (1 + len(files)).to_bytes(NUMBER_BYTES) + len(index).to_bytes(NUMBER_BYTES)
    yield from (index[start : start + WINDOW] for start in range(0, len(index), WINDOW))
    for entry in files:
        yield entry.size.to_bytes(NUMBER_BYTES)
        with open(f"{bundle.root}{entry.path}", "rb") as file:
            for start in range(0, entry.size, WINDOW):
                yield file.read(size := min(WINDOW, entry.size - start)).ljust(size)


async def send_bundle(bundle: StagedBundle, carrier: Carrier) -> None:
    """Return once it is all queued, or the carrier is lost."""
    pending = bytearray()
    try:
        for piece in prelude(bundle):
            pending += piece
            if len(pending) >= WINDOW:  # few, large writes, because each interrupts the VM
                await carrier.room()
                carrier.send(bytes(pending))
                pending.clear()
            if carrier.loss:
                return
    except OSError as error:
        carrier.fail(f"the bundle's copy cannot be read: {error.strerror}")
    carrier.send(bytes(pending))
