"""Derives a bundle's MRENCLAVE from its files and this machine's Gramine, trusting no stored one.

A bundle could show harmless files and carry the manifest of another enclave. So:

1. This machine's Gramine must be the build that the bundle names.
2. The stored manifest must say exactly what `translate` says for these files.
3. MRENCLAVE is computed from that manifest, by graminelibos.
4. The stored SIGSTRUCT must be a good signature of exactly that enclave.

That takes a second, so a staged bundle keeps the result beside its copy.
"""

import os
import re
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.base.files import replacing
from attest.errors import BadInput, Unavailable
from enclave.backends.gramine import installation, places
from enclave.backends.gramine.installation import Installation, find_gramine, gramine_of
from enclave.backends.seam import Enclave
from enclave.bundle.index import LAUNCH_FILES, MAX_ENTRIES, Entry
from enclave.bundle.read import altered, require_unaltered
from enclave.bundle.stage import StagedBundle
from enclave.config import BundleConfig

# Gramine has a TOML parser of its own. Without comments and other kinds of string, nothing is left
# that it could read otherwise than ours does.
_PLAIN_TOML = re.compile(r'(?:[A-Za-z0-9_ \n\[\]{},=.-]|"(?:[^"\\\n]|\\.)*+"(?!"))*+')
_MAX_TABLES = 4 * MAX_ENTRIES  # a trusted file's heading counts as three
_RECORD_FORMAT = 1
_JSON = msgspec.json.Encoder(order="sorted")

_deriving = threading.Lock()  # a pool asks for the same bundle many times at once


class _Record(msgspec.Struct, frozen=True):
    format: int
    enclave: Enclave
    gramine: Installation
    stamps: list[tuple[str, int, int, int]]


def derive_enclave(
    config: BundleConfig,
    entries: Iterable[Entry],
    launch_files: Mapping[str, bytes],
    gramine: Installation,
) -> Enclave:
    """Return the enclave's identity. `entries` must come from hashing, not from the index."""
    from attest.base.documents import bounded_loads  # these stay off the path of later runs
    from enclave.backends.gramine import sigstruct
    from enclave.backends.gramine.translate import FORMAT, OLDEST_FORMAT, translate

    needs = gramine_of(config)
    if not OLDEST_FORMAT <= needs.format <= FORMAT:
        raise BadInput(
            f"The bundle's Gramine manifest has format {needs.format}; this release's is {FORMAT}.",
            "Build and run with the same release of enclave-runner.",
        )
    if needs.build != gramine.build:
        raise Unavailable(
            f"The bundle needs Gramine {needs.version}, build {needs.build[:16]}, and this machine "
            f"has {gramine.version}, build {gramine.build[:16]}. MRENCLAVE covers Gramine's files.",
            "Install the same Gramine package on both machines, or build the bundle again.",
        )
    try:
        manifest = launch_files.get(places.MANIFEST_FILE, b"").decode()
        expected = translate(config, needs.sgx, entries, gramine.files)
        found = _PLAIN_TOML.fullmatch(manifest) and bounded_loads(manifest, _MAX_TABLES)
        # Compared as JSON: to Python, `false`, `0` and `0.0` are equal. To Gramine they are not.
        if _JSON.encode(found) != _JSON.encode(expected):
            raise ValueError("its Gramine manifest does not describe its files")
        unsigned = gramine.unsigned_sigstruct(manifest)
        return sigstruct.identify(launch_files.get(places.SIGSTRUCT_FILE, b""), unsigned)
    except (ValueError, RecursionError) as error:
        raise altered(str(error)) from None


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
        if record.format == _RECORD_FORMAT and record.stamps == _stamps(record.gramine):
            return record
    return None


def _new_record(path: Path, bundle: StagedBundle) -> _Record:
    entries, changed = bundle.measured()
    require_unaltered(changed)
    gramine = find_gramine()
    stamps = _stamps(gramine)
    files = {name: bundle.read(name) for name in LAUNCH_FILES if bundle.holds(name)}
    enclave = derive_enclave(bundle.config, entries, files, gramine)
    record = _Record(_RECORD_FORMAT, enclave, gramine, stamps)
    with replacing(path, durable=False) as file:
        file.write(msgspec.json.encode(record))
    return record


def _stamps(gramine: Installation) -> list[tuple[str, int, int, int]]:
    tool = installation.find_signing_tool()
    paths = [str(tool), *(f"{gramine.folder}/{name}" for name in gramine.files)]
    states = {path: os.stat(path) for path in paths}
    return [(path, s.st_ino, s.st_size, s.st_ctime_ns) for path, s in states.items()]
