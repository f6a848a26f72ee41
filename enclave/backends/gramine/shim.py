"""Compiles the shim that runs in each of an agent's processes under Gramine."""

import os
import subprocess
import tempfile
from pathlib import Path

from attest.errors import Unavailable
from enclave.backends.gramine import places
from enclave.backends.gramine.translate import (
    descriptor_limit,
    folders_in_memory,
    folders_of_the_host,
)
from enclave.config import BundleConfig
from enclave.guest import shim

_SOURCES = Path(shim.__file__).parent
# It is loaded before any C library, and nothing relocates it.
_OPTIONS = (
    *("-O1", "-ffreestanding", "-nostdlib", "-static-pie", "-fPIE", "-fno-stack-protector"),
    *("-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-ident", "-s", "-Wl,--build-id=none"),
)
_TIMEOUT_SECONDS = 300


def compile_shim(config: BundleConfig) -> bytes:
    """Return the shim as a program. The same sources, folders and compiler give the same bytes."""
    in_memory = [*folders_in_memory(config), shim.CONSOLE]
    of_the_host = folders_of_the_host(config, "write")
    settings = {
        **{f"OP_{name.upper()}": number for number, name in enumerate(shim.OPERATIONS)},
        "MAX_PAYLOAD_BYTES": shim.MAX_PAYLOAD_BYTES,
        "MAX_DESCRIPTORS": descriptor_limit(config),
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
    source += [f'#include "{path.name}"' for path in sorted(_SOURCES.glob("*.c"))]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "shim")
        try:
            done = subprocess.run(
                ["cc", *_OPTIONS, "-I", _SOURCES, "-o", output, "-x", "c", "-"],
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
