"""`.ci/run` in a copy of the repository's frame, where each `make` target runs one tiny suite."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

pytestmark = pytest.mark.slow

PYTEST = f"{sys.executable} -m pytest -q -p no:cacheprovider"
MAKEFILE = f"""
lint demo test-gallery test-cpython test-postgres test-pythons test-vm: ;
test: ; {PYTEST} -n 1 tests/test_quick.py
test-slow: ; {PYTEST} tests/test_slow.py
"""
SKIPPING = "import pytest\ndef test_skips(): pytest.skip('needs {}')\n"


@pytest.mark.parametrize("has_vectors", [True, False])
def test_it_ends_with_the_skips_of_every_suite_and_fails_without_vectors(tmp_path, has_vectors):
    clone = tmp_path / "clone"
    files = {
        "Makefile": MAKEFILE,
        "scripts/system-packages.sh": "#!/bin/sh\n",
        "scripts/test-tools.sh": "#!/bin/sh\n",
        "scripts/test-pythons.sh": "#!/bin/sh\n",
        "tests/test_quick.py": SKIPPING.format("a"),
        "tests/test_slow.py": SKIPPING.format("b") + "def test_reads(vectors): assert vectors\n",
    }
    for name, text in files.items():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text(text)
        (clone / name).chmod(0o755)
    shutil.copytree(REPOSITORY / ".ci", clone / ".ci")
    for name in ("pyproject.toml", "tests/conftest.py", "tests/postgres.py", "tests/support.py"):
        shutil.copy(REPOSITORY / name, clone / name)
    if has_vectors:
        (tmp_path / "shared" / "vectors").mkdir(parents=True)

    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run([clone / ".ci/run"], env=env, capture_output=True, text=True)
    before, summary = done.stdout.split("Skipped tests")
    assert "1 tests/test_quick.py: needs a\n" in summary
    assert "1 tests/test_slow.py: needs b\n" in summary
    assert (done.returncode == 0) is has_vectors
    assert ("no public test vectors" in before) is not has_vectors
    assert (
        "not reached: test-slow test-gallery test-cpython test-postgres test-pythons test-vm demo"
        in summary
    ) is not has_vectors
