import pytest

from enclave.host.tpm.enrolment import endorsement
from sim.tpm.software import SoftwareTpm
from sim.tpm.vendor import TpmVendor
from tests.attest.tpm.support import quote_of


@pytest.fixture(scope="session")
def tpm_vendor():
    return TpmVendor.create()


@pytest.fixture(scope="session")
def tpm_state(tmp_path_factory, tpm_vendor):
    """Every test's TPM lives at a path that no socket and no swtpm option could hold."""
    folder = tmp_path_factory.mktemp("tpm") / ("état, d'un $TPM " * 10) / "state"
    tpm_vendor.make_factory().manufacture(folder)
    return folder


@pytest.fixture(scope="session")
def identity(tpm_state):
    with SoftwareTpm(tpm_state, persist=True) as tpm:
        return endorsement(tpm.tcti)


@pytest.fixture
def tpm(tpm_state, identity):
    with SoftwareTpm(tpm_state) as running:
        yield running


@pytest.fixture
def blank_tpm(tmp_path):
    with SoftwareTpm(tmp_path / "blank", persist=True) as running:
        yield running


@pytest.fixture(scope="session")
def evidence(tpm_state, identity):
    with SoftwareTpm(tpm_state) as running:
        return quote_of(running, identity)
