"""An agent that reports on the parts of Python that versions and builds do differently."""

import importlib
import json
import sys
import warnings

GLOBALS = sorted(globals())
# Bundles leave these out. The last two open a browser and print.
LEFT_OUT: str = "idlelib tkinter _tkinter turtle turtledemo ensurepip antigravity this"


def square(number: int) -> int:
    return number * number


def python(*words):
    import subprocess

    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def interpreter():
    import sysconfig

    names = [name for name in dir(sys.flags) if name[0] != "_" and name not in ("utf8_mode", "of")]
    flags = {name: getattr(sys.flags, name) for name in names if not hasattr(tuple, name)}
    return sys.version, GLOBALS, flags, sysconfig.get_config_var("EXT_SUFFIX")


def modules():
    """Extensions find their libraries: conda's by an RPATH, which leads nowhere in a bundle."""
    failed = []
    with warnings.catch_warnings(action="ignore"):
        for name in sorted(sys.stdlib_module_names - {*LEFT_OUT.split()}):
            try:
                importlib.import_module(name)
            except ImportError:
                failed.append(name)
    return failed


def libraries():
    import hashlib
    import sqlite3
    import ssl
    import zlib
    import zoneinfo

    digests = {name: hashlib.new(name).digest_size for name in hashlib.algorithms_available}
    versions = ssl.OPENSSL_VERSION, sqlite3.sqlite_version, zlib.ZLIB_RUNTIME_VERSION
    has_roots = ssl.create_default_context().cert_store_stats()["x509_ca"] > 100
    return versions, digests, has_roots, str(zoneinfo.ZoneInfo("Asia/Tokyo"))


def annotations():
    """From 3.14 they are evaluated late, and a module's only if it has no `__annotations__` yet."""
    import typing

    return [str(typing.get_type_hints(each)) for each in (square, sys.modules[__name__])]


def files():
    """Versions reach the system by different calls, and Gramine's view must know each."""
    import pathlib
    import shutil
    import tempfile

    package = pathlib.Path(json.__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        copy = pathlib.Path(scratch, "copy")
        shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(copy / "scanner.py", copy / "again.py")
        if sys.version_info >= (3, 14):
            (package / "decoder.py").copy(copy / "third.py")
        sizes = {path.name: len(path.read_bytes()) for path in copy.glob("*.py")}
    return sizes, sorted(path.name for path in package.rglob("*.py") if path.is_file())


def imports():
    import importlib.resources
    import importlib.util
    import inspect
    import pkgutil

    return (
        importlib.resources.files("json").joinpath("tool.py").read_text()[:40],
        [each.name for each in pkgutil.iter_modules(json.__path__)],
        importlib.util.find_spec("json.decoder").loader.get_source("json.decoder")[:40],
        importlib.reload(json).__name__,
        importlib.invalidate_caches(),
        inspect.getsource(json.loads)[:40],
    )


def pools():
    """By the default start method, which from 3.14 is forkserver."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as pool:
        return multiprocessing.get_start_method(), list(pool.map(square, range(4)))


def event_loop():
    """Each version waits for children in another way."""
    import asyncio

    async def main():
        child = await asyncio.create_subprocess_shell("echo ran; exit 3", stdout=-1)
        return str(await child.communicate()), child.returncode, await asyncio.to_thread(square, 3)

    return asyncio.run(main())


def children():
    code, _, trace = python("-c", "import json; json.loads('{')")
    lines = [line.rpartition("/")[2] for line in trace.splitlines()]
    return code, lines, python("-W", "error", "-m", "json.tool", "--help")[::2]


def subinterpreters():
    if sys.version_info < (3, 14):
        return None
    from concurrent.futures import InterpreterPoolExecutor

    with InterpreterPoolExecutor(1) as pool:
        return pool.submit(eval, "__import__('decimal').Decimal(3).__str__()").result()


PARTS = (
    interpreter,
    annotations,
    files,
    imports,
    pools,
    event_loop,
    children,
    subinterpreters,
    libraries,
    modules,
)

if __name__ == "__main__":
    found = {}
    for part in PARTS:
        try:
            found[part.__name__] = part()
        except Exception as error:  # noqa: BLE001
            found[part.__name__] = {"failed": repr(error)}
    print(json.dumps(found))
