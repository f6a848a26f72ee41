import pytest
import pytest_asyncio

from tests.enclave.services.limits.runs import BACKENDS, runs_on


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=BACKENDS)
async def runs(request, tmp_path_factory):
    """With an ENCLAVE_HOME of their own, so that `--all` and a changed copy touch no other run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENCLAVE_HOME", str(tmp_path_factory.mktemp("home")))
        async with runs_on(request.param, tmp_path_factory) as runs:
            yield runs
