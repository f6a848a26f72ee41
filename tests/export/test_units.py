"""The systemd units in docs/deploy.md."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents import write_agent
from tests.deployment import Deployment, succeed
from tests.support import REPOSITORY, enclave
from tests.tools import tool

PAGE = (REPOSITORY / "docs/deploy.md").read_text()
UNITS = dict(re.findall(r"```ini\n# /etc/systemd/system/(\S+)\n(.*?)```", PAGE, re.DOTALL))
COMMAND = "/opt/enclave/bin/enclave"


def complaints(folder, units):
    for name, text in units.items():
        (folder / name).write_text(
            text.replace(COMMAND, str(Path(sys.executable).parent / "enclave"))
        )
    command = [tool("systemd-analyze"), "verify", *(folder / name for name in units)]
    done = subprocess.run(command, capture_output=True, text=True)
    # It exits with 0 after a key that it does not know, and also remarks on the machine's units.
    return [line for line in done.stderr.splitlines() if "enclave" in line or done.returncode]


@pytest.mark.slow
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    assert len(UNITS) == 3
    assert complaints(tmp_path, UNITS) == []
    misspelt = {name: text.replace("Delegate=", "Delegates=") for name, text in UNITS.items()}
    assert "Delegates" in "".join(complaints(tmp_path, misspelt))


@pytest.mark.slow
def test_the_units_commands_enrol_once_and_run_twice(tmp_path):
    def commands(unit, **replacements):
        text = UNITS[unit].replace("\\\n", "")
        for old, new in replacements.items():
            text = text.replace(old, str(new))
        return [line.split() for line in re.findall(rf"ExecStart\w*={COMMAND} (.*)", text)]

    owner = Deployment(tmp_path)
    owner.publish(write_agent(tmp_path / "agent", "print('ran')"), "triage.bundle")
    owner.as_owner("broker", "join-token", "-o", owner.host / "token")
    assert commands("enclave-broker.service") == [["broker", "serve", "--listen", "0.0.0.0:8443"]]
    with owner.serving() as url:  # that command, on loopback
        here = {"%d": owner.host, "/etc/enclave": owner.host, "%i": "triage"}
        here |= {"https://OWNER:8443": url, "%L/enclave": owner.host}
        words = commands("enclave-agent@.service", **here) * 2
        said = [succeed(enclave(*each, env=owner.host_env)).split()[0] for each in words]
    assert said == ["Enrolled", "ran", "Already", "ran"]
