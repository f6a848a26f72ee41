"""With --dev, only the whole output of the last run, if that succeeded, passes for a result."""

import json

import pytest

from tests.agents import probe, write_agent
from tests.enclave.services.sealed.support import read_tree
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


def run(bundle, folder, code, *options):
    words = "--dev", "--mount", "/out=out", *options, "--", *probe(code)
    return enclave("run", bundle, *words, cwd=folder)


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

    reading = "print(open('/out/a').read())"
    seeded = run(bundle, tmp_path, reading, "--input=/out=out")
    assert (seeded.returncode, seeded.stdout) == (126, "")
    assert "may be unfinished" in seeded.stderr
    assert run(bundle, tmp_path, reading, "--input=/out=opened").stdout == "1\n"


def test_an_earlier_output_does_not_pass_for_that_of_a_run_that_left_none(bundle, tmp_path):
    assert run(bundle, tmp_path, WRITE).returncode == 0
    assert run(bundle, tmp_path, "while True: print('x' * 1000)").returncode == 137
    done = enclave("unseal", "out", "--dev", "-o", "opened", cwd=tmp_path)
    assert (done.returncode, "left no output" in done.stderr) == (2, True)
    seeded = run(bundle, tmp_path, "", "--input=/out=out")
    assert (seeded.returncode, "left no output" in seeded.stderr) == (125, True)
    [earlier] = (tmp_path / "out").iterdir()
    assert enclave("unseal", earlier, "--dev", "-o", "opened", cwd=tmp_path).returncode == 0
