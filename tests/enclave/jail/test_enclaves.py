"""A jail in which each process stands for an enclave."""

import pytest

from enclave.config import Limits
from enclave.jail.spec import Enclaves
from tests.enclave.jail.harness import MIB, python

CHILDREN = """
    import time
    for _ in range({rounds}):
        for _ in range({at_once}):
            if os.fork() == 0:
                time.sleep({seconds})
                os._exit(0)
        time.sleep({seconds} + 0.1)  # and they are left as zombies, which hold no enclave
    """
THREADS = """
    import threading, time
    for _ in range({}):
        threading.Thread(target=time.sleep, args=[{}]).start()
    """


def three(**fields):
    return Enclaves(size=128 * MIB, most=3, **fields)


def test_one_enclave_too_many_ends_the_run_as_its_memory_limit(jailed):
    ended = jailed(python(CHILDREN.format(rounds=1, at_once=3, seconds=10), enclaves=three())).exit
    assert (ended.code, ended.limit, ended.by_enclaves) == (137, "memory", True)


def test_an_enclave_that_has_ended_makes_room_for_the_next(runners):
    spec = python(CHILDREN.format(rounds=2, at_once=2, seconds=0.2), enclaves=three())
    assert runners("unprivileged")(spec).exit.code == 0


def test_an_enclave_that_is_just_ending_may_overlap_with_the_next(runners):
    code = """
        import time
        for seconds in (0.15, 0.15, 0.5):
            if os.fork() == 0:
                time.sleep(seconds)
                os._exit(0)
        time.sleep(0.5)
        """
    assert runners("unprivileged")(python(code, enclaves=three(ending_seconds=0.4))).exit.code == 0


def test_a_rehearsal_cannot_map_more_than_an_enclave_holds(runners):
    code = "import mmap; say([outcome(mmap.mmap, -1, size << 20) for size in (64, 128)])"
    spec = python(code, enclaves=three(address_space=120 * MIB))
    assert runners("unprivileged")(spec).said == ["ok", "ENOMEM"]


@pytest.mark.parametrize(("started", "seconds", "limit"), [(4, 0.2, None), (5, 10, "processes")])
def test_a_rehearsal_ends_when_threads_outnumber_the_slots(runners, started, seconds, limit):
    spec = python(THREADS.format(started, seconds), enclaves=three(threads=5))
    assert runners("unprivileged")(spec).exit.limit == limit


def test_threads_that_only_sgx_needs_are_not_taken_from_the_agents(runners):
    code = "import resource; say(resource.getrlimit(resource.RLIMIT_NPROC)[0])"
    spec = python(code, limits=Limits(processes=8), enclaves=three(spare_threads=6))
    assert runners("unprivileged", "no-cgroups")(spec).said == 8 + 6 + 1  # and process 1
