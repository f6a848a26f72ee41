"""Which index a package comes from, and files that change under a lock."""

import os
import shutil

import pytest

from attest.errors import BadInput
from enclave.builder.packages.lock import read_lock
from tests.enclave.builder.projects.support import (
    PASSWORD,
    digest,
    listing,
    project,
    resolved,
    uv_lock,
)
from tests.enclave.builder.support import (
    build,
)

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("variables", "line", "index"),
    [
        ({"PIP_INDEX_URL": "private"}, "", "private"),
        ({"PIP_INDEX_URL": "public", "PIP_EXTRA_INDEX_URL": "empty private"}, "", "private"),
        ({"UV_DEFAULT_INDEX": "public", "PIP_EXTRA_INDEX_URL": "private"}, "", "private"),
        ({"UV_DEFAULT_INDEX": "private", "PIP_INDEX_URL": "public"}, "", "private"),
        ({"UV_INDEX_URL": "private", "PIP_INDEX_URL": "public"}, "", "private"),
        (
            {"UV_INDEX": "private", "PIP_EXTRA_INDEX_URL": "public", "PIP_INDEX_URL": "x"},
            "",
            "private",
        ),
        ({"PIP_INDEX_URL": "public"}, "-i {}", "private"),
        ({"PIP_INDEX_URL": "public"}, "uv.toml", "private"),
        ({"PIP_INDEX_URL": "public", "PIP_EXTRA_INDEX_URL": ""}, "", "public"),
    ],
)
@pytest.mark.slow
def test_pips_variables_are_obeyed_after_uvs_settings(
    indexes, tmp_path, monkeypatch, variables, line, index
):
    wheels = {"public": indexes.add("public", "small", "9.0")}
    wheels["private"] = indexes.add("private", "small", "1.0")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    for name, value in variables.items():
        monkeypatch.setenv(name, " ".join(map(indexes.url, value.split())))
    if line == "uv.toml":
        with open(tmp_path / line, "a") as settings:
            settings.write(f'index-url = "{indexes.url("private")}"\n')
        line = ""
    folder = listing(tmp_path, f"{line.format(indexes.url('private'))}\nsmall")
    assert resolved(folder) == {digest(wheels[index])}


def test_an_index_that_only_pip_conf_names_is_obeyed(indexes, tmp_path, monkeypatch):
    indexes.add("public", "small", "9.0")
    wheel, conf = indexes.add("private", "small", "1.0"), tmp_path / "pip.conf"
    monkeypatch.setenv("UV_DEFAULT_INDEX", indexes.url("public"))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(conf))
    monkeypatch.setattr(
        "enclave.builder.packages.pip_settings._files", lambda _: [conf]
    )  # not the machine's
    text = f"[global]\r\nextra_index_url =\r\n  {indexes.url('private')}\r\n"
    conf.write_text(text, encoding="utf-8-sig")
    assert resolved(listing(tmp_path, "small")) == {digest(wheel)}
    conf.write_text(text, encoding="utf-16")
    with pytest.raises(BadInput, match=r"pip\.conf is not an INI file in UTF-8"):
        resolved(listing(tmp_path, "small"))


def test_a_folder_in_pip_conf_never_loses_its_own_package(indexes, tmp_path, monkeypatch):
    cached, newest = indexes.add("public", "small", "1.0"), indexes.add("public", "small", "9.0")
    own, conf = indexes.add("local", "small", "1.0"), tmp_path / "pip.conf"
    conf.write_text(f"[global]\nextra-index-url = {own.parents[1].as_uri()}\n")
    monkeypatch.setattr("enclave.builder.packages.pip_settings._files", lambda _: [conf])
    folder = listing(tmp_path, "small")
    with pytest.raises(
        BadInput, match=r"(?s)whose small==1\.0 is not.*PIP_EXTRA_INDEX_URL=(\S+)\. "
    ):
        resolved(folder)
    with monkeypatch.context() as remedy:
        remedy.setenv("PIP_EXTRA_INDEX_URL", own.parents[1].as_uri())
        assert resolved(folder) == {digest(own)}

    # As a partial cache, it holds no version back.
    shutil.copytree(cached.parent, own.parent, dirs_exist_ok=True)
    (own.parent / "index.html").write_text(f'<a href="{cached.name}">{cached.name}</a>')
    assert resolved(folder) == {digest(newest)}


def test_a_supplemental_source_serves_what_the_default_index_lacks(indexes, tmp_path, monkeypatch):
    password = PASSWORD.replace(" ", "%20").replace("/", "%2F")
    monkeypatch.setenv(
        "UV_DEFAULT_INDEX", indexes.url("guarded").replace("://", f"://me:{password}@")
    )
    small, inner = (
        indexes.add("more", "small", "1.0", ["inner"]),
        indexes.add("guarded", "inner", "1.0"),
    )
    indexes.add("more", "inner", "9.0")
    source = {"name": "more", "url": indexes.url("more"), "priority": "supplemental"}
    folder = project(tmp_path, ["small"], tool={"poetry": {"source": [source]}})
    assert resolved(folder) == {digest(small), digest(inner)}


@slow
@pytest.mark.parametrize("form", ["{}", "small @ file://{}", "sources"])
def test_a_rebuilt_wheel_is_locked_anew(indexes, tmp_path, form):
    wheel = indexes.add("local", "small", "1.0")
    if form == "sources":
        sources = {"small": {"path": os.path.relpath(wheel, tmp_path / "agent")}}
        folder = project(tmp_path, ["small"], tool={"uv": {"sources": sources}})
    else:
        folder = listing(tmp_path, form.format(wheel))
    build(folder)
    indexes.add("local", "small", "1.0", text="rebuilt")
    with pytest.raises(BadInput, match="before the file of small changed"):
        build(folder, locked=True)
    assert indexes.taken(build(folder)) == ["local small 1.0 rebuilt"]
    assert indexes.taken(build(folder, locked=True)) == ["local small 1.0 rebuilt"]


@slow
@pytest.mark.parametrize("where", ["-f ../indexes/local/small", "UV_FIND_LINKS", "UV_INDEX"])
def test_a_rebuilt_wheel_in_a_local_index_is_refused(indexes, tmp_path, monkeypatch, where):
    wheel = indexes.add("local", "small", "1.0")
    if where.startswith("UV_"):
        monkeypatch.setenv(where, wheel.parents[where == "UV_INDEX"].as_uri())
    folder = listing(tmp_path, f"{'' if where.startswith('UV_') else where}\nsmall")
    build(folder)
    indexes.add("local", "small", "1.0", text="rebuilt")
    for locked in (True, False):
        with pytest.raises(BadInput, match=r"(?si)hash mismatch.*give it a new version"):
            build(folder, locked=locked)
    (folder / "enclave.lock").unlink()
    assert indexes.taken(build(folder)) == ["local small 1.0 rebuilt"]


@slow
def test_an_index_with_only_md5_gives_a_lock_with_sha256(indexes, tmp_path, monkeypatch):
    wheel = indexes.add("guarded", "small", "1.0", kind="md5")
    password = PASSWORD.replace(" ", "%20").replace("/", "%2F")
    url = indexes.url("guarded").replace("://", f"://me:{password}@")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", url)
    folder = listing(tmp_path, "small")
    built, lock = build(folder), folder / "enclave.lock"
    assert read_lock(lock).packages[-1].hashes == (digest(wheel),)
    assert build(folder, locked=True).measurement == built.measurement

    lock.write_text(lock.read_text().replace(digest(wheel), digest(wheel, "md5")))
    indexes.add("guarded", "small", "2.0", kind="md5")
    with pytest.raises(BadInput, match="has only an MD5 hash for small"):
        build(folder, locked=True)
    assert build(folder).measurement == built.measurement


def test_an_md5_hash_in_a_projects_lock_is_still_checked(indexes, tmp_path):
    wheel = indexes.add("public", "small", "1.0", kind="md5")
    folder = project(tmp_path, ["small"])
    uv_lock(folder)
    assert resolved(folder) == {digest(wheel)}
    indexes.add("public", "small", "1.0", kind="md5", text="swapped")
    with pytest.raises(BadInput, match=r"(?si)no file of it matches.*hash mismatch"):
        resolved(folder)
