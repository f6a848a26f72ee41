import pytest

from tests.enclave.builder.support import build, write_agent


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The smallest bundle. Tests must not change it, or its folder."""
    return build(write_agent(tmp_path_factory.mktemp("plain") / "agent"))
