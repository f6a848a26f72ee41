import pytest

from tests.enclave.services.ingress.estate import Estate


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    with Estate(tmp_path_factory.mktemp("estate")) as estate:
        yield estate
