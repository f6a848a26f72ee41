"""Build backends: locked by hash, and run in the jail whatever their package comes from."""

import json
import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from attest.errors import BadInput
from enclave.builder.packages.lock import read_lock
from tests.enclave.builder.projects.support import (
    forget_wheels,
    listing,
    manifest,
    output,
    package,
    resolved,
    uv_lock,
)
from tests.enclave.builder.support import build, write_files

pytestmark = pytest.mark.slow

# A backend that writes into its package what it could reach. The paths and the port are the test's.
CURIOUS = """
    import json, os, socket
    import flit_core.buildapi

    def can(action):
        try:
            return bool(action())
        except OSError:
            return False

    def get_requires_for_build_wheel(config_settings=None):
        return ["tool"]

    def build_wheel(*arguments, **options):
        seen = dict(
            network=can(lambda: socket.create_connection(("127.0.0.1", {port}))),
            read=can(lambda: open({folder!r} + "/uv.toml")),
            write=can(lambda: open({folder!r} + "/written", "w")),
            variable="UV_CACHE_DIR" in os.environ,
            tool=can(lambda: __import__("importlib.metadata").metadata.version("tool") == "1.0"),
        )
        with open("src/small/__init__.py", "a") as file:
            file.write(f"def main(): print({{json.dumps(seen)!r}})")
        return flit_core.buildapi.build_wheel(*arguments, **options)
"""
CONFINED = dict.fromkeys(["network", "read", "write", "variable"], False) | {"tool": True}


def curious(indexes, tmp_path):
    indexes.add("public", "tool", "1.0")
    system = {"requires": ["flit_core"], "build-backend": "curious", "backend-path": ["."]}
    files = {"curious.py": CURIOUS.format(port=indexes.port, folder=str(tmp_path))}
    # With no version to read, uv needs the backend even to resolve.
    files["src/small/__init__.py"] = '__version__ = "1.0"\n'
    dynamic = {"version": None, "dynamic": ["version"]}
    return package(tmp_path / "small", files=files, project=dynamic, **{"build-system": system})


@pytest.mark.parametrize("origin", ["sdist", "url", "git", "path"])
def test_a_backend_is_confined_and_locked(indexes, tmp_path, monkeypatch, origin):
    source = curious(indexes, tmp_path)
    if origin in ("sdist", "url"):
        indexes.add_source("public", source, "small")
    line = {
        "sdist": "small",
        "url": f"small @ {indexes.url('public')}/small/small-1.0.tar.gz",
        "git": origin == "git" and f"small @ git+{indexes.add_repository(source)}",
        "path": "../small",
    }[origin]
    folder = manifest(listing(tmp_path, line), "small-list")
    assert json.loads(output(folder)) == CONFINED
    assert not (tmp_path / "written").exists()
    lock = read_lock(folder / "enclave.lock")
    assert [each.name for each in lock.builds[0].packages] == ["flit-core", "tool"]
    assert "tool" not in [each.name for each in lock.packages]

    indexes.add("public", "tool", "2.0")
    forget_wheels(monkeypatch, "packages")
    assert json.loads(output(folder)) == CONFINED
    assert read_lock(folder / "enclave.lock") == lock


def test_a_wheel_that_uv_built_for_the_user_is_not_taken(indexes, tmp_path):
    indexes.add_source("public", curious(indexes, tmp_path), "small")
    words = ["pip", "install", "-q", "--python", sys.executable, "--target", tmp_path / "own"]
    subprocess.run([find_uv_bin(), *words, "small"], check=True)
    assert '"network": true' in (tmp_path / "own/small/__init__.py").read_text()
    assert json.loads(output(manifest(listing(tmp_path, "small"), "small-list"))) == CONFINED


def test_a_backend_that_is_not_the_locked_one_is_refused(indexes, tmp_path):
    folder = manifest(curious(indexes, tmp_path))
    build(folder)
    lock = folder / "enclave.lock"
    text, (digest,) = lock.read_text(), read_lock(lock).builds[0].packages[-1].hashes
    lock.write_text(text.replace(digest, f"sha256:{'0' * 64}"))
    for locked in (True, False):
        with pytest.raises(BadInput, match=r"(?i)hash mismatch"):
            build(folder, locked=locked)
    lock.write_text(text.partition("[[builds]]")[0])
    with pytest.raises(BadInput, match="does not hold the build backend that small now needs"):
        build(folder, locked=True)


def test_a_source_that_is_not_the_locked_one_is_refused(indexes, tmp_path, monkeypatch):
    source = package(tmp_path / "small", files={"src/small/note.txt": indexes.nonce})
    indexes.add_source("public", source, "small")
    folder = manifest(package(tmp_path / "triage", ["small"]))
    uv_lock(folder)
    indexes.add_source("public", write_files(source, {"src/small/note.txt": "swapped"}), "small")
    with pytest.raises(BadInput, match=r"(?si)hash mismatch.*correct .*uv\.lock"):
        build(folder)


@pytest.mark.parametrize("origin", ["sdist", "git"])
def test_uvs_own_backend_is_locked_too(indexes, tmp_path, origin):
    """uv would use its built-in copy, whose wheel changes with uv."""
    source = package(tmp_path / "mono/small", backend="uv_build", files={"note": indexes.nonce})
    indexes.add_source("public", source, "small")
    url = indexes.add_repository(source.parent)
    line = "small" if origin == "sdist" else f"small @ git+{url}#subdirectory=small"
    folder = listing(tmp_path, line)
    built = build(folder)
    (backend,) = read_lock(folder / "enclave.lock").builds[0].packages
    assert f"Generator: uv {backend.version}\n".encode() in built.path.read_bytes()


def test_a_git_dependency_keeps_its_extra_and_its_commit(indexes, tmp_path):
    indexes.add("public", "inner", "1.0")
    extras = {"optional-dependencies": {"more": ["inner"]}}
    url = indexes.add_repository(package(tmp_path / "small", project=extras))
    sources = {"small": {"git": url, "branch": "main"}}
    folder = manifest(
        package(tmp_path / "triage", ["small[more]"], tool={"uv": {"sources": sources}})
    )
    uv_lock(folder)
    indexes.add_repository(package(tmp_path / "small", project={"version": "2.0"}))
    assert output(folder) == "inner-1.0 small-1.0 triage-1.0"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_extension_is_compiled_the_same_twice(indexes, tmp_path, monkeypatch):
    code = """
        #include <Python.h>
        static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "small", __DATE__, -1};
        PyMODINIT_FUNC PyInit_small(void) { return PyModule_Create(&module); }
    """
    setup = "from setuptools import Extension, setup\n"
    setup += "setup(name='small', version='1.0', ext_modules=[Extension('small', ['small.c'])])"
    source = write_files(tmp_path / "small", {"small.c": code, "setup.py": setup})
    indexes.add_source("public", source, "small")
    folder = listing(tmp_path, "small")
    write_files(folder, {"agent.py": "import small; print(small.__doc__)"})
    assert output(folder) == "Jan  1 1980"
    measurement = build(folder).measurement
    forget_wheels(monkeypatch, "packages")
    assert build(folder, locked=True).measurement == measurement


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise SystemExit('No \\x1b[31mcompiler')", r"small failed\. It says:\nNo \\x1b"),
        ("return 'none.whl'", "made no wheel"),
        ("__import__('os').symlink('/etc/passwd', folder + '/a-1-py3-none-any.whl')", "no wheel"),
        ("open(folder + '/small-1-py3-none-any.whl', 'w')", "no zip file"),
    ],
)
def test_a_backend_that_fails_is_explained(tmp_path, body, cause):
    system = {"requires": [], "build-backend": "own", "backend-path": ["."]}
    files = {"own.py": f"def build_wheel(folder): {body}"}
    with pytest.raises(BadInput, match=cause):
        build(manifest(package(tmp_path / "small", files=files, **{"build-system": system})))


def test_without_the_jail_uv_runs_no_backend(indexes, tmp_path):
    indexes.add_source("public", curious(indexes, tmp_path), "small")
    with pytest.raises(BadInput, match="cannot be resolved"):
        resolved(listing(tmp_path, "small"))
    assert not (tmp_path / "written").exists()
