"""For `enclave doctor`: really starts this machine's Gramine, in the jail, on a small program."""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from attest.errors import Problem
from enclave.backends.gramine import places
from enclave.backends.gramine.installation import INSTALL_REMEDY, Installation
from enclave.base.checks import Check
from enclave.config import Limits
from enclave.jail.launch import start_jail
from enclave.jail.spec import JailSpec, Mount

_NAME = "gramine-direct"
_SECONDS = 60
_MAX_OUTPUT_BYTES = 4096
# glibc is itself a program, which prints its version. So the trial needs no other.
_PROGRAM, _SAYS = "/lib64/libc.so.6", "GNU C Library"


def trial(gramine: Installation) -> Check:
    """Whether a program starts and ends well under gramine-direct."""
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller's may have a loop of its own
            code, said = thread.submit(asyncio.run, _launch(gramine)).result()
    except Problem as problem:
        return Check(_NAME, False, problem.cause, problem.remedy)
    if code == 0 and _SAYS in said:
        return Check(_NAME, True, "ran a program under Gramine, in the jail")
    last_words = said.strip().rpartition("\n")[2]
    return Check(_NAME, False, f"Gramine ended with {code}: {last_words}", INSTALL_REMEDY)


async def _launch(gramine: Installation) -> tuple[int, str]:
    glibc = f"{places.INSTALLATION}/{places.GLIBC}"
    manifest = {
        "libos": {"entrypoint": _PROGRAM},
        "loader": {
            "entrypoint": {
                "uri": f"file:{places.INSTALLATION}/{places.LIBRARY_OS}",
                "sha256": gramine.files[places.LIBRARY_OS],
            },
            "argv": [_PROGRAM],
            "log_level": "error",
        },
        "fs": {"mounts": [{"path": "/lib64", "uri": f"file:{glibc}"}]},
        "sgx": {"allowed_files": [f"file:{glibc}/"]},
    }
    here, tools = places.WORKING_FOLDER, f"{places.INSTALLATION}/direct"
    with tempfile.TemporaryFile() as output:
        spec = JailSpec(
            [f"{here}/{tools}/loader", f"{here}/{tools}/libpal.so", "init", places.APPLICATION],
            cwd=here,
            mounts=[
                Mount(Path(gramine.folder), f"{here}/{places.INSTALLATION}", trusted=True),
                Mount(Path(places.TOPOLOGY), places.TOPOLOGY, trusted=True),
            ],
            files={f"{here}/{places.APPLICATION}.manifest": gramine.render(manifest).encode()},
            limits=Limits(time=_SECONDS),
            stdout=output.fileno(),
            stderr=output.fileno(),
        )
        async with start_jail(spec) as jail:
            code = (await jail.wait()).code
        output.seek(0)
        return code, output.read(_MAX_OUTPUT_BYTES).decode(errors="replace")
