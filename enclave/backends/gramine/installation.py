"""Finds this machine's Gramine, and calls its `graminelibos` from any virtual environment."""

import hashlib
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.backends.gramine import places
from enclave.config import BundleConfig, Gramine

SUPPORTED = "1.9"
INSTALL_REMEDY = f"Install Gramine {SUPPORTED}, as docs/how-to/run-on-sgx.md describes."
TIMEOUT_SECONDS = 600

_BRIDGE = str(Path(__file__).with_name("bridge.py"))
_SHEBANG = re.compile(r"\A#!\s*(?:\S*/env\s+)?(\S*python\S*)")
_MAX_SHEBANG_BYTES = 256
# Gramine keeps its TLS and RA-TLS libraries beside glibc. Nothing in a bundle loads them.
_GLIBC_FILE = re.compile(r"(?!lib(mbed|ra_tls|secret_prov))[\w-]+\.so\.\d+")


class Installation(msgspec.Struct, frozen=True):
    """The Gramine on this machine, and the calls that need its Python bindings."""

    version: str
    folder: str
    python: tuple[str, ...]  # an interpreter, then the folders to add to its path
    files: dict[str, str]  # the SHA-256 of all that goes into an enclave, by path below `folder`

    @property
    def build(self) -> str:
        """Two installations give the same MRENCLAVE exactly when this is the same."""
        return hashlib.sha256(msgspec.json.encode(self.files, order="sorted")).hexdigest()

    def modules(self) -> dict[str, str]:
        """The file of graminelibos, and of each package that it imports, by name."""
        return _call(self.python, "modules", {})

    def render(self, manifest: dict[str, Any]) -> str:
        return str(_call(self.python, "render", manifest)["manifest"])

    def unsigned_sigstruct(self, manifest: str) -> bytes:
        return bytes.fromhex(_call(self.python, "measure", {"manifest": manifest})["sigstruct"])


def gramine_of(config: BundleConfig) -> Gramine:
    """Return the Gramine that a bundle was packaged for."""
    if config.gramine is None:
        raise BadInput(
            "This bundle has no Gramine manifest, which gramine-direct and gramine-sgx need.",
            "Build it with `enclave build --gramine`.",
        )
    return config.gramine


def find_signing_tool() -> Path:
    """Return `gramine-sgx-sign` on PATH, from which the rest of Gramine is found."""
    for folder in os.get_exec_path():
        tool = Path(folder, "gramine-sgx-sign")
        if tool.is_absolute() and os.access(tool, os.X_OK):
            return tool
    raise Unavailable("Gramine is not installed: gramine-sgx-sign is not on PATH.", INSTALL_REMEDY)


def find_gramine() -> Installation:
    """Find and hash this machine's Gramine, or raise Unavailable."""
    python, described = _find_bindings(find_signing_tool())
    version, folder = described["version"], Path(described["folder"])
    if not re.match(rf"{re.escape(SUPPORTED)}(?!\d)", version):
        raise Unavailable(
            f"Gramine {version} is installed, and this release supports {SUPPORTED} alone.",
            INSTALL_REMEDY,
        )
    try:
        glibc = filter(_GLIBC_FILE.fullmatch, sorted(os.listdir(folder / places.GLIBC)))
        names = [places.SGX_PAL, places.LIBRARY_OS, *(f"{places.GLIBC}/{name}" for name in glibc)]
        files = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
    except OSError as error:
        raise Unavailable(
            f"Gramine's installation is incomplete: {error.filename}: {error.strerror}.",
            INSTALL_REMEDY,
        ) from None
    return Installation(version, str(folder), python, files)


def _find_bindings(tool: Path) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Gramine's own tools must import them, so look where those would."""
    prefix = tool.resolve().parent.parent
    search = [*map(Path, os.environ.get("PYTHONPATH", "").split(":"))]
    search += sorted(prefix.glob("lib*/python3*/*-packages"))
    folders = [str(f) for f in search if f.is_absolute() and os.path.isdir(f / "graminelibos")]
    with open(tool, "rb") as file:
        shebang = _SHEBANG.findall(os.fsdecode(file.readline(_MAX_SHEBANG_BYTES)))
    failures = []
    # `env python3` finds a virtual environment's, which lacks them.
    for interpreter in dict.fromkeys([*shebang, "/usr/bin/python3"]):
        python = (interpreter, *folders)
        try:
            return python, _call(python, "describe", {})
        except Unavailable as failure:
            failures.append(failure)
    raise failures[0]


def _call(python: tuple[str, ...], action: str, request: dict[str, Any]) -> dict[str, Any]:
    interpreter, *folders = python
    try:
        done = subprocess.run(
            [interpreter, "-E", _BRIDGE, action, *folders],
            input=msgspec.json.encode(request),
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
        if done.returncode == 0:
            return msgspec.json.decode(done.stdout, type=dict[str, Any])
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except (OSError, subprocess.TimeoutExpired, msgspec.MsgspecError) as error:
        cause = str(error)
    raise Unavailable(
        f"Gramine's graminelibos failed under {interpreter}: {cause}",
        "Check that `gramine-sgx-sign --help` works. If it does not, reinstall Gramine.",
    )
