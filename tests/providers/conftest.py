import subprocess

import pytest

from tests.attest.relay.support import Upstream
from tests.providers.stand_ins import Providers
from tests.providers.support import SDKS


@pytest.fixture
async def providers(tmp_path):
    """The stand-ins, served at `providers.upstream`."""
    if not (SDKS / ".ready").exists():
        pytest.fail("The providers' SDKs are not installed. Run `make test-slow`.")
    repository = tmp_path / "repositories" / "team" / "rules.git"
    subprocess.run(["git", "init", "-q", "--bare", repository], check=True)
    providers = Providers(tmp_path / "repositories")
    async with Upstream(*providers.hosts) as providers.upstream:
        providers.upstream.reply = providers
        yield providers
