"""Run as a script by the Python for which Gramine is installed: a JSON request in, a reply out.

That Python may be older than ours, and has none of our packages.
"""

import datetime
import json
import sys
import tempfile

_AT_START = set(sys.modules)
_SIGNING_DATE = datetime.date(2000, 1, 1)  # fixed, so that a rebuild asks for the same signature


def describe(request: "dict[str, object]") -> "dict[str, object]":
    """Return Gramine's version and its folder."""
    import graminelibos

    return {"version": graminelibos.__version__, "folder": graminelibos._CONFIG_PKGLIBDIR}


def modules(request: "dict[str, object]") -> "dict[str, object]":
    """Where the packages lie that the other actions import, but for the standard library's."""
    import sysconfig

    import graminelibos  # noqa: F401
    import tomli_w  # noqa: F401

    stdlib = sysconfig.get_path("stdlib") + "/"
    files = {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
    return {
        name: file
        for name, file in files.items()
        if file
        and "." not in name
        and name not in _AT_START
        and ("-packages/" in file or not file.startswith(stdlib))
    }


def render(request: "dict[str, object]") -> "dict[str, object]":
    """Write a manifest as gramine-sgx-sign would, once Gramine's own schema has accepted it."""
    import graminelibos
    import tomli_w

    manifest = graminelibos.Manifest(tomli_w.dumps(request))
    manifest.check()
    return {"manifest": manifest.dumps()}


def measure(request: "dict[str, object]") -> "dict[str, object]":
    """Return the unsigned SIGSTRUCT of a manifest, which holds its MRENCLAVE."""
    import graminelibos

    with tempfile.NamedTemporaryFile() as file:
        file.write(str(request["manifest"]).encode())
        file.flush()
        unsigned = graminelibos.get_tbssigstruct(file.name, _SIGNING_DATE)
    return {"sigstruct": unsigned.to_bytes().hex()}


if __name__ == "__main__":
    sys.path[:1] = sys.argv[2:]  # in place of this file's folder
    action = {each.__name__: each for each in (describe, modules, render, measure)}[sys.argv[1]]
    json.dump(action(json.load(sys.stdin)), sys.stdout)
