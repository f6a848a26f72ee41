"""The tutorial's own commands run in order, in one shell, and print what the page shows."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

PAGE = (REPOSITORY / "docs" / "tutorial.md").read_text()
# Each block of commands, with the block of output that follows it, if there is one.
STEPS = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)
END_OF_STEP = "--- end of step ---"


def shows(shown, printed):
    """Whether the lines shown were printed together. `...` is any text, or alone any lines."""
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    )
    return re.search(f"^{pattern}", printed, re.MULTILINE) is not None


def test_no_block_of_the_tutorial_escapes_the_test():
    assert PAGE.count("```") == 2 * sum(2 if shown else 1 for _, shown in STEPS)
    assert re.search(r"^setup:", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path):
    # The real `make setup` built the environment that runs this test, and would need an index.
    (tmp_path / "Makefile").write_text(f"setup:\n\tln -s '{sys.prefix}' .venv\n")
    done = subprocess.run(
        ["bash", "-e", "-c", "".join(f"{commands}echo {END_OF_STEP}\n" for commands, _ in STEPS)],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path), "ENCLAVE_HOME": str(tmp_path / "home")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    *outputs, _ = done.stdout.split(f"{END_OF_STEP}\n")
    for (commands, shown), printed in zip(STEPS, outputs, strict=True):
        assert shows(shown, printed), f"{commands}\nprinted:\n{printed}\nand not:\n{shown}"
