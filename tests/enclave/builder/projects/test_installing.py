"""A project's own package and its local dependencies, installed as its tools would."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tomli_w
from uv import find_uv_bin

from attest.errors import BadInput
from enclave.backends.measuring import read_bundle
from enclave.builder.packages.lock import read_lock
from tests.enclave.builder.projects.support import (
    BACKENDS,
    PASSWORD,
    commit,
    forget_wheels,
    manifest,
    output,
    package,
    uv_lock,
)
from tests.enclave.builder.support import build, build_without_broker, run, write_files
from tests.support import enclave

pytestmark = pytest.mark.slow

REPORTS = """
    import importlib.metadata, importlib.resources, sys

    def report():
        prompt = importlib.resources.files("triage").joinpath("prompts/system.txt").read_text()
        print(prompt, importlib.metadata.version("triage"), sys.argv[1:])
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_src_layout_is_installed_the_same_anywhere(tmp_path, monkeypatch, backend):
    files = {"src/triage/cli.py": REPORTS, "src/triage/prompts/system.txt": "Be brief."}
    files |= {"src/triage/.env": f"KEY={PASSWORD}", "MANIFEST.in": "graft src"}
    files |= {"README.md": PASSWORD, ".enclaveignore": "README.md"}
    more = {"scripts": {"triage": "triage.cli:report"}, "readme": "README.md"}
    folder = package(tmp_path / "triage", backend=backend, files=files, project=more)
    uv_lock(folder)
    before = {*folder.rglob("*")}
    assert output(manifest(folder, "triage"), "now") == "Be brief. 1.0 ['now']"
    assert {*folder.rglob("*")} - before == {folder / "enclave.toml", folder / "enclave.lock"}
    built = build(folder)
    assert PASSWORD.encode() not in built.path.read_bytes()
    assert read_bundle(built.path).contents.packages["triage"] == "1.0"
    (locked,) = read_lock(folder / "enclave.lock").builds
    assert backend.replace("_", "-") in [each.name for each in locked.packages]

    clone = tmp_path / "a clone" / "élsewhere"
    shutil.copytree(folder, clone, copy_function=shutil.copy)
    forget_wheels(monkeypatch)
    steps = []
    assert build(clone, locked=True, progress=steps.append).measurement == built.measurement
    assert "Building triage" in steps


def test_an_edit_rebuilds_only_the_project(indexes, tmp_path):
    indexes.add("public", "small", "1.0")
    folder = manifest(package(tmp_path / "triage", ["small"]))
    uv_lock(folder)
    assert output(folder) == "small-1.0 triage-1.0"
    lock, steps = (folder / "enclave.lock").read_text(), []
    indexes.asked.clear()
    write_files(folder, {"src/triage/__init__.py": f"def main(): print('{indexes.nonce}')"})
    build(folder, locked=True, progress=steps.append)
    assert [step for step in steps if step.startswith(("Build", "Install", "Lock", "Resolv"))] == [
        "Building triage"
    ]
    assert output(folder) == indexes.nonce
    assert (indexes.asked, (folder / "enclave.lock").read_text()) == ([], lock)


def test_each_form_of_entry(tmp_path):
    spawns = """
        import multiprocessing, sys

        def main():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(sys.argv, pool.apply(abs, [-2]))
            return 3

        class Group:
            fail = staticmethod(lambda: 1 / 0)
    """
    scripts = dict.fromkeys(["triage", "run-it", "tool"], "triage:main")
    files = {"src/triage/__init__.py": spawns, "tool.py": "print('the module')"}
    folder = package(tmp_path / "triage", files=files, project={"scripts": scripts})

    def ran(entry):
        built = build_without_broker(manifest(folder, entry))
        assert built.warnings == ()
        done = run(built, built.config.agent.entry, "x")
        return done.returncode, done.stdout.strip() or done.stderr.splitlines()[-1]

    assert ran("run-it") == (3, "['/usr/bin/run-it', 'x'] 2")
    assert ran("triage") == (3, "['/usr/bin/triage', 'x'] 2")  # a package with no __main__
    assert ran("tool") == (0, "the module")
    assert ran("triage:main") == (3, "['triage:main', 'x'] 2")
    assert ran("triage:Group.fail") == (1, "ZeroDivisionError: division by zero")
    with pytest.raises(BadInput, match=r"(?s)console script named run-ti.*`run-it`"):
        build(manifest(folder, "run-ti"))


@pytest.fixture
def workspace(indexes, tmp_path, monkeypatch):
    """`triage` needs a member, which needs a guarded index, and a folder outside."""
    monkeypatch.setenv("UV_INDEX_OURS_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_OURS_PASSWORD", PASSWORD)
    for name in ("small", "inner", "tool", "linter", "listed"):
        indexes.add("public", name, "1.0")
    indexes.add("guarded", "small", "0.5")
    root = tmp_path / "root"
    sources = {name: {"workspace": True} for name in ("shared", "lists")}
    sources |= {"small": {"index": "ours"}, "outside": {"path": "../outside", "editable": True}}
    index = [{"name": "ours", "url": indexes.url("guarded"), "explicit": True}]
    settings = {"workspace": {"members": ["packages/*"]}, "sources": sources, "index": index}

    write_files(root, {"pyproject.toml": tomli_w.dumps({"tool": {"uv": settings}})})
    package(root / "packages/shared", project={"optional-dependencies": {"more": ["small"]}})
    package(root / "packages/lists", ["listed"], tool={"uv": {"package": False}})
    package(root / "packages/unused")
    package(tmp_path / "outside")
    extras = {"search": ["inner"], "all": ["triage[search]"]}
    groups = {"dev": ["linter"], "tools": ["tool"], "wide": [{"include-group": "tools"}]}
    package(
        root / "packages/triage",
        ["shared[more]", "lists", "outside"],
        project={"optional-dependencies": extras},
        **{"dependency-groups": groups},
    )
    return root


@pytest.mark.parametrize("lock", ["uv.lock", "pylock.toml", None])
def test_a_workspace_with_extras_groups_and_a_private_index(indexes, workspace, lock):
    folder = workspace / "packages/triage"
    if lock:
        uv_lock(workspace)
        if lock == "pylock.toml":
            words = ["export", "-q", "--no-dev", "--extra=all", "--group=wide", "-o", lock]
            subprocess.run([find_uv_bin(), *words], cwd=folder, check=True)
            (workspace / "uv.lock").unlink()
        for name in ("inner", "tool", "listed"):
            indexes.add("public", name, "2.0")
    main = "listed-1.0 outside-1.0 shared-1.0 small-0.5"
    manifest(folder, extras=["All"], groups=["wide"])
    assert output(folder) == f"inner-1.0 {main} tool-1.0 triage-1.0"
    assert "/public/small/" not in indexes.asked
    if lock == "uv.lock":
        assert output(manifest(folder)) == f"{main} triage-1.0"
        with pytest.raises(BadInput, match=r"(?s)has no extra named serach.*`search`"):
            build(manifest(folder, extras=["serach"]))


def test_a_members_paths_start_at_that_member(indexes, tmp_path):
    wheel = indexes.add("local", "small", "1.0")
    sources = {
        "small": {"path": f"../../indexes/local/small/{wheel.name}"},
        "inner": {"path": "inner"},
    }
    package(tmp_path / "libs/shared", ["small", "inner"], tool={"uv": {"sources": sources}})
    package(tmp_path / "libs/shared/inner")
    package(tmp_path / "triage/inner", project={"version": "9"})
    sources = {"shared": {"path": "../libs/shared"}}
    folder = package(tmp_path / "triage", ["shared"], tool={"uv": {"sources": sources}})
    assert output(manifest(folder)) == "inner-1.0 shared-1.0 small-1.0 triage-1.0"


def test_a_workspaces_root_stands_for_its_members(workspace):
    uv_lock(workspace)
    assert output(manifest(workspace, "triage-list")).endswith("small-0.5 triage-1.0 unused-1.0")


def test_a_new_dependency_of_a_local_folder_outdates_the_lock(indexes, tmp_path):
    indexes.add("public", "small", "1.0")
    setup = "import setuptools\nneeds = open('needs.txt').read().split()\n"
    setup += "setuptools.setup(name='shared', version='2', install_requires=needs)"
    shared = write_files(tmp_path / "shared", {"setup.py": setup, "needs.txt": "", "shared.py": ""})
    folder = package(tmp_path / "triage", files={"requirements.txt": "-e ../shared"})
    assert output(manifest(folder)) == "shared-2 triage-1.0"
    (shared / "needs.txt").write_text("small")
    with pytest.raises(BadInput, match=r"before the dependencies of .*shared changed"):
        build(folder, locked=True)
    assert output(folder) == "shared-2 small-1.0 triage-1.0"
    assert sorted(os.listdir(shared)) == ["needs.txt", "setup.py", "shared.py"]


def test_a_version_from_git_is_locked(tmp_path):
    system = {"requires": ["hatchling", "hatch-vcs"], "build-backend": "hatchling.build"}
    tables = {"build-system": system, "tool": {"hatch": {"version": {"source": "vcs"}}}}
    folder = package(
        tmp_path / "triage", project={"version": None, "dynamic": ["version"]}, **tables
    )
    commit(manifest(folder), "v2.5.1")
    assert output(folder) == "triage-2.5.1"
    measurement = build(folder).measurement
    shutil.rmtree(folder / ".git")
    assert build(folder, locked=True).measurement == measurement


def test_a_password_in_a_dependencys_address_stays_out(indexes, tmp_path):
    wheel = indexes.add("guarded", "small", "1.0")
    url = indexes.url("guarded").replace("://", "://me:correct%20horse%2Fbattery@")
    built = build(manifest(package(tmp_path / "triage", [f"small @ {url}/small/{wheel.name}"])))
    assert indexes.taken(built) == ["guarded small 1.0"]
    for written in (built.path, tmp_path / "triage/enclave.lock"):
        assert b"correct%20horse" not in written.read_bytes()


def test_init_and_an_attested_run_of_a_new_uv_project(tmp_path):
    folder = tmp_path / "my-agent"
    words = ["init", "-q", "--package", "--build-backend=hatch", "--no-pin-python", "--vcs=none"]
    subprocess.run([find_uv_bin(), *words, "--python", sys.executable, folder], check=True)
    uv_lock(folder)
    assert enclave("init", folder).returncode == 0
    done = enclave("run", folder, "--dev")
    assert done.stdout == "Hello from my-agent!\n", done.stderr
    assert (
        enclave("build", folder, "-o", tmp_path / "a.bundle", "--dev", "--locked").returncode == 0
    )
    sbom = json.loads(enclave("inspect", tmp_path / "a.bundle", "--sbom").stdout)
    assert "pkg:pypi/my-agent@0.1.0" in [each.get("purl") for each in sbom["components"]]
