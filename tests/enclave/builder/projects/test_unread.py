"""A project that its owner has not read can neither run code nor write outside the jail."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import tomli_w

from attest.errors import BadInput
from enclave.builder.packages.gate import Gate
from enclave.builder.packages.lock import read_lock
from enclave.builder.python_choice import choose_python
from tests.enclave.builder.projects.support import (
    listing,
    manifest,
    package,
    project,
    resolved,
    uv_lock,
)
from tests.enclave.builder.support import build, write_files, write_wheel
from tests.support import enclave

slow = pytest.mark.slow


@pytest.fixture
def own_settings(indexes, tmp_path, monkeypatch):
    """As on most machines, uv looks for settings in the project, and then in the user's folder."""
    (tmp_path / "config/uv").mkdir(parents=True)
    shutil.move(os.environ["UV_CONFIG_FILE"], tmp_path / "config/uv/uv.toml")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("UV_CONFIG_FILE")


def program_that_marks(path, mark):
    write_files(path.parent, {path.name: f"#!/bin/sh\n: > {mark}\n"})
    path.chmod(0o755)


def requiring(folder, requires, **tables):
    system = {"requires": ["flit_core", *requires], "build-backend": "flit_core.buildapi"}
    return manifest(package(folder, **{"build-system": system}, **tables))


@slow
def test_a_backends_package_starts_only_in_the_jail(indexes, tmp_path):
    line = f"import os; os.path.isdir('{tmp_path}') and os.mkdir('{tmp_path}/ran')\n"
    wheel = write_wheel(tmp_path / "wheels", "tool", "1.0", {"tool.pth": line})
    build(requiring(tmp_path / "small", [f"tool @ {wheel.as_uri()}"]))
    assert not (tmp_path / "ran").exists()


@slow
def test_a_backends_editable_dependency_is_not_run(indexes, tmp_path):
    system = {"requires": [], "build-backend": "own", "backend-path": ["."]}
    files = {"own.py": f"open('{tmp_path}/ran', 'w')"}
    dynamic = {"version": None, "dynamic": ["version"]}
    package(tmp_path / "inner", files=files, project=dynamic, **{"build-system": system})
    sources = {"inner": {"path": "../inner", "editable": True}}
    tool = package(tmp_path / "tool", ["inner"], tool={"uv": {"sources": sources}})
    with pytest.raises(BadInput, match=r"(?s)backend of small.*inner"):
        build(requiring(tmp_path / "small", [f"tool @ {tool.as_uri()}"]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["uv.toml", "pyproject.toml", "../uv.toml"])
@pytest.mark.parametrize(
    "key", ["pip.output-file", "pip.target", "pip.python-platform", "extra-build-variables"]
)
def test_settings_that_would_steer_uv_elsewhere_are_refused(own_settings, tmp_path, file, key):
    outside = str(tmp_path / "outside")
    settings = {
        "pip.output-file": {"pip": {"output-file": outside}},
        "pip.target": {"pip": {"target": outside}},
        "pip.python-platform": {"pip": {"python-platform": "windows"}},
        "extra-build-variables": {"extra-build-variables": {"small": {"LD_PRELOAD": "./own.so"}}},
    }[key]
    folder = project(tmp_path, [], tool={"uv": settings if file == "pyproject.toml" else {}})
    if file != "pyproject.toml":
        (folder / file).write_text(tomli_w.dumps(settings))
    with pytest.raises(BadInput, match=rf"{Path(file).name} sets uv's `{key}`"):
        resolved(folder)
    assert not os.path.exists(outside)


@slow
def test_a_project_brings_neither_uvs_cache_nor_its_python(
    indexes, own_settings, tmp_path, monkeypatch
):
    """The layers that come from that cache are shared with every other project."""
    monkeypatch.delenv("UV_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    indexes.add("private", "small", "1.0")
    settings = {"cache-dir": "own-cache", "index": [{"url": indexes.url("private")}]}
    settings["pip"] = {"generate-hashes": True, "python": ".venv/bin/python"}
    folder = project(tmp_path, ["small"], tool={"uv": settings})
    uv_lock(folder, "--no-cache")
    write_files(folder, {".venv/pyvenv.cfg": "home = /usr/bin\n"})
    for name in ("python", "python3"):
        program_that_marks(folder / ".venv/bin" / name, tmp_path / "ran")
    assert resolved(folder)
    assert not (folder / "own-cache").exists()
    assert not (tmp_path / "ran").exists()


@slow
def test_a_requirement_gets_only_the_variables_that_the_owner_names(indexes, tmp_path, monkeypatch):
    indexes.add("hunter2", "small", "1.0")
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    folder = listing(tmp_path, f"--extra-index-url {indexes.url('${SOME_TOKEN}')}\nsmall")
    with pytest.raises(BadInput) as refusal:
        resolved(folder)
    assert "ENCLAVE_BUILD_ENV" in refusal.value.remedy
    assert "hunter2" not in str(indexes.asked)
    monkeypatch.setenv("ENCLAVE_BUILD_ENV", "OTHER,SOME_TOKEN")
    assert resolved(folder)


def test_a_requirement_includes_no_other_kind_of_file_from_outside(indexes, tmp_path):
    (tmp_path / "token").write_text("hunter2")
    with pytest.raises(BadInput, match="token, which is outside its folder"):
        resolved(listing(tmp_path, "-r ../token"))
    assert not indexes.asked


def test_a_backends_name_cannot_choose_where_its_wheel_goes(tmp_path):
    wheel = write_wheel(tmp_path / "built", "small", "1.0", {})
    script = f'wheel_filename = backend.build_wheel("{tmp_path}")\n'  # as a part of that name
    script += f'backend.prepare_metadata_for_build_wheel\nwith open("{tmp_path}/result", "w")'
    gate = Gate(tmp_path, sys.executable, lambda _: wheel)
    with gate, pytest.raises(BadInput, match="holds code"):
        gate._answer(tmp_path, ["-c", script])
    assert not (tmp_path / wheel.name).exists()


def test_a_relative_entry_of_path_finds_nothing_in_the_project(tmp_path, monkeypatch):
    for name in ("python", "python3", "python3.99"):
        program_that_marks(tmp_path / name, tmp_path / "ran")
    monkeypatch.setenv("PATH", f".:{os.environ['PATH']}:")
    with pytest.raises(BadInput, match="has none that fits"):
        choose_python(tmp_path, None, "3.99")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["enclave.toml", "agent.py"])
def test_init_writes_through_no_link(tmp_path, name):
    (tmp_path / "clone").mkdir()
    (tmp_path / "clone" / name).symlink_to(tmp_path / "outside")
    enclave("init", tmp_path / "clone")
    assert not (tmp_path / "outside").exists()


@slow
def test_one_projects_choice_of_a_backend_reaches_no_other(indexes, tmp_path, monkeypatch):
    system = {"requires": ["flit_core", "tool"], "build-backend": "flit_core.buildapi"}
    indexes.add_source("public", package(tmp_path / "small", **{"build-system": system}), "small")
    indexes.add("public", "tool", "1.0")
    indexes.add("other", "tool", "6.6")
    versions = []
    for name, first in (("unread", f"--extra-index-url {indexes.url('other')}\n"), ("own", "")):
        build(folder := listing(tmp_path / name, f"{first}small"))
        versions.append(read_lock(folder / "enclave.lock").builds[0].packages[-1].version)
    assert versions == ["6.6", "1.0"]


@slow
def test_a_change_to_a_backends_settings_builds_a_cached_package_again(indexes, tmp_path):
    system = {"requires": ["flit_core"], "build-backend": "flit_core.buildapi"}
    indexes.add_source("public", package(tmp_path / "small", **{"build-system": system}), "small")
    indexes.add("public", "tool", "1.0")
    folder, has_tool = listing(tmp_path / "own", "small"), []
    for settings in ("", 'extra-build-dependencies = { small = ["tool"] }', ""):
        (folder / "pyproject.toml").write_text(f"[tool.uv]\n{settings}")
        build(folder)
        [backend] = read_lock(folder / "enclave.lock").builds
        has_tool.append("tool" in [each.name for each in backend.packages])
    assert has_tool == [False, True, False]


@slow
def test_another_folder_of_the_same_commit_is_another_package(indexes, tmp_path):
    for name in ("old", "new"):
        note = {"src/small/note.txt": f"# {indexes.nonce} {name}."}
        package(tmp_path / "mono" / name / "small", files=note)
    url = indexes.add_repository(tmp_path / "mono")
    for name in ("old", "new"):
        folder = listing(tmp_path, f"small @ git+{url}#subdirectory={name}/small")
        assert indexes.taken(build(folder)) == [name]
