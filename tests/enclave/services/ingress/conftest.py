import os

import pytest

from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.services.ingress.estate import Estate

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="a VM's runner enters the jail's network")
BACKENDS = [
    "sim",
    pytest.param("gramine-direct", marks=needs_gramine),
    pytest.param("vm", marks=as_root),
]
outside_vms = pytest.mark.parametrize("backend", BACKENDS[:2], indirect=True)
# The endpoint decides alike under Gramine, where a run costs more.
with_each_key_holder = pytest.mark.parametrize("backend", BACKENDS[::2], indirect=True)


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    with Estate(tmp_path_factory.mktemp("estate")) as estate:
        yield estate


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param
