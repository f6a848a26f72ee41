import pytest

from tests.enclave.backends.gramine.support import needs_gramine

UNDER_GRAMINE = pytest.param("gramine-direct", marks=[needs_gramine, pytest.mark.slow])


@pytest.fixture(scope="module", params=["sim", UNDER_GRAMINE])
def backend(request):
    return request.param
