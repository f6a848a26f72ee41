"""In a confidential VM, the broker certifies the key that the runner holds, and no other."""

import time

import pytest

from attest.evidence.runner import RunnerClaims
from attest.services.expected import Expected
from attest.wire.certification import key_digest
from attest.wire.keys import to_jwk
from tests.attest.broker.attestation.cloud import VmGuest, on
from tests.attest.broker.harness import refused
from tests.attest.services.support import NAME, SERVICE, Holder
from tests.vms import KINDS

pytestmark = pytest.mark.slow


@on(KINDS)
async def test_in_a_vm_only_the_runners_key_is_certified(cloud, tee):
    vm = cloud.boot(tee)
    await cloud.allow(vm, **SERVICE)
    runner = Holder(guest := VmGuest(cloud.site, vm))
    await guest.attest()
    with refused("key-not-bound"):  # the runner has named no key
        await runner.certify()

    vm.runner = RunnerClaims(service_key=key_digest(to_jwk(runner.key.public_key())))
    await guest.attest()
    with refused("key-not-bound"):  # one that a hijacked agent made
        await Holder(guest).certify()
    await runner.certify()

    expected = Expected(broker=cloud.broker.identity, simulated=True, boot=vm.boot)
    service = expected.judge(runner.credential.certificate_der, NAME, time.time())
    assert (service.tee, service.agent_can_read_key) == (tee, False)
