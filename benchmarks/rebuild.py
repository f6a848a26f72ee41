"""`enclave build` after an edit: a flat agent, and a src layout on each backend."""

import os
import subprocess
import sys
import time
from functools import partial

import tomli_w
from uv import find_uv_bin

from enclave.bench.rounds import Failed

ROUNDS = 15
BACKENDS = {
    "uv_build": "uv_build",
    "flit_core": "flit_core.buildapi",
    "hatchling": "hatchling.build",
    "poetry-core": "poetry.core.masonry.api",
    "setuptools": "setuptools.build_meta",
}


def write_project(folder, backend, dependencies):
    """Return the file to edit."""
    code = folder / ("src/triage/__init__.py" if backend else "triage.py")
    code.parent.mkdir(parents=True)
    code.write_text("def main(): pass\n")
    metadata = {"name": "triage", "version": "1", "description": "", "requires-python": ">=3.11"}
    tables = {"project": metadata | {"dependencies": dependencies}}
    if backend:
        tables["build-system"] = {"requires": [backend], "build-backend": BACKENDS[backend]}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(tables))
    (folder / "enclave.toml").write_text('[agent]\nname = "triage"\nentry = "triage:main"\n')
    subprocess.run([find_uv_bin(), "lock", "-q", "-p", sys.executable], cwd=folder, check=True)
    return code


def rebuild(folder, code):
    """Edit the code, and time the command."""
    code.write_text(f"def main(): return '{os.urandom(8).hex()}'\n")
    words = ["-m", "enclave", "build", folder, "-o", folder.with_suffix(".bundle"), "--dev"]
    start, before = time.perf_counter(), os.times()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    seconds, after = time.perf_counter() - start, os.times()
    if done.returncode:
        raise Failed(done.stderr)
    return {"rebuild, s": seconds, "CPU, s": sum(after[2:4]) - sum(before[2:4])}


async def run(bench):
    """The first, untimed build of each fetches its packages from the usual index."""
    trials = {}
    for backend in (None, "flit_core") if bench.quick else (None, *BACKENDS):
        folder = bench.folder / (backend or "flat")
        code = write_project(folder, backend, [] if bench.quick else ["openai"])
        trials[folder.name] = partial(rebuild, folder, code)
    await bench.compare(trials)
