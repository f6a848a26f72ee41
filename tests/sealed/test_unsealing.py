"""`unseal --dev` exits with 0 only for the whole output of the last run, if that succeeded."""

import json

import pytest

from tests.agents import probe, write_agent
from tests.sealed.support import read_tree
from tests.support import enclave

pytestmark = pytest.mark.slow

WRITE = "import os; open('/out/a', 'w').write('1'); "


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsealing")
    files = [{"path": "/out", "mode": "write", "sealed": True}]
    manifest = write_agent(folder / "agent", files=files, limits={"output": "1MiB"})
    assert enclave("build", manifest, "--dev", "-o", folder / "a.bundle").returncode == 0
    return folder / "a.bundle"


def run(bundle, folder, code):
    return enclave("run", bundle, "--dev", "--mount", "/out=out", "--", *probe(code), cwd=folder)


@pytest.mark.parametrize(
    ("code", "ending"),
    [("sys.exit(2)", "exited"), ("os.abort()", "crashed"), ("os.mkfifo('/out/pipe')", "exited")],
)
def test_an_unfinished_output_is_opened_with_exit_code_3(bundle, tmp_path, code, ending):
    run(bundle, tmp_path, WRITE + code)
    done = enclave("unseal", "out", "--dev", "-o", "opened", "--json", cwd=tmp_path)
    said = json.loads(done.stdout)
    assert (done.returncode, said["run_failed"], said["ending"]) == (3, True, ending)
    assert read_tree(tmp_path / "opened") == {"a": b"1"}


def test_an_earlier_output_does_not_pass_for_that_of_a_run_that_left_none(bundle, tmp_path):
    assert run(bundle, tmp_path, WRITE).returncode == 0
    assert run(bundle, tmp_path, "while True: print('x' * 1000)").returncode == 137
    done = enclave("unseal", "out", "--dev", "-o", "opened", cwd=tmp_path)
    assert (done.returncode, "left no output" in done.stderr) == (2, True)
    [earlier] = (tmp_path / "out").iterdir()
    assert enclave("unseal", earlier, "--dev", "-o", "opened", cwd=tmp_path).returncode == 0
