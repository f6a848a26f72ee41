import os
import tempfile
from pathlib import Path

import pytest

from tests.enclave.jail.harness import Runner


@pytest.fixture(scope="session")
def runners():
    """Gives one shared runner for each set of options."""
    started = {}

    def get(*options):
        if options not in started:
            started[options] = Runner(*options)
        return started[options]

    yield get
    for runner in started.values():
        runner.__exit__()


@pytest.fixture(params=["root", "unprivileged"])
def user(request):
    if request.param == "root" and os.getuid() != 0:
        pytest.skip("needs root")
    return request.param


@pytest.fixture
def jailed(runners, user):
    return runners(user)


@pytest.fixture
def folder():
    """Unlike `tmp_path`, any user can use it."""
    with tempfile.TemporaryDirectory(prefix="jail é ") as name:
        os.chmod(name, 0o777)
        yield Path(name).resolve()
