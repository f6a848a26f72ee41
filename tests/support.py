"""What tests of every part share."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
ENCLAVE = [sys.executable, "-m", "enclave"]


def enclave(*words, env=None, stdin="", cwd=None):
    """Run the command as a user would. No outcome may be a traceback of ours."""
    done = subprocess.run(
        [*ENCLAVE, *map(str, words)],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        input=stdin,
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert "enclave/cli/main.py" not in done.stderr, done.stderr
    return done
