"""git and Node in a sealed folder, which under Gramine only the supervisor holds."""

import subprocess

import pytest

from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.builder.machine.test_git_and_node import routes, served
from tests.tools import tool

__all__ = ["routes", "served"]
pytestmark = [pytest.mark.slow, needs_gramine]

CLONES = """
import subprocess
subprocess.run(['git', 'clone', '-q', 'https://git.example.test/part', '/out/part'], check=True)
SHELL = "console.log(require('m'), child_process.execSync('git log --format=%s; (echo b)') + '')"
env = {'NODE_PATH': '/app/lib/node_modules', 'PATH': '/usr/bin'}
subprocess.run(['node', '-e', SHELL], cwd='/out/part', env=env)
"""


def test_git_clones_into_a_sealed_folder_and_node_runs_it(enclave_sim, served, routes, tmp_path):
    tool("node")
    manifest = write_agent(
        tmp_path / "agent",
        CLONES,
        agent={"programs": ["git", "node"]},
        files_in_folder={"lib/node_modules/m/index.js": "module.exports = 7"},
        files=[{"path": "/out", "mode": "write", "sealed": True}],
        network=[{"host": "git.example.test", "ca": str(served / "ca.pem")}],
    )
    result = enclave_sim.run(manifest, backend="gramine-direct", connect_to=routes)
    assert (result.stdout.split(), result.stderr) == ([b"7", b"first", b"b"], b"")
    assert (result.outputs["/out"] / "part/inner.txt").read_text() == "inner"
    subprocess.run(["git", "-C", result.outputs["/out"] / "part", "fsck", "--strict"], check=True)
