"""The `disk` limit comes after the guest's fork, and must not look like drift meanwhile."""

from enclave.control.drift import jail_drift
from enclave.jail.launch import start_jail
from enclave.jail.sampling import jailed_processes
from tests.enclave.jail.harness import python
from tests.support import until


async def test_a_child_that_was_forked_before_the_cap_gets_it_too():
    async with start_jail(python("import time; os.fork(); time.sleep(60)")) as jail:
        await until(lambda: len(jailed_processes(jail.root)) == 2)
        jail.cap_file_size(2**20)
        assert jail_drift(jail, {}) is None
