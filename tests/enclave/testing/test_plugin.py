"""The plugin as a user's project meets it: through its entry point, with no pytest-asyncio."""

import re
import subprocess

import pytest

from tests.agents import write_agent
from tests.support import REPOSITORY
from tests.tools import tool

pytest_plugins = ["pytester"]

MANUAL = (REPOSITORY / "docs/how-to/test-an-agent.md").read_text()
PLAIN = ("-p", "no:asyncio", "-p", "no:cacheprovider")
MORE = """
import asyncio
from pathlib import Path
import pytest
from enclave import BadInput

def test_no_fault_outlasts_its_run_even_inside_an_event_loop(enclave_sim):
    async def main():
        return enclave_sim.run(secrets={"model-key": "sk-test\\r\\n"})
    assert asyncio.run(main()).exit_code == 0

def test_the_policy_decides(enclave_sim):
    lenient = {"tcb": ["UpToDate", "OutOfDate"]}
    assert enclave_sim.run(secrets=SECRETS, fault="outdated-tcb", grant=lenient).exit_code == 0

def test_slips(enclave_sim):
    with pytest.raises(BadInput, match="debug-enclave"):
        enclave_sim.run(fault="debug")
    with pytest.raises(BadInput, match="model-key"):
        enclave_sim.run()
    manifest = Path("sealed.toml")
    folder = '[[files]]\\npath = "/out"\\nmode = "write"\\nsealed = true\\n'
    manifest.write_text(Path("enclave.toml").read_text() + "\\n" + folder)
    with pytest.raises(BadInput, match="this fixture makes none"):
        enclave_sim.run(manifest, secrets=SECRETS)
"""


@pytest.mark.slow
def test_the_manuals_tests_pass_in_a_users_project(pytester, monkeypatch):
    [example] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    code = "import os; assert os.environ['KEY'] == 'sk-test'; print('done')"
    write_agent(pytester.path, code, secrets=[{"name": "model-key", "env": "KEY"}])
    (pytester.path / ".enclaveignore").write_text("*\n!agent.py\n")
    pytester.makepyfile(example + MORE)
    monkeypatch.setenv("ENCLAVE_MASTER_KEY", "meant for another broker")
    pytester.runpytest_subprocess(*PLAIN).assert_outcomes(passed=8)


def test_a_project_that_does_not_use_it_pays_nothing(pytester):
    pytester.makepyfile("""
        import sys

        def test_light():
            ours = {name for name in sys.modules if name.split(".")[0] in ("enclave", "attest")}
            assert ours == {"enclave", "enclave.pytest_plugin"}
    """)
    pytester.runpytest_subprocess(*PLAIN).assert_outcomes(passed=1)


def test_the_manuals_workflow_passes_actionlint():
    [workflow] = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
    done = subprocess.run([tool("actionlint"), "-"], input=workflow, text=True, capture_output=True)
    assert (done.returncode, done.stdout) == (0, "")
