"""Compiles the shim for one bundle."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from attest.errors import Unavailable
from enclave.backends.gramine import places, translate
from enclave.config import BundleConfig
from enclave.guest import importer, shim
from enclave.guest.shim.differences import DIFFERENCES

_SOURCES = Path(shim.__file__).with_name("native")
# The shim is loaded before any C library, and nothing relocates it.
_OPTIONS = (
    *("-O1", "-ffreestanding", "-nostdlib", "-static-pie", "-fPIE", "-fno-stack-protector"),
    *("-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-ident", "-s", "-Wl,--build-id=none"),
)
_TIMEOUT_SECONDS = 300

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


def entry_to_table(library_os: Path) -> int:
    """How far Gramine's table of system calls lies from their entry, whose address the shim has."""
    lines = _run(["nm", "--portability", "--defined-only", library_os]).splitlines()
    addresses = {words[0]: words[2] for words in map(bytes.split, lines)}
    try:
        table, entry = addresses[b"libos_syscall_table"], addresses[b"libos_syscall_entry"]
    except KeyError:
        raise Unavailable(
            f"{library_os} has been stripped of its symbols, and the build needs two of them.",
            "Install Gramine's own package, which keeps them, or build it without stripping.",
        ) from None
    return int(table, 16) - int(entry, 16)


def compile_shim(config: BundleConfig, gramine: Path) -> bytes:
    """Return the shim as a program. The same sources, folders and compiler give the same bytes."""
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
        "HAS_EDMM": int(config.enclave_settings.edmm),
        "ALIASES": _list(path for pair in aliases(gramine / places.GLIBC).items() for path in pair),
        "ENTRY_TO_TABLE": entry_to_table(gramine / places.LIBRARY_OS),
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
