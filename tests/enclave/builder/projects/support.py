"""Local indexes and repositories, and projects that the real uv and Poetry lock."""

import hashlib
import os
import re
import subprocess
import sys
import tarfile

import tomli_w
from uv import find_uv_bin

from enclave.builder.cache import LayerCache
from enclave.builder.packages.indexes import Indexes
from enclave.builder.packages.requirements import read_requirements
from enclave.builder.packages.resolver import Resolver
from enclave.builder.packages.uv import Uv
from tests.enclave.builder.support import (
    MANIFEST,
    WITH_REQUIREMENTS,
    build_without_broker,
    run,
    write_agent,
    write_files,
    write_wheel,
)
from tests.support import REPOSITORY

PASSWORD = "correct horse/battery"
WITH_PYPROJECT = MANIFEST + 'requirements = "pyproject.toml"\n'
BACKENDS = {
    "hatchling": "hatchling.build",
    "setuptools": "setuptools.build_meta",
    "flit_core": "flit_core.buildapi",
    "poetry-core": "poetry.core.masonry.api",
    "uv_build": "uv_build",
}
# Prints which of the tests' distributions are installed.
LISTS_PACKAGES = """
    import importlib.metadata as metadata

    def main():
        guests = ("certifi", "cffi", "cryptography", "pycparser")
        found = (each for each in metadata.distributions() if each.name not in guests)
        print(*sorted(f"{each.name}-{each.version}" for each in found))
"""


def digest(file, kind="sha256"):
    return f"{kind}:{hashlib.new(kind, file.read_bytes()).hexdigest()}"


class Server:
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
        self._list(folder, kind)
        return wheel

    def add_source(self, index, source, name, version="1.0"):
        """Publish the folder `source` as an sdist."""
        folder = self.folder / index / name
        folder.mkdir(parents=True, exist_ok=True)
        write_files(
            source, {"PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"}
        )
        with tarfile.open(folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
            archive.add(source, f"{name}-{version}")
        self._list(folder, "sha256")

    def add_repository(self, source, tag=None):
        """Commit the folder `source`, and return the URL at which it is served."""
        served = self.folder / f"{source.name}.git"
        commit(source, tag)
        git(source, "init", "-q", "--bare", "-b", "main", served)
        git(source, "push", "-q", "--tags", served, "HEAD:refs/heads/main")
        git(served, "update-server-info")
        return self.url(served.name)

    def _list(self, folder, kind):
        links = [(each.name, digest(each, kind).replace(":", "=")) for each in folder.glob("*-*")]
        page = "".join(f'<a href="{file}#{known}">{file}</a>' for file, known in links)
        (folder / "index.html").write_text(page)

    def taken(self, built):
        """Which of our wheels are in the bundle."""
        found = re.findall(rf"# {self.nonce} (.*?) ?\.(?!\d)".encode(), built.path.read_bytes())
        return sorted({each.decode() for each in found})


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
    packages, _ = Resolver(wanted, Indexes(wanted, uv, scratch)).resolve((), keep_hashes=False)
    ours = [each for each in packages if each.name in ("small", "inner", "tool")]
    return {known for package in ours for known in package.hashes}


def uv_lock(folder, *words):
    command = [find_uv_bin(), "lock", "--quiet", "--python", sys.executable, *words]
    subprocess.run(command, cwd=folder, check=True)


def poetry(folder, *words):
    program = REPOSITORY / ".cache/poetry/bin/poetry"
    private = str(folder.with_name("poetry-home"))
    settings = {f"POETRY_{kind}_DIR": private for kind in ("CACHE", "CONFIG", "DATA")}
    settings |= {"POETRY_VIRTUALENVS_CREATE": "false", "POETRY_KEYRING_ENABLED": "false"}
    settings |= {"POETRY_SYSTEM_GIT_CLIENT": "true", "VIRTUAL_ENV": str(program.parents[1])}
    subprocess.run([program, "-n", *words], cwd=folder, env=os.environ | settings, check=True)


def git(folder, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@a.test"]
    subprocess.run(["git", "-C", folder, *identity, *words], check=True)


def commit(folder, tag=None):
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Change"]):
        git(folder, *words)
    if tag:
        git(folder, "tag", tag)


def package(folder, dependencies=(), backend="flit_core", files=None, project=None, **tables):
    """A project in the src layout, named after its folder, with a console script `NAME-list`."""
    name = folder.name
    metadata = {"name": name, "version": "1.0", "description": "", "requires-python": ">=3.11"}
    metadata |= {"dependencies": [*dependencies], "scripts": {f"{name}-list": f"{name}:main"}}
    metadata = {
        key: value for key, value in (metadata | (project or {})).items() if value is not None
    }
    system = {"requires": [backend], "build-backend": BACKENDS[backend]}
    text = tomli_w.dumps({"project": metadata, "build-system": system, **tables})
    own = {"pyproject.toml": text, f"src/{name}/__init__.py": LISTS_PACKAGES}
    return write_files(folder, own | (files or {}))


def manifest(folder, entry=None, **keys):
    agent = {"name": "sample", "entry": entry or f"{folder.name}-list", **keys}
    return write_files(folder, {"enclave.toml": tomli_w.dumps({"agent": agent})})


def output(folder, *args):
    """Build, run the entry in the jail, and return what it printed."""
    built = build_without_broker(folder)
    done = run(built, built.config.agent.entry, *args)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def forget_wheels(monkeypatch, *layers):
    """From now on, build as a machine would that has cached no wheel, and none of these layers."""
    nonce, folder, get = os.urandom(8), LayerCache.folder, LayerCache.get

    def anew(method, kinds):
        return lambda self, kind, inputs, fill: method(
            self, kind, [inputs, nonce] if kind in kinds else inputs, fill
        )

    monkeypatch.setattr(LayerCache, "folder", anew(folder, ["wheel"]))
    monkeypatch.setattr(LayerCache, "get", anew(get, ["project", *layers]))
