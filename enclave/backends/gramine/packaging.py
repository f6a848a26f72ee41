"""Packages for Gramine: adds the shim, the manifest and the SIGSTRUCT, and warns of faults."""

import ast
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import msgspec

from attest.errors import Unavailable
from enclave.backends.gramine import places, sigstruct, translate
from enclave.backends.gramine.installation import find_gramine, gramine_of
from enclave.backends.seam import Measurement, Packager, Roots
from enclave.bundle.index import RESERVED, is_within
from enclave.bundle.layers import Layer, check_entries
from enclave.config import BundleConfig, Gramine, Sgx
from enclave.contract import layout
from enclave.guest import importer, shim

MANY_TRUSTED_FILES = 3000
MAX_SOURCE_BYTES = 2**20
# Gramine provides these, except for /run itself, which the host could fill like any other.
_PROVIDED = (*(folder for folder in RESERVED if folder != "/run"), layout.SECRETS_FOLDER)
_UNINDEXED = (*_PROVIDED, layout.GLIBC_FOLDER, places.WORKING_FOLDER, "/enclave")

_SHIM_SOURCES = Path(shim.__file__).parent
# The shim is loaded before any C library, and nothing relocates it.
_OPTIONS = (
    *("-O1", "-ffreestanding", "-nostdlib", "-static-pie", "-fPIE", "-fno-stack-protector"),
    *("-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-ident", "-s", "-Wl,--build-id=none"),
)
_TIMEOUT_SECONDS = 300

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


class GraminePackager(Packager):
    """Packages for this machine's Gramine, and signs the enclave."""

    progress = "Measuring and signing the enclave"

    def __init__(self, sgx: Sgx, signer: sigstruct.Signer) -> None:
        self._gramine = gramine = find_gramine()
        self._sgx, self._signer = sgx, signer
        self.components = [  # the host supplies Gramine, and MRENCLAVE covers it
            {
                "type": "operating-system",
                "bom-ref": "gramine",
                "name": "Gramine",
                "version": gramine.version,
                "purl": f"pkg:generic/gramine@{quote(gramine.version)}",
                "properties": [{"name": "enclave-runner:build", "value": gramine.build}],
            }
        ]

    def configure(self, config: BundleConfig) -> BundleConfig:
        needs = Gramine(translate.FORMAT, self._gramine.version, self._gramine.build, self._sgx)
        return msgspec.structs.replace(config, gramine=needs)

    def for_room(self, config: BundleConfig) -> Packager:
        return GraminePackager(gramine_of(config).sgx, sigstruct.room_signer)

    def fill(
        self, layer: Layer, below: Sequence[Layer], config: BundleConfig, roots: Roots
    ) -> Measurement:
        entries = [entry for each in below for entry in each.summary.entries]
        check_entries(entries)
        amended = {path for each in below for path in each.summary.withheld}
        rest = [
            entry
            for entry in entries
            if entry.path in amended or not any(is_within(entry.path, root) for root in roots)
        ]
        layer.add_pack("system", rest, {})
        whole_tree = {"": "system", **dict.fromkeys(_UNINDEXED), **roots}
        layer.add_roots(whole_tree, importer.GRAMINE_ROOTS)
        layer.add(places.SHIM_FILE, _compile_shim(config))
        loader = Path(self._gramine.folder, places.GLIBC, places.LOADER)
        layer.add(places.TRUE_LOADER, loader.read_bytes())

        entries += layer.summary.entries
        manifest = translate.translate(config, self._sgx, entries, self._gramine.files)
        text = self._gramine.render(manifest)
        unsigned = self._gramine.unsigned_sigstruct(text)
        signed = sigstruct.sign(unsigned, self._signer)
        layer.add(places.MANIFEST_FILE, text.encode())
        layer.add(places.SIGSTRUCT_FILE, signed)
        layer.summary.warnings += self._warnings(below, len(manifest["sgx"]["trusted_files"]))
        enclave = sigstruct.identify(signed, unsigned)
        return Measurement(enclave.mrenclave, enclave, sigstruct.signing_request(unsigned))

    def _warnings(self, below: Sequence[Layer], trusted_files: int) -> Iterator[str]:
        for layer in below:
            for entry in layer.within(layout.AGENT_FOLDER):
                if entry.path.endswith(".py") and 0 < entry.size <= MAX_SOURCE_BYTES:
                    yield from warnings_for(entry.path, layer.read(entry))
        if trusted_files > MANY_TRUSTED_FILES:
            yield (
                f"Gramine must read a list of {trusted_files:,} files whenever a process starts, "
                "which is slow. Put many small data files in one archive."
            )
        libc = Path(self._gramine.folder, places.GLIBC, "libc.so.6").read_bytes()
        theirs = re.search(rb"release version 2\.(\d+)", libc)
        ours = re.search(r"2\.(\d+)", os.confstr("CS_GNU_LIBC_VERSION") or "")
        if theirs and ours and int(ours[1]) > int(theirs[1]):
            yield (
                f"This machine's glibc 2.{ours[1]} is newer than Gramine's 2.{int(theirs[1])}, "
                "which replaces it, so Python may not start. Build on an older distribution."
            )


def _compile_shim(config: BundleConfig) -> bytes:
    """Return the shim as a program. The same sources, folders and compiler give the same bytes."""
    in_memory = [*translate.folders_in_memory(config), shim.CONSOLE]
    of_the_host = translate.folders_of_the_host(config, "write")
    settings = {
        **{f"OP_{name.upper()}": number for number, name in enumerate(shim.OPERATIONS)},
        "MAX_PAYLOAD_BYTES": shim.MAX_PAYLOAD_BYTES,
        "MAX_DESCRIPTORS": translate.descriptor_limit(config),
        "ADDRESS": _string(shim.ADDRESS),
        "MEMORY_FOLDERS": _string("".join(f"{each}\0" for each in in_memory)),
        "HOST_FOLDERS": _string("".join(f"{each}\0" for each in of_the_host)),
        "TRUE_LOADER": _string(places.TRUE_LOADER),
        "STAND_IN": _string(shim.STAND_IN),
        "STATE_FILE": _string(f"{shim.STAND_IN}state"),
        "PROGRAM_COPY": _string(f"{shim.STAND_IN}program"),
    }
    # One translation unit compiles in a third of the time.
    source = [f"#define {name} {value}" for name, value in settings.items()]
    source += [f'#include "{path.name}"' for path in sorted(_SHIM_SOURCES.glob("*.c"))]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shim")
        try:
            done = subprocess.run(
                ["cc", *_OPTIONS, "-I", _SHIM_SOURCES, "-o", output, "-x", "c", "-"],
                input="\n".join(source).encode(),
                env={"PATH": os.environ.get("PATH", os.defpath), "TMPDIR": folder},
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
            if done.returncode == 0:
                return output.read_bytes()
            cause = done.stderr.decode(errors="replace").strip()
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = str(error)
    raise Unavailable(
        f"A bundle for Gramine needs a C compiler, and `cc` failed: {cause}",
        "Install gcc and libc6-dev.",
    )


def _string(text: str | bytes) -> str:
    """A C string with every byte as an escape, so that no name is pasted into syntax."""
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'


def warnings_for(path: str, source: bytes) -> Iterator[str]:
    """Warn where one source file seems to use what Gramine lacks, judging by names alone."""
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
