"""Runs the interpreter that goes into a bundle: to describe itself, and to compile modules."""

import marshal
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from attest.errors import Unavailable
from enclave.bundle.index import FOLDER
from enclave.bundle.layers import PLAIN_MARSHAL, Layer

GUEST_PREFIX = "/usr"

_PROBE_SCRIPT = """
import _imp, importlib.util, json, os, platform, site, ssl, sys, sysconfig
data = sysconfig._get_sysconfigdata_name()
print(json.dumps({
    "executable": os.path.realpath(sys.executable),
    "version": platform.python_version(),
    "platform": f"{sys.implementation.name} on {sys.platform}-{os.uname().machine}",
    "prefix": sys.base_prefix,
    "stdlib": os.path.dirname(os.__file__),
    "extensions": next(path for path in sys.path if path.endswith("lib-dynload")),
    "libdir": sys.platlibdir,
    "site_packages": site.getsitepackages(["/usr"])[0],
    "cache_tag": sys.implementation.cache_tag,
    "magic": importlib.util.MAGIC_NUMBER.hex(),
    "ca_file": ssl.get_default_verify_paths().openssl_cafile,
    "sysconfig_module": data,
    "sysconfig": __import__(data).build_time_vars,
}))
"""

# Bytecode depends on which strings the compiling process has interned. So fresh processes do it,
# and which of them gets which file does not depend on the machine.
_SHARDS = 4
_FILES_PER_SHARD = 50
_COMPILER = """
import marshal, sys
def compiled(path, source):
    try:
        return marshal.dumps(compile(source, path, "exec", dont_inherit=True))
    except (SyntaxError, ValueError, RecursionError):
        return None
marshal.dump([compiled(*job) for job in marshal.loads(sys.stdin.buffer.read())], sys.stdout.buffer)
"""


class Interpreter(msgspec.Struct, frozen=True):
    """A Python. Paths are this machine's, except for `site_packages` and the `guest_` ones."""

    executable: str
    version: str
    platform: str
    prefix: str
    stdlib: str
    extensions: str
    libdir: str
    site_packages: str
    cache_tag: str
    magic: str
    ca_file: str
    sysconfig_module: str
    sysconfig: dict[str, str | int | None]

    @property
    def guest_stdlib(self) -> str:
        return f"{GUEST_PREFIX}/{self.libdir}/{os.path.basename(self.stdlib)}"

    @property
    def guest_ca_file(self) -> str:
        """Where this interpreter's OpenSSL looks for roots when no variable tells it."""
        return self.ca_file.replace(self.prefix, GUEST_PREFIX) if self.is_conda else self.ca_file

    @property
    def is_conda(self) -> bool:
        return os.path.isdir(f"{self.prefix}/conda-meta")


def probe(executable: str | None = None) -> Interpreter:
    """Describe an interpreter: by default our own, outside any virtual environment."""
    executable = os.path.realpath(executable or getattr(sys, "_base_executable", sys.executable))
    answer = _run_isolated(executable, _PROBE_SCRIPT, cached=True)
    found = msgspec.json.decode(answer, type=Interpreter)
    if found.platform != "cpython on linux-x86_64":
        raise Unavailable(
            f"Bundles hold CPython for Linux on x86-64; this is {found.platform}.",
            "Build on such a machine, or in such a container.",
        )
    return found


def compile_modules(layer: Layer, root: str, interpreter: Interpreter) -> dict[str, bytes]:
    """Return bytecode by path. A file that does not compile is left to fail when imported."""
    jobs = [
        (entry.path, layer.read(entry))
        for entry in sorted(layer.within(root), key=lambda entry: entry.path)
        if entry.path.endswith(".py") and entry.mode != FOLDER
    ]

    def compile_shard(shard: list[tuple[str, bytes]]) -> dict[str, bytes]:
        request = marshal.dumps(shard, PLAIN_MARSHAL)
        blobs = marshal.loads(_run_isolated(interpreter.executable, _COMPILER, request))  # noqa: S302
        return {path: blob for (path, _), blob in zip(shard, blobs, strict=True) if blob}

    count = min(_SHARDS, len(jobs) // _FILES_PER_SHARD + 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        shards = pool.map(compile_shard, [jobs[start::count] for start in range(count)])
        return {path: blob for shard in shards for path, blob in shard.items()}


def compile_folder(folder: Path, interpreter: Interpreter) -> None:
    """Write bytecode beside each module, without running any `.pth` file there, as uv would."""
    code = f"import compileall; compileall.compile_dir({str(folder)!r}, quiet=2)"
    _run_isolated(interpreter.executable, code, cached=True)


def _run_isolated(executable: str, code: str, stdin: bytes = b"", *, cached: bool = False) -> bytes:
    """Run `code` where neither variables nor, unless `cached`, old `.pyc` files can sway it."""
    options = [] if cached else ["-X", f"pycache_prefix={os.devnull}"]
    loader = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    done = subprocess.run(
        [executable, "-S", "-P", "-B", "-X", "utf8", *options, "-c", code],
        input=stdin,
        capture_output=True,
        env={"PYTHONHASHSEED": "0", **loader},
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Unavailable(
            f"{executable} cannot go into a bundle: {cause or f'exit code {done.returncode}'}.",
            "Use a complete CPython, 3.11 or later, that has `ssl`.",
        )
    return done.stdout
