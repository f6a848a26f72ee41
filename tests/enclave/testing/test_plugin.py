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
"""


@pytest.mark.slow
def test_the_manuals_tests_pass_in_a_users_project(pytester, monkeypatch):
    example = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    code = "import os; assert os.environ['KEY'] == 'sk-test'; print('done')"
    answer = {"sealed.py": "open('/out/answer.txt', 'w').write(open('/in/claim.txt').read())"}
    modes = {"/in": "read", "/out": "write"}
    folders = [{"path": path, "mode": mode, "sealed": True} for path, mode in modes.items()]
    sealed = {"agent": {"entry": "sealed.py"}, "files_in_folder": answer, "files": folders}
    write_agent(pytester.path, **sealed).rename(pytester.path / "sealed.toml")
    write_agent(pytester.path, code, secrets=[{"name": "model-key", "env": "KEY"}])
    (pytester.path / ".enclaveignore").write_text("*\n!agent.py\n!sealed.py\n")
    pytester.makepyfile(example + MORE)
    monkeypatch.setenv("ENCLAVE_MASTER_KEY", "meant for another broker")
    pytester.runpytest_subprocess(*PLAIN).assert_outcomes(passed=9)


@pytest.mark.parametrize(
    ("words", "backend"),
    [
        ((), "sim"),
        (("-o", "enclave_backend=of-the-file"), "of-the-file"),
        (("-o", "enclave_backend=of-the-file", "--enclave-backend", "typed"), "typed"),
    ],
)
@pytest.mark.slow
def test_a_whole_pytest_run_takes_a_backend(pytester, words, backend):
    pytester.makepyfile(f"def test_it(enclave_sim): assert enclave_sim.backend == {backend!r}")
    pytester.runpytest_subprocess(*PLAIN, *words).assert_outcomes(passed=1)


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
