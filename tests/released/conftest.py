import json
import shutil
from pathlib import Path

import pytest

from tests.support import enclave

HERE = Path(__file__).parent


class Site:
    """A folder with an owner's and a host's state, in which today's commands are run."""

    def __init__(self, folder):
        self.folder, self.broker = folder, folder / "owner" / "broker"

    def command(self, words, home="owner"):
        env = {"ENCLAVE_HOME": self.folder / home}
        return enclave(*words.split(), env=env, cwd=self.folder)

    def json(self, words):
        first, dashes, rest = words.partition(" -- ")
        done = self.command(f"{first} --json{dashes}{rest}")
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def site(tmp_path):
    """A private copy of the fixtures, since opening a store migrates it."""
    folder = shutil.copytree(HERE / "data", tmp_path / "site")
    for path in folder.rglob("*"):  # Git does not keep these modes
        path.chmod(0o700 if path.is_dir() else 0o600)
    shutil.copytree(HERE / "project", folder / "project")
    return Site(folder)
