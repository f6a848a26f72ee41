"""Calls one hook of a build backend, in a jail with no network.

The backend sees a copy of its package, its own environment, the interpreter, and the system's
programs, libraries and headers. Paths, variables and times are fixed, so that its wheel can be too.
"""

import asyncio
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from attest.base.text import printable
from attest.errors import BadInput
from enclave.builder.packages.pyproject import BuildSystem
from enclave.builder.packages.uv import MAX_MESSAGE, without_credentials
from enclave.builder.python import Interpreter
from enclave.config import Limits
from enclave.jail.defaults import jail_defaults
from enclave.jail.launch import start_jail
from enclave.jail.spec import Exit, JailSpec, Mount

EPOCH = 315532800  # 1980, the earliest time in a zip file
MAX_SECONDS = 3600
MAX_FILE_BYTES = 8 * 2**30
REQUIRES_FILE = "requires.json"

_SOURCE, _OUTPUT, _ENVIRONMENT = "/build/source", "/build/output", "/build/environment"
# Not a whole prefix: /usr/src and a home's .local hold projects and credentials.
_PREFIX_PARTS = ("bin", "include", "lib", "lib64", "libexec")
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/share", "/etc/alternatives", "/etc/ld.so.cache")
_VARIABLES = {
    "PATH": f"{_ENVIRONMENT}/bin:/usr/local/bin:/usr/bin:/bin",
    "HOME": "/tmp",  # noqa: S108 (the jail's own)
    "LC_ALL": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "SOURCE_DATE_EPOCH": str(EPOCH),
}
_VERSION_VARIABLES = (
    *("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION"),
    *("POETRY_DYNAMIC_VERSIONING_BYPASS", "UV_DYNAMIC_VERSIONING_BYPASS"),
)
_CALL = f"""
import functools, importlib, json, os, sys
hook, name, *folders = sys.argv[1:]
del sys.argv[1:]
sys.path[:0] = map(os.path.abspath, folders)
module, _, inner = name.partition(":")
backend = functools.reduce(getattr, filter(None, inner.split(".")), importlib.import_module(module))
if hook == "build_wheel":
    backend.build_wheel({_OUTPUT!r})
else:
    with open("{_OUTPUT}/{REQUIRES_FILE}", "w") as file:
        json.dump(list(getattr(backend, hook, list)()), file)
"""


class Backend(msgspec.Struct, frozen=True):
    """A package's backend, installed in the virtual environment at `environment`."""

    package: str  # for messages
    system: BuildSystem
    python: Interpreter
    environment: Path
    version: str | None  # the package's, for a backend that would ask Git
    step: Callable[[str], None]  # raises once the build has been cancelled

    def call(self, hook: str, source: Path, output: Path) -> None:
        """Run `hook`, which may change `source`, and which leaves its result in `output`."""
        words = [hook, self.system.build_backend, *self.system.backend_path]
        loader = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        told = dict.fromkeys(_VERSION_VARIABLES, self.version) if self.version else {}
        with tempfile.TemporaryFile() as log:
            spec = JailSpec(
                argv=[f"{_ENVIRONMENT}/bin/python", "-P", "-c", _CALL, *words],
                env=_VARIABLES | loader | told,
                cwd=_SOURCE,
                mounts=[
                    *(Mount(Path(path), path, trusted=True) for path in self._system_paths()),
                    Mount(self.environment, _ENVIRONMENT, trusted=True),
                    Mount(source.resolve(), _SOURCE, writable=True),
                    Mount(output.resolve(), _OUTPUT, writable=True),
                ],
                limits=Limits(time=MAX_SECONDS),
                defaults=jail_defaults(),
                stdout=log.fileno(),
                stderr=log.fileno(),
            )
            end = asyncio.run(self._run(spec))
            if end.code:
                log.seek(max(0, log.seek(0, os.SEEK_END) - MAX_MESSAGE))
                said = printable(without_credentials(log.read().decode(errors="replace"))).strip()
                how = f"reached its limit on {end.limit}" if end.limit else "failed"
                raise BadInput(
                    f"The build backend of {self.package} {how}. It says:\n{said}",
                    "It runs with no network, and sees only the files of its package that may "
                    "enter a bundle. If it needs more, build a wheel yourself and require that.",
                )

    def _system_paths(self) -> list[str]:
        prefixes = "/usr", "/usr/local", self.python.prefix
        paths = {*_SYSTEM, *(f"{prefix}/{part}" for prefix in prefixes for part in _PREFIX_PARTS)}
        paths.add(os.path.dirname(self.python.executable))
        inside = {path for path in paths if any(path.startswith(f"{other}/") for other in paths)}
        return sorted(filter(os.path.exists, paths - inside))

    async def _run(self, spec: JailSpec) -> Exit:
        async with start_jail(spec) as jail:
            jail.cap_file_size(MAX_FILE_BYTES)
            ending = asyncio.ensure_future(jail.wait())
            while not (await asyncio.wait([ending], timeout=0.1))[0]:
                self.step("")
            return ending.result()
