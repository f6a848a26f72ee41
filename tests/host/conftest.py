"""`make test-host`: one Debian 13 in qemu, set up by docs/how-to/deploy-with-systemd.md."""

import subprocess
from pathlib import Path

import pytest

from tests.host.machine import Machine
from tests.host.manual import set_up


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """The broker is serving, and the page's agent has run once."""
    folder = tmp_path_factory.mktemp("machine")
    subprocess.run([Path(__file__).with_name("make-disk.sh"), folder], check=True)
    machine = Machine(folder)
    try:
        machine.boot()
        set_up(machine)
        yield machine
    finally:
        machine.stop()
        (folder / "disk.raw").unlink()
