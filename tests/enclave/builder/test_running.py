"""Inside a bundle, Python behaves as it does outside, except that imports follow the index."""

import io
import json
import signal
import subprocess
import sys
import zipfile

import pytest

from attest.base.certificates import Credential
from enclave.bundle.stage import stage
from enclave.jail.spec import Mount
from tests.enclave.builder.support import (
    WITH_REQUIREMENTS,
    build_without_broker,
    run,
    write_agent,
    write_files,
    write_wheel,
)

# Each is run both inside and by plain Python, and must say and return the same.
ALIKE = {
    "main.py": """
        import sys
        print(__name__, __file__, __spec__, __package__, sys.argv, sys.path[0])
        print(sorted(globals()), sys.modules["__main__"].__dict__ is globals())
        print(sys.flags.isolated, sys.flags.no_site, sys.flags.safe_path, callable(exit))
    """,
    "raises.py": "import package.broken",
    "bad_syntax.py": "def (",
    "imports_bad_syntax.py": "import bad_syntax",
    "in_stdlib.py": "import json\njson.loads('{')",
    "missing.py": "import enclave",
    "exits.py": "raise SystemExit(7)",
    "exits_with_text.py": "raise SystemExit('no luck')",
    "interrupted.py": "import atexit\natexit.register(print, 'bye')\nraise KeyboardInterrupt",
    "hooked.py": "import sys\nsys.excepthook = lambda *e: print(e[2].tb_next, sys.exc_info())\n1/0",
    "lingers.py": """
        import atexit, threading
        atexit.register(print, "last")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("after"))).start()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    """,
    "shadows/main.py": """
        import attest.wire, enclave, json, secrets
        print(attest.wire.WHOSE, enclave.WHOSE, json.WHOSE, secrets.WHOSE)
    """,
    "lists.py": """
        import importlib.resources, inspect, pkgutil, sys, package, spaced.part
        print([(each.name, each.ispkg) for each in pkgutil.iter_modules(package.__path__)])
        print(pkgutil.get_data("package", "data.txt"), inspect.getsource(spaced.part))
        print(importlib.resources.files("package").joinpath("data.txt").read_text())
        sys.path[:0] = ["./shadows/../shadows/attest", "zipped.zip/inner"]
        import wire, zipped
        print(wire.WHOSE, zipped.WHOSE)
    """,
}
AUTHORITY = Credential.create("Own CA", ca=True)
OWN = "WHOSE = 'the agent'\n"
SUPPORTING = {
    "package/__init__.py": "",
    "package/__main__.py": "import sys\nprint(__spec__.name, sys.argv, sys.path[0])\n1/0\n",
    "package/broken.py": "def fail():\n    raise ValueError('boom')\nfail()\n",
    "package/inner/__init__.py": "",
    "package/data.txt": "data",
    "spaced/part.py": OWN,
    **{f"shadows/{name}.py": OWN for name in ("enclave", "json", "secrets", "attest/wire")},
}
INSIDE = {
    "ordinary.py": """
        import asyncio, bz2, ctypes, lzma, multiprocessing, os, pwd, sqlite3, subprocess, sys

        def loader(_):
            import json, tool
            return type(json.__loader__).__name__, sys.flags.no_site, sys.pth_ran

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.map(loader, [0])[0])
            code = "import ssl, tool; print(type(ssl.__loader__).__name__, flush=True)"
            sys.stdout.flush()
            for command in (["python"], [sys.executable, "-I"], ["python3", "-O"]):
                subprocess.run([*command, "-c", code], env={}, check=True)
            subprocess.run(["tool", "a b"], env={}, check=True)
            subprocess.run(["old-tool"], check=True)
            print(sqlite3.connect(":memory:").execute("select 6 * 7").fetchone()[0])
            print(asyncio.run(asyncio.to_thread(pwd.getpwuid, os.getuid())).pw_name, "é")
    """,
    "order.py": """
        import sys
        print({"site", "sitecustomize", "tool"} & sys.modules_before_the_agent, sys.pth_ran)
        print([name for name in sys.modules if name.startswith(("enclave", "attest"))])
    """,
    "roots.py": """
        import certifi, json, os, ssl
        os.environ.clear()
        contexts = ssl.create_default_context(), ssl.create_default_context(cafile=certifi.where())
        print(json.dumps([[der.hex() for der in c.get_ca_certs(True)] for c in contexts]))
    """,
    "guarded.py": """
        import sys
        try:
            __import__(sys.argv[1])
        except BaseException as error:
            print(type(error).__name__)
    """,
    "generated.py": "import sys\nsys.path.append('/app/out')\nimport planted\n",
    "package/guard.py": "print('guarded')\n",
}
TOOL = {
    "tool.py": "import sys\ndef main():\n    print('tool', sys.argv[1:])\n",
    "tool.pth": "import sys; sys.pth_ran = True\n",
    "sitecustomize.py": "",
    "INFO/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
    "tool-1.0.data/scripts/old-tool": "#!python\nprint('old tool')\n",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base = tmp_path_factory.mktemp("running")
    write_wheel(base / "wheels", "tool", "1.0", TOOL)
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("inner/zipped.py", OWN)
    manifest = WITH_REQUIREMENTS + (
        '[[files]]\npath = "/app/out"\nmode = "read"\n'
        '[[network]]\nhost = "api.example.com"\nca = "ca.pem"\n'
    )
    files = {
        "enclave.toml": manifest,
        "requirements.txt": "--find-links ../wheels\ntool\n",
        "zipped.zip": zipped.getvalue(),
        "ca.pem": AUTHORITY.certificate_pem,
    }
    return write_agent(base / "agent", files | ALIKE | SUPPORTING | INSIDE)


@pytest.fixture(scope="module")
def bundle(folder):
    return build_without_broker(folder)


@pytest.mark.parametrize("entry", [*ALIKE, "package"])
def test_the_agent_runs_as_under_plain_python(folder, bundle, entry):
    words = [entry] if entry.endswith(".py") else ["-m", entry]
    with stage(bundle.path) as staged:
        stdlib = next(staged.root.glob("usr/lib*/python3*/os.py")).parent.relative_to(staged.root)
    outside = subprocess.run(
        [sys._base_executable, "-B", "-s", *words, "an argument"],
        cwd=folder,
        capture_output=True,
        text=True,
        env={},
    )

    def as_inside(text):
        own_stdlib = json.__path__[0].removesuffix("/json")
        return text.replace(str(folder), "/app").replace(own_stdlib, f"/{stdlib}")

    inside = run(bundle, entry, "an argument")
    assert (inside.stdout, inside.stderr) == (as_inside(outside.stdout), as_inside(outside.stderr))
    assert inside.returncode == {-signal.SIGINT: 130}.get(outside.returncode, outside.returncode)
    assert inside.stdout or inside.returncode


def test_children_find_their_libraries_and_get_the_same_importer(bundle):
    done = run(bundle, "ordinary.py")
    assert done.stdout.splitlines() == [
        *["PackLoader 0 True"] * 2,
        *["PackLoader", "PackLoader", "SourceLoader"],
        *["tool ['a b']", "old tool", "42", "agent é"],
    ], done.stderr


def test_startup_hooks_wait_for_the_agent_and_our_modules_leave(bundle):
    assert run(bundle, "order.py").stdout == "set() True\n[]\n"


def test_the_manifests_ca_is_trusted_by_default_and_through_certifi(bundle):
    own = AUTHORITY.certificate.subject.public_bytes().hex()
    by_default, through_certifi = json.loads(run(bundle, "roots.py").stdout)
    assert any(own in root for root in by_default)
    assert len(by_default) > 50
    assert by_default == through_certifi


def test_a_module_that_the_host_adds_does_not_exist(bundle, tmp_path):
    write_files(tmp_path, {"__init__.py": "", "planted.py": "print('planted')"})
    done = run(bundle, "guarded.py", "package.planted", mounts=[Mount(tmp_path, "/app/package")])
    assert done.stdout == "ModuleNotFoundError\n"


@pytest.mark.parametrize("guard", [{}, {"guard.py": "print('swapped')\n"}])
def test_a_module_that_the_host_removes_or_changes_stops_the_run(bundle, tmp_path, guard):
    write_files(tmp_path, {"__init__.py": "", **guard})
    done = run(bundle, "guarded.py", "package.guard", mounts=[Mount(tmp_path, "/app/package")])
    assert (done.returncode, done.stdout) == (125, "")
    assert "'/app/package/guard.py' is missing or is not what was measured" in done.stderr


def test_changed_bytecode_never_runs(bundle):
    pack = "/enclave/modules/stdlib.pack"
    with stage(bundle.path) as staged:
        data = (staged.root / pack[1:]).read_bytes()
    changed = data.replace(b"Gur Mra bs Clguba", b"Gur Mra bs Pythba")  # in the module `this`
    assert changed != data
    assert run(bundle, "guarded.py", "csv", files={pack: changed}).returncode == 0
    done = run(bundle, "guarded.py", "this", files={pack: changed})
    assert (done.returncode, done.stdout) == (125, "")
    assert pack in done.stderr


def test_a_hosts_folder_is_imported_from_only_if_the_agent_asks(bundle, tmp_path):
    mounts = [Mount(write_files(tmp_path, {"planted.py": "print('planted')"}), "/app/out")]
    assert run(bundle, "guarded.py", "out.planted", mounts=mounts).stdout == "ModuleNotFoundError\n"
    assert run(bundle, "generated.py", mounts=mounts).stdout == "planted\n"
