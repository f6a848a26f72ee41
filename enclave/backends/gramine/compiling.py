"""Compiles the shim for one bundle."""

import os
import re
import socket
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from attest.errors import Unavailable
from enclave.backends.gramine import places, translate
from enclave.backends.gramine.installation import gramine_of
from enclave.backends.gramine.sizing import enclave_size
from enclave.base.reserved import RESOLVER_ADDRESS
from enclave.bundle.index import FOLDER, Entry, is_within
from enclave.config import BundleConfig
from enclave.contract import layout
from enclave.guest import importer, shim
from enclave.guest.shim.differences import DIFFERENCES

_SOURCES = Path(shim.__file__).with_name("native")
# The shim is loaded before any C library, and nothing relocates it.
_OPTIONS = (
    *("-O1", "-ffreestanding", "-nostdlib", "-static-pie", "-fPIE", "-fno-stack-protector"),
    *("-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-ident", "-s", "-Wl,--build-id=none"),
)
_TIMEOUT_SECONDS = 300
_SYMBOLS = {
    "ENTRY_TO_TABLE": b"libos_syscall_table",
    "ENTRY_TO_SHA256": b"mbedtls_sha256",
    "ENTRY_TO_LOG": b"libos_log",
}
# The libraries that the shim copies. A copy has no name in /proc/self/maps, where threadpoolctl
# looks for BLAS and OpenMP, so these are only Python's extensions and what every start needs.
_LIBRARY = re.compile(r"(\.abi3|\.cpython-[\w-]+|/lib(c|m|crypto|ssl|python[\w.]+))\.so[.\d]*\Z")

# Gramine's glibc looks for these under the prefix that it was built for. A bundle has them where
# Debian does. Each is by the end of the path that glibc's binaries hold.
_GLIBC_DATA = {
    "/ld.so.cache": "/etc/ld.so.cache",
    "/localtime": "/etc/localtime",
    "/zoneinfo": "/usr/share/zoneinfo",
    "/glibc/locale": "/usr/lib/locale",
    "/gconv": "/usr/lib/x86_64-linux-gnu/gconv",
}


def aliases(glibc: Path) -> dict[str, str]:
    """Each path that a program may use, with the one that the shim puts in its place."""
    binaries = b"".join((glibc / name).read_bytes() for name in (places.LOADER, "libc.so.6"))
    paths = sorted({os.fsdecode(each) for each in re.findall(rb"(?<=\0)/[^\0]+(?=\0)", binaries)})
    found = {
        path: usual
        for path in paths
        for ending, usual in _GLIBC_DATA.items()
        if path.endswith(ending) and path not in (ending, usual)
    }
    return {**found, "/dev/ptmx": f"{shim.TERMINALS}/ptmx"}


def distances(library_os: Path) -> dict[str, int]:
    """How far some of Gramine's symbols lie from its calls' entry, whose address the shim has."""
    lines = _run(["nm", "--portability", "--defined-only", library_os]).splitlines()
    addresses = {words[0]: words[2] for words in map(bytes.split, lines)}
    try:
        entry = int(addresses[b"libos_syscall_entry"], 16)
        return {name: int(addresses[symbol], 16) - entry for name, symbol in _SYMBOLS.items()}
    except KeyError:
        raise Unavailable(
            f"{library_os} has been stripped of its symbols, and the build needs them.",
            "Install Gramine's own package, which keeps them, or build it without stripping.",
        ) from None


def _libraries(config: BundleConfig, entries: Iterable[Entry]) -> Iterator[bytes]:
    """The records of `libraries.c`. Gramine's glibc hides the bundle's, and is read from copies."""
    copies = {
        f"{places.WORKING_FOLDER}/{name}": f"{layout.GLIBC_FOLDER}/{name}"
        for name in places.COPIED_LIBRARIES
    }
    # The enclave holds a library twice while it loads, so a large one is left to Gramine.
    largest = enclave_size(gramine_of(config).sgx, config.limits) // 16
    for entry in sorted(entries, key=lambda entry: entry.path):
        is_library = entry.mode != FOLDER and _LIBRARY.search(entry.path)
        if is_library and entry.size <= largest and not is_within(entry.path, layout.GLIBC_FOLDER):
            names = f"{copies.get(entry.path, entry.path)}\0{importer.UNVERIFIED}{entry.path}\0"
            yield os.fsencode(names) + struct.pack("<q", entry.size) + bytes.fromhex(entry.sha256)


def compile_shim(config: BundleConfig, gramine: Path, entries: Iterable[Entry]) -> bytes:
    """Return the shim as a program. The same sources, files and compiler give the same bytes."""
    own = [shim.CONSOLE, shim.SHARED_MEMORY, shim.TERMINALS]
    refusals = [
        f"case SYS_{call}: return REFUSE({name.upper()});"
        for name, difference in DIFFERENCES.items()
        for call in difference.system_calls
    ]
    numbers = "MAX_PAYLOAD_BYTES", "BLOCK_BYTES", "PIPE_BYTES", "ELSEWHERE", "FIXED_TIME"
    settings = {
        **{f"OP_{name.upper()}": number for number, name in enumerate(shim.OPERATIONS)},
        **{f"DIFFERENCE_{name.upper()}": number for number, name in enumerate(DIFFERENCES)},
        **{name: getattr(shim, name) for name in numbers},
        **{name: _string(getattr(shim, name)) for name in ("ADDRESS", "SHARED_MEMORY")},
        "REFUSED_CALLS": " ".join(refusals),
        "MAX_DESCRIPTORS": translate.descriptor_limit(config),
        "MEMORY_FOLDERS": _list(translate.folders_in_memory(config)),
        "OTHER_FOLDERS": _list([*own, *translate.folders_of_the_host(config, "write")]),
        "READ_FOLDERS": _list(translate.folders_of_the_host(config, "read")),
        "RUNNER_HOST": int.from_bytes(socket.inet_aton(layout.RUNNER_ADDRESS[0]), "little"),
        "RUNNER_PORT": layout.RUNNER_ADDRESS[1],
        "RESOLVER_PORT": RESOLVER_ADDRESS[1],
        "HAS_EDMM": int(config.enclave_settings.edmm),
        "ALIASES": _list(path for pair in aliases(gramine / places.GLIBC).items() for path in pair),
        **distances(gramine / places.LIBRARY_OS),
        "LIBRARIES": _string(b"".join(_libraries(config, entries))),
        "TRUE_LOADER": _string(places.TRUE_LOADER),
        "REAL_PATH": _string(shim.REAL_PATH),
        "EMPTY_FILE": _string(f"{importer.PRIVATE_MEMORY}/shim-empty"),
        "STATE_FILE": _string(f"{importer.PRIVATE_MEMORY}/shim-state"),
        "PROGRAM_COPY": _string(f"{importer.PRIVATE_MEMORY}/shim-program"),
    }
    # One translation unit compiles in a third of the time.
    source = [f"#define {name} {value}" for name, value in settings.items()]
    source += [f'#include "{path.name}"' for path in sorted(_SOURCES.glob("*.c"))]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shim")
        command: list[str | Path] = ["cc", *_OPTIONS, "-I", _SOURCES, "-o", output, "-x", "c", "-"]
        _run(command, "\n".join(source).encode(), TMPDIR=folder)
        return output.read_bytes()


def _run(command: Sequence[str | os.PathLike[str]], given: bytes = b"", **variables: str) -> bytes:
    try:
        done = subprocess.run(
            command,
            input=given,
            env={"PATH": os.environ.get("PATH", os.defpath), **variables},
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
        if done.returncode == 0:
            return done.stdout
        cause = done.stderr.decode(errors="replace").strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise Unavailable(
        f"A bundle for Gramine needs a C compiler, and `{command[0]}` failed: {cause}",
        "Install gcc and libc6-dev.",
    )


def _list(names: Iterable[str]) -> str:
    return _string("".join(f"{each}\0" for each in names))


def _string(text: str | bytes) -> str:
    """A C string with every byte as an escape, so that no name is pasted into syntax."""
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
