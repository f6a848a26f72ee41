"""Measures a bundle without running it, and without trusting any digest that it states."""

from pathlib import Path

import msgspec

from enclave.backends import backend_of
from enclave.backends.seam import Measurement
from enclave.bundle import index
from enclave.bundle.archive import Bundle
from enclave.bundle.read import altered, hash_bundle, require_unaltered
from enclave.bundle.room_view import room_config, room_entries


class MeasuredBundle(Bundle, frozen=True):
    """An unaltered bundle, with the measurement that a broker must allow."""

    measurement: str


def read_bundle(path: Path) -> MeasuredBundle:
    """Hash and measure a bundle. Refuse one that is not as its build left it."""
    bundle = hash_bundle(path)
    return MeasuredBundle(**msgspec.structs.asdict(bundle), measurement=measure(bundle).value)


def measure(bundle: Bundle) -> Measurement:
    """Raise Refused if it was altered, and Unavailable if its backend cannot measure it here."""
    require_unaltered(bundle.altered)
    backend, config, files = backend_of(bundle), bundle.config, bundle.launch_files
    if config.exec:
        room = backend.measure(
            room_config(config, config.exec),
            room_entries(bundle.entries).values(),
            {path: files.get(index.ROOM + path, b"") for path in index.LAUNCH_FILES},
        )
        if room.value != config.exec.measurement:
            raise altered("its room is not the one that its configuration pins")
    return backend.measure(config, bundle.entries, files)
