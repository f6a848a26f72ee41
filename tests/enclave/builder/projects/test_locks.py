"""What a project says of its packages: hashes, its own lock and its sources."""

import random
import shutil
import subprocess
from contextlib import suppress

import pytest
import tomli_w

from attest.errors import BadInput
from enclave.builder.packages.lock import read_lock
from enclave.builder.packages.pins import Target, parse_pin
from enclave.builder.packages.requirements import read_requirements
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
    write_agent,
)

slow = pytest.mark.slow


def poetry_lock(folder, *packages, version="2.1"):
    """As Poetry 2.5 writes it. Each package is a wheel and the keys that differ from the usual."""
    entries = []
    for wheel, more in packages:
        name, number = wheel.name.split("-")[:2]
        entry = {"name": name, "version": number, "description": "", "optional": False}
        entry |= {"python-versions": "*", "files": [{"file": wheel.name, "hash": digest(wheel)}]}
        entries.append(entry | ({"groups": ["main"]} if version == "2.1" else {}) | more)
    metadata = {"lock-version": version, "python-versions": ">=3.11", "content-hash": "0" * 64}
    (folder / "poetry.lock").write_text(tomli_w.dumps({"package": entries, "metadata": metadata}))


def from_source(indexes, name):
    return {"source": {"type": "legacy", "url": indexes.url(name), "reference": name}}


@slow
def test_a_hash_in_the_requirements_is_obeyed(indexes, tmp_path):
    right = digest(indexes.add("public", "small", "1.0"))
    folder = listing(tmp_path, f"small==1.0 \\\n    --hash={right}\n")
    assert indexes.taken(build(folder)) == ["public small 1.0"]
    before = (folder / "enclave.lock").read_text()

    listing(tmp_path, f"small==1.0 --hash=sha256:{'0' * 64}\n")
    with pytest.raises(BadInput, match=r"(?si)hash mismatch.*correct .*requirements\.txt"):
        build(folder)
    assert (folder / "enclave.lock").read_text() == before

    # A lock for these very requirements that holds the index's hash does not prevail.
    now = read_requirements(folder / "requirements.txt", uv=None).digest
    (folder / "enclave.lock").write_text(
        before.replace(read_lock(folder / "enclave.lock").requirements, now)
    )
    with pytest.raises(BadInput, match=r"disagrees with .*requirements\.txt about small"):
        build(folder, locked=True)


@pytest.mark.parametrize(
    "form",
    [
        "small==1.0 --hash {hash}",
        "Small[x] == 1.0.0 ; os_name == 'posix' --hash={hash}\n"
        f"small==2.0 ; os_name == 'nt' --hash=sha256:{'1' * 64}",
        "small @ {url} --hash={hash}",
        "{url} --hash={hash}",
        "{path} --hash={hash}",
        "small\n-c pins.txt",
    ],
)
@pytest.mark.slow
def test_a_hash_counts_wherever_it_is_written(indexes, tmp_path, form):
    wheel, given = indexes.add("public", "small", "1.0"), f"sha256:{'a' * 64}"
    url = f"{indexes.url('public')}/small/{wheel.name}"
    folder = listing(tmp_path, form.format(hash=given, url=url, path=wheel))
    (folder / "pins.txt").write_text(f"small==1.0 --hash={given}")
    assert resolved(folder) == {given}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("small==1 --hash=sha256:abc", "is malformed"),
        (f"https://me:secret@host.test/download --hash=sha256:{'0' * 64}", "which package"),
    ],
)
def test_a_hash_that_cannot_be_obeyed_is_refused(line, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        parse_pin(line)
    assert "secret" not in str(caught.value)


@slow
@pytest.mark.parametrize("tool", ["uv", "poetry"])
def test_a_projects_lock_gives_the_versions_and_hashes(indexes, tmp_path, tool):
    def lock(small):
        if tool == "uv":
            uv_lock(folder, "--upgrade-package", "small")
        else:
            poetry_lock(folder, (small, {}), (inner, {}), (development, {"groups": ["dev"]}))

    old = indexes.add("public", "small", "1.0", ["inner"])
    inner = indexes.add("public", "inner", "1.0")
    development = indexes.add("public", "tool", "1.0")
    folder = project(tmp_path, ["small"], **{"dependency-groups": {"dev": ["tool"]}})
    lock(old)
    new = indexes.add("public", "small", "2.0", ["inner"])
    indexes.add("public", "inner", "2.0")
    built = build(folder)
    assert indexes.taken(built) == ["public inner 1.0", "public small 1.0"]
    assert f"{tool}.lock" in built.left_out
    indexes.asked.clear()
    assert build(folder, locked=True).measurement == built.measurement
    assert indexes.asked == []

    lock(new)
    with pytest.raises(BadInput, match=rf"disagrees with .*{tool}\.lock about small"):
        build(folder, locked=True)
    indexes.add("public", "small", "2.0", ["inner"], text="swapped")
    shutil.rmtree(tmp_path / "uv")
    with pytest.raises(BadInput, match=rf"(?si)hash mismatch.*correct .*{tool}\.lock"):
        build(folder)
    indexes.add("public", "small", "2.0", ["inner"])
    assert indexes.taken(build(folder)) == ["public inner 1.0", "public small 2.0"]


@pytest.mark.parametrize("tool", ["uv", "poetry"])
@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ("tool", "out of date: it does not hold the tool"),
        ("small[more]", "out of date: it does not hold the inner"),
        ("small>1", "cannot be resolved to the versions in"),
    ],
)
def test_a_projects_lock_that_is_out_of_date_is_refused(
    indexes, tmp_path, tool, requirement, cause
):
    small = indexes.add("public", "small", "1.0", ["inner; extra == 'more'"])
    folder = project(tmp_path, ["small"])
    uv_lock(folder) if tool == "uv" else poetry_lock(folder, (small, {}))
    for name in ("small", "inner", "tool"):
        indexes.add("public", name, "2.0")
    with pytest.raises(BadInput, match=rf"(?s){cause}.*Run `{tool} lock`"):
        resolved(project(tmp_path, [requirement]))
    assert "/public/tool/" not in indexes.asked


@pytest.mark.parametrize("name", ["uv.lock", "poetry.lock"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [("<<<<<<< HEAD", "not valid TOML"), ("", "cannot be read"), ("a." * 30_000 + "a=1", "dotted")],
    ids=["conflict", "empty", "long key"],
)
def test_a_damaged_lock_is_not_passed_over(tmp_path, name, text, cause):
    folder = project(tmp_path, [])
    (folder / name).write_text(text)
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        resolved(folder)


def test_a_uv_lock_says_which_index_has_a_package(indexes, tmp_path):
    indexes.add("public", "small", "1.0")
    private = indexes.add("private", "small", "1.0", ["inner"])
    inner = indexes.add("public", "inner", "1.0")
    folder = project(tmp_path, ["small"])
    uv_lock(folder, "--index", indexes.url("private"))
    indexes.asked.clear()
    assert resolved(folder) == {digest(private), digest(inner)}
    assert "/public/small/" not in indexes.asked


def test_a_uv_lock_with_a_guarded_index_and_a_removed_dependency(indexes, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_INDEX_OURS_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_OURS_PASSWORD", PASSWORD)
    small = indexes.add("guarded", "small", "1.0", ["inner"])
    inner = indexes.add("public", "inner", "1.0")
    indexes.add("guarded", "inner", "1.0")
    settings = {
        "index": [{"name": "ours", "url": indexes.url("guarded"), "explicit": True}],
        "sources": {"small": {"index": "ours"}},
        "override-dependencies": ["tool; os_name == 'never'"],
    }
    indexes.add("public", "tool", "1.0")
    folder = project(tmp_path, ["small", "tool"], tool={"uv": settings})
    uv_lock(folder)
    monkeypatch.setenv("UV_LOCKED", "1")
    assert resolved(folder) == {digest(small), digest(inner)}


def test_a_workspaces_lock_counts_for_its_member_alone(indexes, tmp_path):
    old = indexes.add("public", "small", "1.0")
    folder = project(tmp_path, ["small"])
    root = tmp_path / "pyproject.toml"
    root.write_text('[tool.uv.workspace]\nmembers = ["agent"]\n')
    uv_lock(tmp_path)
    new = indexes.add("public", "small", "2.0")
    assert resolved(folder) == {digest(old)}
    assert resolved(project(tmp_path / "other", ["small"])) == {digest(new)}


@pytest.mark.parametrize(
    ("priority", "named", "index"),
    [
        ("primary", False, "guarded"),
        ("supplemental", False, "public"),
        ("supplemental", True, "guarded"),
        ("explicit", True, "guarded"),
        ("explicit", False, "public"),
    ],
)
@pytest.mark.slow
def test_poetrys_sources_are_obeyed(indexes, tmp_path, monkeypatch, priority, named, index):
    wheels = {"public": indexes.add("public", "small", "9.0")}
    wheels["guarded"] = indexes.add("guarded", "small", "1.0")
    monkeypatch.setenv("POETRY_HTTP_BASIC_OUR_OWN_USERNAME", "me")
    monkeypatch.setenv("POETRY_HTTP_BASIC_OUR_OWN_PASSWORD", PASSWORD)
    poetry = {"source": [{"name": "our-own", "url": indexes.url("guarded"), "priority": priority}]}
    poetry["dependencies"] = {"small": {"source": "our-own"}} if named else {}
    folder = project(tmp_path, ["small"], tool={"poetry": poetry})
    assert resolved(folder) == {digest(wheels[index])}


def test_a_primary_source_replaces_the_default_index(indexes, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", indexes.url("public"))
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    wheel = indexes.add("public", "small", "1.0")
    sources = [{"name": "private", "url": indexes.url("private")}]
    with pytest.raises(BadInput, match="cannot be resolved"):
        resolved(project(tmp_path, ["small"], tool={"poetry": {"source": sources}}))
    sources.append({"name": "PyPI"})
    folder = project(tmp_path, ["small"], tool={"poetry": {"source": sources}})
    assert resolved(folder) == {digest(wheel)}


@slow
@pytest.mark.parametrize("version", ["2.0", "2.1"])
def test_poetrys_lock_gives_each_package_its_source(indexes, tmp_path, version):
    small = indexes.add("private", "small", "1.0", ["inner", "tool"])
    inner, tool = indexes.add("private", "inner", "1.0"), indexes.add("public", "tool", "1.0")
    elsewhere = indexes.add("private", "inner", "0.5")
    for name in ("small", "inner"):
        indexes.add("public", name, "1.0")
    source = {"name": "private", "url": indexes.url("private"), "priority": "supplemental"}
    poetry = {"source": [source], "dependencies": {"small": {"version": "^1"}}}
    folder = project(tmp_path, ["small (>=1,<2)"], tool={"poetry": poetry})
    private = from_source(indexes, "private")
    packages = [(small, private), (inner, private), (tool, {})]
    if version == "2.1":
        packages.append((elsewhere, private | {"markers": {"main": 'os_name == "nt"'}}))
    poetry_lock(folder, *packages, version=version)
    built = build(folder)
    assert indexes.taken(built) == ["private inner 1.0", "private small 1.0", "public tool 1.0"]
    for written in (built.path, folder / "enclave.lock"):
        assert indexes.url("").encode() not in written.read_bytes()


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ({"poetry": {"dependencies": {"small": "^1"}}}, r"no poetry\.lock.*Run `poetry lock`"),
        ({"poetry": {"dependencies": {"small": {"source": "x"}}}}, "does not define"),
        ({"poetry": {"source": [{"name": "x", "url": "a\n--no-index"}]}}, "has a space"),
        ({"poetry": {"source": "x"}}, "Expected `array`"),
        (
            {"poetry": {"source": [{"name": "PyPI"}]}, "uv": {"sources": {"small": {"url": "x"}}}},
            "remove one tool's settings",
        ),
    ],
)
def test_poetrys_settings_that_cannot_be_obeyed_are_refused(tmp_path, tools, cause):
    with pytest.raises(BadInput, match=f"(?s){cause}"):
        resolved(project(tmp_path, ["small"], tool=tools))


@slow
@pytest.mark.parametrize("tool", ["uv", "poetry"])
def test_a_projects_lock_gives_the_commit(indexes, tmp_path, tool):
    def commit(text):
        wheel = indexes.add("git", "small", "1.0", text=text)
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", text]):
            subprocess.run([*git, *words], check=True)
        return wheel, subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    source, name = indexes.folder / "git/small", "small-1.0-py3-none-any.whl"
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\n'
        'backend-path = ["."]\n',
        "backend.py": "import shutil\ndef build_wheel(folder, *_, **__):\n"
        f"    shutil.copy({name!r}, folder)\n    return {name!r}\n",
    }
    write_agent(source, files)
    git = ["git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@a.test"]
    wheel, first = commit("first")
    folder = project(tmp_path, [f"small @ git+{source.as_uri()}"])
    origin = {"type": "git", "url": source.as_uri(), "reference": "HEAD"}
    entry = {"files": [], "source": origin | {"resolved_reference": first}}
    uv_lock(folder) if tool == "uv" else poetry_lock(folder, (wheel, entry))
    commit("second")
    assert indexes.taken(build(folder)) == ["git small 1.0 first"]


def test_no_line_loses_its_hash_or_breaks_the_parser():
    chance, given = random.Random(11), f"sha256:{'a' * 64}"
    parts = [
        "a",
        "==1",
        " @ ",
        "@",
        "https://h/",
        "a-1-py3.whl",
        "[x]",
        ";",
        " ",
        "os_name=='x'",
        "#",
    ]
    kept = 0
    for _ in range(2000):
        line = "".join(chance.choices(parts, k=chance.randint(1, 5))).strip() or "a"
        with suppress(BadInput):
            pin = parse_pin(f"{line} --hash={given}")
            pin.applies(Target())
            assert pin.hashes == (given,), line
            kept += 1
    assert kept > 50
