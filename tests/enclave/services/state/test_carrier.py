"""Checkpoints go out and come back through a VM's carrier. The VM is a process that never boots."""

import pytest

from attest.wire.kbs import ANY_LEASE
from tests.enclave.services.ingress.estate import Estate
from tests.enclave.services.sealed.support import new_owner
from tests.enclave.services.state.support import FILES, IMPORTS

pytestmark = pytest.mark.slow

COUNTS = """
with open('log', 'ab') as log:
    log.write(b'x' * 5_000_000)
checkpoint()
print(Path('log').read_bytes().count(b'x'), flush=True)
os.kill(os.getppid(), 9)
"""


def test_a_vm_goes_on_from_a_killed_vms_checkpoint(tmp_path):
    with Estate(tmp_path) as estate:
        built = estate.build(backend="vm", files=FILES[:1])
        outputs = {"/state": [new_owner().recipient]}
        order = estate.wait(estate.broker.create_order("triage", outputs=outputs))
        options = {"job": order.id, "replaces": [ANY_LEASE], "mounts": {"/state": tmp_path / "out"}}
        for count in (5_000_000, 10_000_000):
            running = estate.start(built, IMPORTS + COUNTS, **options)
            result = running.future.result(300)
            assert running.output == b"%d\n" % count, result
