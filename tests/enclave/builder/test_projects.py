"""What a project says of its packages: hashes, its own lock, its indexes and its Python."""

import base64
import functools
import hashlib
import http.server
import os
import random
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import tomli_w
from uv import find_uv_bin

from attest.errors import BadInput
from enclave.builder.packages.indexes import Indexes as Indexes_
from enclave.builder.packages.lock import read_lock
from enclave.builder.packages.pins import Target, parse_pin
from enclave.builder.packages.requirements import read_requirements
from enclave.builder.packages.resolver import Resolver
from enclave.builder.packages.uv import Uv
from tests.enclave.builder.support import (
    MANIFEST,
    WITH_REQUIREMENTS,
    build,
    write_agent,
    write_wheel,
)
from tests.support import REPOSITORY, enclave

PASSWORD = "correct horse/battery"
WITH_PYPROJECT = MANIFEST + 'requirements = "pyproject.toml"\n'
slow = pytest.mark.slow


def digest(file, kind="sha256"):
    return f"{kind}:{hashlib.new(kind, file.read_bytes()).hexdigest()}"


class Indexes:
    """Any number of indexes on one server. The one named `guarded` wants a password."""

    def __init__(self, folder):
        self.folder, self.asked = folder, []
        self.nonce = os.urandom(8).hex()  # so that no cached layer spares a download

    def url(self, index):
        return f"http://127.0.0.1:{self.port}/{index}"

    def add(self, index, name, version, requires=(), kind="sha256", text=""):
        folder = self.folder / index / name
        code = f"# {self.nonce} {index} {name} {version} {text}."
        wheel = write_wheel(folder, name, version, {f"{name}.py": code}, requires)
        links = [(each.name, digest(each, kind).replace(":", "=")) for each in folder.glob("*.whl")]
        page = "".join(f'<a href="{file}#{known}">{file}</a>' for file, known in links)
        (folder / "index.html").write_text(page)
        return wheel

    def taken(self, built):
        """Which of our wheels are in the bundle."""
        found = re.findall(rf"# {self.nonce} (.*?) ?\.(?!\d)".encode(), built.path.read_bytes())
        return sorted({each.decode() for each in found})


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    """`public` is uv's default index."""
    indexes = Indexes(tmp_path / "indexes")
    expected = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            indexes.asked.append(self.path)
            if self.path.startswith("/guarded") and self.headers["Authorization"] != expected:
                return self.send_error(401)
            del self.headers["If-Modified-Since"]
            return super().send_head()

        def end_headers(self):
            self.send_header("Cache-Control", "no-cache")
            super().end_headers()

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=indexes.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        indexes.port = server.server_port
        (tmp_path / "uv.toml").write_text(f'find-links = ["{REPOSITORY}/.cache/wheels"]\n')
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("UV_DEFAULT_INDEX", indexes.url("public"))
        # Whatever goes wrong, no request leaves this machine.
        for name in ("HTTPS_PROXY", "https_proxy"):
            monkeypatch.setenv(name, indexes.url(""))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield indexes
        server.shutdown()


def listing(tmp_path, text):
    files = {"enclave.toml": WITH_REQUIREMENTS, "requirements.txt": text}
    return write_agent(tmp_path / "agent", files)


def project(tmp_path, dependencies, python=">=3.11", **tables):
    metadata = {"name": "a", "version": "1", "dependencies": dependencies}
    text = tomli_w.dumps({"project": metadata | {"requires-python": python}, **tables})
    return write_agent(tmp_path / "agent", {"enclave.toml": WITH_PYPROJECT, "pyproject.toml": text})


def resolved(folder):
    """The hashes that a build would lock for our wheels, without the time that a build takes."""
    uv = Uv(sys.executable, folder, os.environ, lambda _: None)
    (path,) = (*folder.glob("requirements.txt"), *folder.glob("pyproject.toml"))
    scratch = folder.with_name("scratch")
    scratch.mkdir(exist_ok=True)
    wanted = read_requirements(path, uv)
    packages, _ = Resolver(wanted, Indexes_(wanted, uv, scratch)).resolve((), keep_hashes=False)
    ours = [each for each in packages if each.name in ("small", "inner", "tool")]
    return {known for package in ours for known in package.hashes}


def uv_lock(folder, *words):
    command = [find_uv_bin(), "lock", "--quiet", "--python", sys.executable, *words]
    subprocess.run(command, cwd=folder, check=True)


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
    public = indexes.add("public", "small", "9.0")
    wheel, conf = indexes.add("private", "small", "1.0"), tmp_path / "pip.conf"
    monkeypatch.setenv("UV_DEFAULT_INDEX", indexes.url("public"))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(conf))
    monkeypatch.setattr(
        "enclave.builder.packages.pip_settings._files", lambda _: [conf]
    )  # not the machine's
    text = f"[global]\r\nextra_index_url =\r\n  {indexes.url('private')}\r\n"
    conf.write_text(text, encoding="utf-8-sig")
    assert resolved(listing(tmp_path, "small")) == {digest(wheel)}
    cache, pinned = tmp_path / "cache" / "small", tmp_path / "pinned"
    cache.mkdir(parents=True)
    (cache / wheel.name).write_bytes(wheel.read_bytes())
    (cache / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    conf.write_text(f"[global]\nextra-index-url = {cache.parent.as_uri()}\n")
    pinned.mkdir()
    assert resolved(listing(pinned, "small==9.0")) == {digest(public)}
    conf.write_text(text, encoding="utf-16")
    with pytest.raises(BadInput, match=r"pip\.conf is not an INI file in UTF-8"):
        resolved(listing(tmp_path, "small"))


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


def test_init_names_a_pyproject_that_has_dependencies(tmp_path):
    folder = project(tmp_path, ["small"])
    (folder / "enclave.toml").unlink()
    assert enclave("init", folder).returncode == 0
    assert '\nrequirements = "pyproject.toml"\n' in (folder / "enclave.toml").read_text()
