from contextlib import closing

import pytest

from enclave.host.tpm.enrolment import endorsement
from enclave.host.tpm.quoting import TpmQuoter
from sim.sgx.vendor import Vendor
from sim.tpm.software import SoftwareTpm
from tests.attest.broker.harness import Machine
from tests.attest.receipts.support import Owner


@pytest.fixture(scope="session")
def owner(tmp_path_factory):
    vendor = Vendor.create()
    with SoftwareTpm(tmp_path_factory.mktemp("receipts") / "tpm", persist=True) as tpm:
        keys = endorsement(tpm.tcti)
        with closing(TpmQuoter(tpm.tcti, keys.ak_handle)) as quoter:
            yield Owner(vendor, Machine(tpm.tcti, keys, quoter, vendor.make_platform()))


@pytest.fixture(scope="session")
def receipt(owner):
    return owner.run()
