"""Derives a bundle's MRENCLAVE from its files and this machine's Gramine, trusting no stored one.

A bundle could show harmless files and carry the manifest of another enclave. So:

1. This machine's Gramine must be the build that the bundle names.
2. The stored manifest must say exactly what `translate` says for these files.
3. MRENCLAVE is computed from that manifest, by graminelibos.
4. The stored SIGSTRUCT must be a good signature of exactly that enclave.
"""

import re
from collections.abc import Iterable, Mapping

import msgspec

from attest.base.documents import bounded_loads
from attest.errors import BadInput, Unavailable
from enclave.backends.gramine import places, sigstruct
from enclave.backends.gramine.installation import Installation, gramine_of
from enclave.backends.gramine.translate import FORMAT, OLDEST_FORMAT, translate
from enclave.bundle.identity import Enclave
from enclave.bundle.index import MAX_ENTRIES, Entry
from enclave.bundle.read import altered
from enclave.config import BundleConfig

# Gramine has a TOML parser of its own. Without comments and other kinds of string, nothing is left
# that it could read otherwise than ours does.
_PLAIN_TOML = re.compile(r'(?:[A-Za-z0-9_ \n\[\]{},=.-]|"(?:[^"\\\n]|\\.)*+"(?!"))*+')
_MAX_TABLES = 4 * MAX_ENTRIES  # a trusted file's heading counts as three


def derive_enclave(
    config: BundleConfig,
    entries: Iterable[Entry],
    launch_files: Mapping[str, bytes],
    gramine: Installation,
) -> Enclave:
    """Return the enclave's identity. `entries` must come from hashing, not from the index."""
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
        expected = _exact(translate(config, needs.sgx, entries, gramine.files))
        found = _PLAIN_TOML.fullmatch(manifest) and bounded_loads(manifest, _MAX_TABLES)
        if _exact(found) != expected:
            raise ValueError("its Gramine manifest does not describe its files")
        unsigned = gramine.unsigned_sigstruct(manifest)
        return sigstruct.identify(launch_files.get(places.SIGSTRUCT_FILE, b""), unsigned)
    except (ValueError, RecursionError) as error:
        raise altered(str(error)) from None


def _exact(manifest: object) -> bytes:
    """To Python, `false`, `0` and `0.0` are equal. To Gramine they are not."""
    return msgspec.json.encode(manifest, order="sorted")
