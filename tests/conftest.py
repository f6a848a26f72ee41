import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import tomli_w

from tests import postgres
from tests.support import REPOSITORY


def pytest_addoption(parser):
    stores = ["sqlite", "postgres"]
    parser.addoption("--store", choices=stores, default="sqlite", help="for the tests' brokers")


def pytest_collection_modifyitems(items):
    if not shutil.which("gramine-sgx-sign"):
        skip = pytest.mark.skip(reason="needs Gramine 1.9: see docs/how-to/run-on-sgx.md")
        for item in items:
            if item.get_closest_marker("gramine"):
                item.add_marker(skip)


def pytest_terminal_summary(terminalreporter, config):
    """Add a line for each skipped test to the file from which .ci/run makes its summary."""
    is_worker = hasattr(config, "workerinput")  # of xdist, whose first process has every report
    if (path := os.environ.get("CI_SKIPS")) and not is_worker:
        with open(path, "a") as file:
            for report in terminalreporter.stats.get("skipped", ()):
                reason = " ".join(report.longrepr[2].removeprefix("Skipped: ").split())
                print(f"{report.nodeid.partition('::')[0]}: {reason:.200}", file=file)


@pytest.fixture(scope="session")
def cluster():
    """A PostgreSQL server that tests share, and so none may stop."""
    with postgres.Cluster(durable=False) as cluster:
        yield cluster


@pytest.fixture(scope="session", autouse=True)
def _chosen_store(request):
    on_postgres = request.config.getoption("store") == "postgres"
    with postgres.choosing(request.getfixturevalue("cluster")) if on_postgres else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Keep tests away from the user's state, and builds away from any package index."""
    folder = tmp_path_factory.mktemp("environment")
    uv_config = folder / "uv.toml"
    wheels = REPOSITORY / ".cache" / "wheels"
    uv_config.write_text(tomli_w.dumps({"no-index": True, "find-links": [str(wheels)]}))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("UV_", "PIP_", "ENCLAVE_"))]:
            patch.delenv(name)
        patch.setenv("ENCLAVE_HOME", str(folder / "home"))
        patch.setenv("ENCLAVE_CACHE", str(REPOSITORY / ".cache" / "builds"))
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        patch.setenv("UV_CONFIG_FILE", str(uv_config))
        yield


@pytest.fixture(scope="session", autouse=True)
def _signals_reach_children():
    """A background job ignores SIGINT, and nohup SIGHUP. What we start would inherit that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def vectors() -> Path:
    """Public evidence from real machines, kept beside the repository."""
    folder = REPOSITORY.parent / "shared" / "vectors"
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no public test vectors at {folder}")
    return folder
