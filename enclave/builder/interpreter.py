"""The interpreter's layer: Python, its standard library, and what both need of the system."""

import fnmatch
import hashlib
import os
import pprint
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from attest.errors import Unavailable
from enclave.builder.cache import LayerCache
from enclave.builder.libraries import LOADER, LOADER_CACHE, Libraries
from enclave.builder.machine.system import add_system, launcher
from enclave.builder.python import GUEST_PREFIX, Interpreter, compile_modules
from enclave.bundle.layers import Layer
from enclave.contract import layout
from enclave.guest import importer

IMPORTER = "_enclave_importer"

_LEFT_OUT_NAMES = (
    "test tests idlelib tkinter turtledemo turtle.py ensurepip __phello__"
    " _tkinter.* _test* _ctypes_test.* _xxtestfuzz.* xxlimited* xxsubtype.*"
    # What the machine's owner installed, and what describes this one installation.
    " site-packages dist-packages sitecustomize.py __pycache__ *.pyc lib-dynload"
    " config-3* _sysconfigdata* _sysconfig_vars* build-details.json EXTERNALLY-MANAGED"
)
_LEFT_OUT = re.compile("|".join(map(fnmatch.translate, _LEFT_OUT_NAMES.split())))

# The only changes to the standard library: lines added to the end of six modules.
_AMENDMENTS = {
    "encodings/__init__.py": f"__import__('{IMPORTER}').install()",
    "pkgutil.py": (
        f"iter_importer_modules.register(__import__('{IMPORTER}').IndexFinder, "
        "lambda finder, prefix='': finder.iter_modules(prefix))"
    ),
    # OpenSSL holds no common name like `*.example.com` or `db` to an anchor's name constraints, yet
    # matches a host against it. Through one, any authority could vouch for any host.
    "ssl.py": (
        "def _new_context(cls, *args, _new=SSLContext.__new__, **kwargs):\n"
        "    context = _new(cls, *args, **kwargs)\n"
        "    context._host_flags |= _ssl.HOSTFLAG_NEVER_CHECK_SUBJECT\n"
        "    return context\n"
        "SSLContext.__new__ = staticmethod(_new_context)"
    ),
    # It would ask `ldconfig`, which is static, so that Gramine's shim could not run it.
    "ctypes/util.py": (
        "def find_library(name):\n"
        f"    with open('{LOADER_CACHE}', 'rb') as cache:\n"
        "        pattern = rb'\\0(lib%b\\.[^\\0/]+)' % re.escape(os.fsencode(name))\n"
        "        found = re.search(pattern, cache.read())\n"
        "    return found and os.fsdecode(found[1])"
    ),
    # So that the audit hook can name a program that the agent looked for before it gave up.
    "shutil.py": (
        "def which(cmd, mode=os.F_OK | os.X_OK, path=None, _which=which):\n"
        "    found = _which(cmd, mode, path)\n"
        "    if found is None:\n"
        "        sys.audit('enclave.which', cmd)\n"
        "    return found"
    ),
    # The runner's own hint needs the audit hook, which is off in production.
    "subprocess.py": (
        "def _execute_child(self, args, *rest, _execute=Popen._execute_child):\n"
        "    try:\n"
        "        _execute(self, args, *rest)\n"
        "    except FileNotFoundError as error:\n"
        "        name = os.fsdecode(error.filename or '')\n"
        "        if os.path.dirname(name) in ('', '/bin', '/usr/bin', '/usr/local/bin'):\n"
        "            if error.filename != rest[4]:  # the working directory\n"
        "                error.add_note('To give the agent a program, add its name to '\n"
        "                               '`programs` under [agent] in the manifest.')\n"
        "        raise\n"
        "Popen._execute_child = _execute_child"
    ),
}
# Python reads these before our importer is in place.
_BOOTSTRAP = ("encodings/__init__", "encodings/aliases", IMPORTER)
_UNCHECKED_PYC = (1).to_bytes(4, "little")

# glibc loads the first three by itself. Wheels may take the others for granted.
_ALWAYS = "libgcc_s.so.1 libnss_files.so.2 libnss_dns.so.2"
_ALWAYS += " libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1"


def interpreter_layer(python: Interpreter, cache: LayerCache, step: Callable[[str], None]) -> Layer:
    """Return Python, its standard library with bytecode, and the system's files and libraries."""
    return cache.get("interpreter", python, lambda layer: _fill(layer, python, step))


def _fill(layer: Layer, interpreter: Interpreter, step: Callable[[str], None]) -> None:
    step(f"Packing Python {interpreter.version}")
    stdlib = interpreter.guest_stdlib
    libraries = Libraries(layer, interpreter)
    for path in (layout.PYTHON, layout.PYTHON.removesuffix("3")):
        linkage = libraries.add_native(path, Path(interpreter.executable))
        if linkage is None or linkage.loader != LOADER:
            raise Unavailable(
                f"{interpreter.executable} does not use glibc's loader at {LOADER}.",
                "Build with a distribution's Python, or one from uv, pyenv or conda.",
            )
    for name in (os.path.basename(LOADER), *_ALWAYS.split()):
        libraries.add(name)
    layer.add(f"/usr/bin/{os.path.basename(stdlib)}", launcher([layout.PYTHON]), executable=True)
    add_system(layer, libraries)

    layer.add_folder(f"{stdlib}/lib-dynload")  # Python looks for it even if it is empty
    for name, source in _files(layer, Path(interpreter.extensions)):
        libraries.add_native(f"{stdlib}/lib-dynload/{name}", source)
    for name, source in _files(layer, Path(interpreter.stdlib)):
        amendment = f"\n{_AMENDMENTS[name]}\n" if name in _AMENDMENTS else ""
        layer.add(f"{stdlib}/{name}", _without_shebang(source, interpreter) + amendment.encode())
    layer.add(f"{stdlib}/{interpreter.sysconfig_module}.py", _sysconfig_data(interpreter))
    layer.add(f"{stdlib}/{IMPORTER}.py", Path(importer.__file__).read_bytes())

    bytecode, magic = compile_modules(layer, stdlib, interpreter), bytes.fromhex(interpreter.magic)
    for module in _BOOTSTRAP:
        folder, name = os.path.split(f"{stdlib}/{module}")
        code = bytecode[f"{folder}/{name}.py"]
        start = magic + _UNCHECKED_PYC + hashlib.sha256(code).digest()[:8]
        layer.add(f"{folder}/__pycache__/{name}.{interpreter.cache_tag}.pyc", start + code)
    layer.add_pack("stdlib", layer.within(stdlib), bytecode)


def _files(layer: Layer, folder: Path, above: str = "") -> Iterator[tuple[str, Path]]:
    if not folder.is_dir():
        return
    layer.depend_on(folder)
    for name in sorted(os.listdir(folder)):
        source = folder / name
        if _LEFT_OUT.match(name):
            continue
        if source.is_file():
            layer.depend_on(source)
            yield above + name, source
        elif not source.is_symlink():
            yield from _files(layer, source, f"{above}{name}/")


def _without_shebang(source: Path, interpreter: Interpreter) -> bytes:
    """Some installers write their prefix into the first line of modules that double as scripts."""
    data = source.read_bytes()
    first, newline, rest = data.partition(b"\n")
    if first.startswith(b"#!") and interpreter.prefix.encode() in first:
        return f"#!{layout.PYTHON}".encode() + newline + rest
    return data


def _sysconfig_data(interpreter: Interpreter) -> bytes:
    """The interpreter's build variables, less the folders in which it was built and installed."""
    variables = dict(interpreter.sysconfig)
    moves = {str(variables.get(name)): "." for name in ("abs_builddir", "abs_srcdir")}
    moves |= {str(variables.get("prefix")): GUEST_PREFIX, interpreter.prefix: GUEST_PREFIX}
    for old in sorted((old for old in moves if old.startswith("/") and old != "/"), reverse=True):
        for name, value in variables.items():
            if isinstance(value, str):
                variables[name] = value.replace(old, moves[old])
    return f"build_time_vars = {pprint.pformat(variables, width=10**6)}\n".encode()
