"""Gramine under another prefix, and one that cannot start."""

import json
import os
import shutil
from pathlib import Path

import pytest

from enclave.backends.gramine import places
from enclave.backends.gramine.compiling import aliases
from enclave.backends.gramine.installation import find_gramine, find_signing_tool
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.support import enclave


def test_what_glibc_seeks_under_its_prefix_is_taken_from_the_usual_places(tmp_path):
    (tmp_path / places.LOADER).write_bytes(b"\0/opt/g/etc/ld.so.cache\0/etc/ld.so.preload\0")
    (tmp_path / "libc.so.6").write_bytes(b"\0/etc/localtime\0/opt/g/share/zoneinfo\0/gconv\0")
    assert aliases(tmp_path) == {
        "/opt/g/etc/ld.so.cache": "/etc/ld.so.cache",
        "/opt/g/share/zoneinfo": "/usr/share/zoneinfo",
        "/dev/ptmx": "/dev/pts/ptmx",
    }


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A copy of this machine's Gramine, first on PATH, as if it were built for another prefix."""
    gramine, prefix = find_gramine(), tmp_path / "prefix"
    folder = shutil.copytree(gramine.folder, prefix / "lib/gramine")
    bindings = Path(gramine.modules()["graminelibos"]).parent
    module = shutil.copytree(bindings, prefix / "lib/python3/dist-packages/graminelibos")
    settings = module / "__init__.py"
    settings.write_text(settings.read_text().replace(gramine.folder, str(folder)))
    loader = folder / places.GLIBC / places.LOADER
    loader.write_bytes(loader.read_bytes().replace(b"/etc/ld.so.cache\0", b"/opt/ld.so.cache\0"))
    (prefix / "bin").mkdir()
    shutil.copy(find_signing_tool(), prefix / "bin")
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    assert find_gramine().folder == str(folder)
    return folder


def launch_check():
    checks = json.loads(enclave("doctor", "--json").stdout)["checks"]
    return next(check for check in checks if check["name"] == "gramine-direct")


@needs_gramine
@pytest.mark.slow
def test_an_agent_and_its_child_find_their_libraries_under_another_prefix(elsewhere, tmp_path):
    code = "import sqlite3, subprocess\n"
    code += "subprocess.run(['/usr/bin/python3', '-c', 'import sqlite3; print(7)'], env={})"
    manifest = write_agent(tmp_path / "agent", code)
    done = enclave("run", manifest, "--dev", "--backend", "gramine-direct")
    assert (done.returncode, done.stdout) == (0, "7\n"), done.stderr


@needs_gramine
@pytest.mark.slow
def test_doctor_launches_gramine_and_so_finds_one_that_cannot_start(elsewhere):
    assert launch_check()["ok"]
    (elsewhere / places.LIBRARY_OS).write_bytes(b"damaged")
    check = launch_check()
    assert (check["ok"], check["detail"].startswith("Gramine ended with")) == (False, True), check
