"""The lock, private indexes, and requirements as people write them."""

import base64
import functools
import http.server
import os
import re
import subprocess
import threading
import tomllib

import pytest

from attest.errors import BadInput
from enclave.backends.measuring import read_bundle
from enclave.builder.packages.lock import read_lock
from enclave.builder.packages.requirements import read_requirements
from tests.enclave.builder.support import (
    MANIFEST,
    WITH_REQUIREMENTS,
    build,
    write_agent,
    write_files,
    write_wheel,
)
from tests.support import REPOSITORY

PASSWORD = "correct-horse-battery"


def agent_needing(tmp_path, requirements):
    files = {"enclave.toml": WITH_REQUIREMENTS, "requirements.txt": requirements}
    return write_agent(tmp_path / "agent", files)


def locked_versions(folder):
    return {
        package.name: package.version for package in read_lock(folder / "enclave.lock").packages
    }


@pytest.mark.slow
def test_the_lock_is_obeyed_until_the_requirements_demand_otherwise(tmp_path):
    write_wheel(tmp_path / "wheels", "small", "1.0", {"small.py": ""})
    folder = agent_needing(tmp_path, "-f ../wheels\nsmall\n")
    with pytest.raises(BadInput, match=r"enclave\.lock is missing"):
        build(folder, locked=True)
    first = build(folder)

    write_wheel(tmp_path / "wheels", "small", "2.0", {"small.py": ""})
    assert build(folder, locked=True).measurement == first.measurement

    (folder / "requirements.txt").write_text("-f ../wheels\nsmall<3\n")
    with pytest.raises(BadInput, match="was written for other requirements"):
        build(folder, locked=True)
    assert build(folder).measurement == first.measurement

    (folder / "requirements.txt").write_text("-f ../wheels\nsmall>1\n")
    assert build(folder).measurement != first.measurement
    assert locked_versions(folder)["small"] == "2.0"


def test_a_lock_for_another_interpreter_is_refused_or_updated_aloud(plain, tmp_path):
    original = (plain.path.with_suffix("") / "enclave.lock").read_text()
    other = re.sub(r'sha256 = "\w+"', f'sha256 = "{"0" * 64}"', original)
    folder = write_agent(tmp_path / "agent", {"enclave.lock": other})
    with pytest.raises(BadInput, match=r"was written for Python .*\(000000000000\)"):
        build(folder, locked=True)
    assert "has been updated" in build(folder).warnings[0]
    assert (folder / "enclave.lock").read_text() == original


@pytest.mark.parametrize("requirement", ["-f ../wheels\nsmall", "../wheels/{}"])
@pytest.mark.slow
def test_a_wheel_that_differs_from_the_lock_is_refused(tmp_path, requirement):
    wheel = write_wheel(tmp_path / "wheels", "small", "1.0", {"small.py": ""})
    folder = agent_needing(tmp_path, requirement.format(wheel.name))
    built = build(folder)
    assert str(tmp_path).encode() not in built.path.read_bytes()
    lock = folder / "enclave.lock"
    (digest,) = read_lock(lock).packages[-1].hashes
    lock.write_text(lock.read_text().replace(digest, f"sha256:{'0' * 64}"))
    with pytest.raises(BadInput, match=r"(?i)hash mismatch"):
        build(folder)


@pytest.fixture
def private_index(tmp_path, monkeypatch):
    fresh = f"# {os.urandom(8).hex()}"  # so that no cached layer spares the download
    write_wheel(tmp_path / "index" / "private", "private", "1.0", {"private.py": fresh})
    expected = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()

    class Index(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] != expected:
                return self.send_error(401)
            return super().send_head()

        def log_message(self, *_):
            pass

    handler = functools.partial(Index, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        wheels = REPOSITORY / ".cache" / "wheels"
        (tmp_path / "uv.toml").write_text(f'find-links = ["{wheels}"]\n')
        monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield address
        server.shutdown()


def test_a_private_indexs_credentials_reach_no_bundle_lock_or_error(private_index, tmp_path):
    folder = agent_needing(tmp_path, "-r index.txt\nprivate\n")
    (folder / "index.txt").write_text(f"-i http://me:wrong-{PASSWORD}@{private_index}/\n")
    with pytest.raises(BadInput, match="cannot be resolved") as caught:
        build(folder)
    assert PASSWORD not in str(caught.value)

    (folder / "index.txt").write_text(f"-i http://me:{PASSWORD}@{private_index}/\n")
    built = build(folder)
    assert read_bundle(built.path).contents.packages["private"] == "1.0"
    for written in (built.path.read_bytes(), (folder / "enclave.lock").read_bytes()):
        assert PASSWORD.encode() not in written
        assert private_index.encode() not in written


@pytest.mark.slow
def test_a_pyproject_gives_the_dependencies_and_their_sources(tmp_path):
    wheel = write_wheel(tmp_path / "wheels", "small", "1.0", {"small.py": ""})
    project = (
        '[project]\nname = "a"\nversion = "1"\ndependencies = ["small"]\n'
        f'[tool.uv.sources]\nsmall = {{ path = "../wheels/{wheel.name}" }}\n'
    )
    manifest = MANIFEST + 'requirements = "pyproject.toml"\n'
    folder = write_agent(tmp_path / "agent", {"enclave.toml": manifest, "pyproject.toml": project})
    assert read_bundle(build(folder).path).contents.packages["small"] == "1.0"


def test_a_conflict_with_the_guest_is_explained(tmp_path):
    with pytest.raises(BadInput, match=r"(?s)cannot be resolved.*also needs.*cryptography>=42"):
        build(agent_needing(tmp_path, "cryptography<3"))


def test_only_what_decides_the_result_outdates_a_lock(tmp_path):
    def digest(text, encoding="utf-8"):
        (tmp_path / "r.txt").write_bytes(text.encode(encoding))
        return read_requirements(tmp_path / "r.txt", uv=None).digest

    base = digest("a==1\nb @ https://me:one@host.test/b.whl\n")
    untidy = "# why\r\n-i https://x.test\r\nb @ \\\r\n https://host.test/b.whl?key=2\r\n a==1 # so"
    assert {digest(untidy, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")} == {base}
    assert digest("a==2\nb @ https://host.test/b.whl\n") != base
    (tmp_path / "more.txt").write_text("c\n-r r.txt")
    including = digest("-r more.txt")
    (tmp_path / "more.txt").write_text("d\n-r r.txt")
    assert digest("-r more.txt") != including


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2", "has format 2; this release reads 1"),
        ("format = 1", "<<<<<<< HEAD", "is damaged"),
        ('name = "certifi"', 'name = "--index-url=x"', "is damaged"),
        (r"hashes = \[[^]]*\]", "hashes = []", "has no hash"),
    ],
)
def test_an_unusable_lock_is_refused(plain, tmp_path, old, new, cause):
    text = (plain.path.with_suffix("") / "enclave.lock").read_text()
    assert tomllib.loads(text)["packages"]
    (tmp_path / "enclave.lock").write_text(re.sub(old, new, text))
    with pytest.raises(BadInput, match=cause):
        read_lock(tmp_path / "enclave.lock")


@pytest.mark.slow
def test_a_git_dependency_is_locked_by_its_commit(tmp_path, monkeypatch):
    wheel = write_wheel(tmp_path / "source", "small", "1.0", {"small.py": ""})
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\n'
        'backend-path = ["."]\n',
        "backend.py": "import shutil\ndef build_wheel(folder, *_, **__):\n"
        f"    shutil.copy({wheel.name!r}, folder)\n    return {wheel.name!r}\n",
    }
    source = write_files(wheel.parent, files)
    git = ["git", "-C", source, "-c", "user.name=a", "-c", "user.email=a@a.test"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    folder = agent_needing(tmp_path, f"small @ git+file://{source}")
    first = build(folder)
    assert str(source).encode() not in first.path.read_bytes()
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert read_lock(folder / "enclave.lock").packages[-1].commit == commit

    write_wheel(source, "small", "1.0", {"small.py": "moved_on = True"})
    subprocess.run([*git, "commit", "-qam", "Move on"], check=True)
    monkeypatch.setenv("ENCLAVE_CACHE", str(tmp_path / "cold"))
    assert build(folder, locked=True).measurement == first.measurement
