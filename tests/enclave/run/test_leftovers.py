"""What `kill -9` leaves is removed by the next command, and nothing else is."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from attest.errors import Unavailable
from enclave.base import leftovers
from enclave.base.leftovers import remove_leftovers, temporary_folder
from tests.agents import write_agent
from tests.enclave.bench.support import traces
from tests.enclave.jail.harness import NOBODY
from tests.enclave.run.processes import alive, descendants
from tests.support import ENCLAVE, REPOSITORY, enclave, eventually

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root")
HOLDER = """
import sys, pathlib
from enclave.base.leftovers import temporary_folder
with temporary_folder("held-", pathlib.Path(sys.argv[1])) as folder:
    (folder / "deep").mkdir()
    (folder / "deep" / "plain.txt").write_text("confidential")
    print(folder, flush=True)
    sys.stdin.read()
"""
# The real command, killed at the last moment: when all is unpacked, and has yet to be renamed.
DYING_UNSEAL = """
import os, sys
from enclave.cli.main import main
os.rename = lambda *_: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("ENCLAVE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "leftovers"


@contextmanager
def holder(parent, *wrapper):
    """Another process, with a temporary folder. It is killed when the block ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    words = [*wrapper, sys.executable, "-c", HOLDER, parent]
    with subprocess.Popen(words, cwd=REPOSITORY, text=True, **pipes) as process:
        try:
            yield Path(process.stdout.readline().strip())
        finally:
            for pid in descendants(process.pid) or [process.pid]:
                os.kill(pid, signal.SIGKILL)
            process.wait()


def abandoned(parent):
    with holder(parent) as folder:
        return folder


@pytest.fixture
def precious(tmp_path):
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious" / "file").write_text("mine")
    yield tmp_path / "precious"
    assert (tmp_path / "precious" / "file").read_text() == "mine"


def test_unseals_plaintext_goes_with_the_next_command(tmp_path, records):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "claim.txt").write_text("confidential")
    assert enclave("seal", "data", cwd=tmp_path).returncode == 0
    words = [sys.executable, "-c", DYING_UNSEAL, "unseal", "data.age", "-o", "opened"]
    assert subprocess.run(words, cwd=tmp_path).returncode == -signal.SIGKILL
    [plain] = tmp_path.glob(".opened.*/claim.txt")

    done = enclave("--version", cwd="/")
    assert (done.returncode, done.stderr) == (0, "")
    assert (plain.parent.exists(), os.listdir(records)) == (False, [])


@pytest.mark.slow
def test_nothing_stays_of_a_run_that_is_killed_with_all_its_processes(tmp_path, records):
    manifest = write_agent(tmp_path / "agent", "print('up'); import time; time.sleep(200)")
    (out := tmp_path / "out").mkdir()
    words = [*ENCLAVE, "run", manifest, "--dev", "--report", out / "a", "--receipt", out / "b"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"up\n"
        everyone = [run.pid, *descendants(run.pid)]
        for number in (signal.SIGSTOP, signal.SIGKILL):  # as when a control group is killed
            for pid in alive(everyone):
                subprocess.run(["kill", f"-{number}", str(pid)], capture_output=True)
    eventually(lambda: not alive(everyone))
    tpm, built = sorted(recorded(records), key=lambda path: "tpm" not in path.name)
    assert (tpm / "tpm2-00.permall").exists()
    assert (built / "run.bundle").exists()

    assert enclave("kill", "--all").returncode == 0
    assert (tpm.exists(), built.exists(), os.listdir(out)) == (False, False, [])


@pytest.mark.slow
@pytest.mark.parametrize("on", ["native", "podman"])
def test_the_benchmarks_secrets_go_with_the_next_command(tmp_path, records, on):
    code = "import time\nopen('/out/begun', 'w').close()\ntime.sleep(200)"
    secrets = [{"name": "key", "file": "/run/secrets/key"}]
    files = [{"path": "/out", "from": "out", "mode": "write"}]
    manifest = write_agent(tmp_path / "agent", code, secrets=secrets, files=files)
    (tmp_path / "key").write_text("sk-bench-0123456789")
    (scratch := tmp_path / "scratch").mkdir()
    words = [*ENCLAVE, "bench", manifest, "--secret", f"key={tmp_path}/key", "--on", on]
    options = {"env": {**os.environ, "TMPDIR": str(scratch)}, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, text=True, **options) as bench:
        try:
            eventually(lambda: bench.poll() is not None or any(scratch.glob("*/*/0/begun")), 200)
        finally:
            children = descendants(bench.pid)
            bench.kill()
        if "not measured" in (said := bench.stdout.read()):
            pytest.skip(said)
    eventually(lambda: not alive(children))
    folders = recorded(records)
    [secret] = (file for folder in folders for file in folder.glob("secrets/key"))
    assert secret.read_text() == "sk-bench-0123456789"

    assert enclave("--version").stderr == ""
    assert [folder.exists() for folder in folders] == [False, False]
    assert [trace for trace in traces() if secret.parts[3] in trace] == []


def recorded(records):
    return [Path(json.loads(record.read_text())["path"]) for record in records.iterdir()]


@pytest.mark.parametrize(
    "wrapper", [(), pytest.param(("unshare", "--pid", "--fork"), marks=needs_root)]
)
def test_a_folder_stays_while_its_process_lives_in_any_pid_namespace(tmp_path, records, wrapper):
    with holder(tmp_path, *wrapper) as theirs, temporary_folder("own-", tmp_path) as ours:
        assert remove_leftovers() == []
        assert ((theirs / "deep" / "plain.txt").exists(), ours.exists()) == (True, True)
    assert (remove_leftovers(), os.listdir(tmp_path), os.listdir(records)) == ([], ["home"], [])


def test_no_link_is_followed(tmp_path, records, precious):
    holding, replaced = abandoned(tmp_path), abandoned(tmp_path)
    (holding / "deep" / "link").symlink_to(precious)
    (holding / "deep").chmod(0o500)
    replaced.rename(tmp_path / "moved")
    replaced.symlink_to(precious)
    assert (remove_leftovers(), os.listdir(records)) == ([], [])
    assert (holding.exists(), replaced.is_symlink()) == (False, True)


def test_another_folder_that_has_taken_the_name_stays(tmp_path, records, precious):
    folder = abandoned(tmp_path)
    folder.rename(tmp_path / "moved")
    precious.rename(folder)
    assert (remove_leftovers(), os.listdir(records)) == ([], [])
    folder.rename(precious)


def test_a_record_can_name_only_a_folder_that_was_made_for_it(tmp_path, records, precious):
    abandoned(tmp_path)
    [record] = records.iterdir()
    state = precious.stat()
    forged = {"path": str(precious), "identity": [state.st_ino, state.st_uid]}
    for text in (json.dumps(json.loads(record.read_text()) | forged), "", "{", "[]", "[" * 9999):
        record.write_text(text)
        assert remove_leftovers() == []


@needs_root
def test_root_does_not_act_on_another_users_records(tmp_path, records):
    folder = abandoned(tmp_path)
    os.chown(records, NOBODY, NOBODY)
    assert (remove_leftovers(), folder.exists()) == ([], True)


@needs_root
def test_a_mount_is_not_entered_and_is_named(tmp_path, precious):
    folder = abandoned(tmp_path)
    (folder / "mounted").mkdir()
    script = 'mount --bind "$1" "$2"; shift 2; exec "$@"'
    words = ["unshare", "--mount", "sh", "-ec", script, "-", precious, folder / "mounted"]
    done = subprocess.run([*words, *ENCLAVE, "--version"], capture_output=True, text=True)
    assert done.stderr == (
        f"enclave: warning: Cannot remove {folder}, which a killed command left: "
        "Device or resource busy.\n"
    )
    assert os.listdir(folder) == ["mounted"]
    assert (remove_leftovers(), folder.exists()) == ([], False)


def test_a_folder_that_is_out_of_sight_is_removed_once_it_is_back(tmp_path, records, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    folder = abandoned(disk)
    disk.rename(tmp_path / "unplugged")
    disk.mkdir()  # its mount point, or another container's /tmp
    assert (remove_leftovers(), recorded(records)) == ([], [folder])
    (tmp_path / "unplugged").rename(disk)
    assert (remove_leftovers(), folder.exists(), recorded(records)) == ([], False, [])

    abandoned(disk)
    disk.rename(tmp_path / "gone for good")
    monkeypatch.setattr(leftovers, "KEEP_RECORD_SECONDS", -1)
    assert (remove_leftovers(), recorded(records)) == ([], [])


def test_nothing_is_made_that_cannot_be_recorded(tmp_path):
    (tmp_path / "home").write_text("")
    with pytest.raises(Unavailable, match="Set ENCLAVE_HOME"), temporary_folder("x-", tmp_path):
        pass
    assert os.listdir(tmp_path) == ["home"]


def test_no_agent_can_be_given_the_records(tmp_path, records):
    manifest = write_agent(tmp_path / "agent", files=[{"path": "/out", "mode": "write"}])
    done = enclave("run", manifest, "--dev", "--mount", f"/out={records}")
    assert (done.returncode, "the runner's own folder" in done.stderr) == (125, True)
