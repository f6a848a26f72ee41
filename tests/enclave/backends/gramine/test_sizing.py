"""How large enclaves are, and how many threads and enclaves a run may have."""

import itertools

import pytest

from attest.errors import BadInput
from enclave.backends.gramine import backend
from enclave.backends.gramine.sizing import MIN_THREADS, size_enclaves
from enclave.config import Agent, BundleConfig, Gramine, Limits, Sgx
from tests.enclave.builder.support import BROKER

MIB = 2**20


def config_of(sgx, version=3, **limits):
    gramine = Gramine(version, "1.9", "", sgx)
    return BundleConfig(Agent("a", "a.py"), BROKER, limits=Limits(**limits), gramine=gramine)


def sized(sgx=None, version=3, **limits):
    sgx = Sgx(**sgx or {})
    return size_enclaves(config_of(sgx, version, **limits), sgx)


@pytest.mark.parametrize("edmm", [False, True])
@pytest.mark.parametrize(
    ("memory", "size", "most"),
    [
        (None, 1024, 16),
        (256, 128, 2),
        (512, 256, 2),
        (768, 256, 3),
        (1024, 256, 4),
        (4096, 1024, 4),
    ],
)
def test_memory_is_shared_out_among_the_enclaves(edmm, memory, size, most):
    sizing = sized({"edmm": edmm}, memory=memory and memory * MIB)
    assert (sizing.size, sizing.most) == (size * MIB, most)


def test_no_run_may_have_more_enclave_memory_than_its_limit():
    amounts = [*range(256 * MIB, 2**32, 37 * MIB + 1), 2**40, 2**50]
    for memory, edmm, processes in itertools.product(amounts, (False, True), (None, 1, 10**6)):
        sizing = sized({"edmm": edmm}, memory=memory, processes=processes)
        assert sizing.size.bit_count() == 1
        assert 2 * sizing.size <= sizing.most * sizing.size <= memory
        assert sizing.threads >= MIN_THREADS
        assert sizing.address_space > 0.85 * sizing.size


@pytest.mark.parametrize(
    ("sgx", "memory", "cause"),
    [
        ({}, 255 * MIB, "2 enclaves of 128 MiB.*Raise `memory` to 256MiB"),
        ({"enclave_size": 2**30}, 2**30, "2048MiB or more, or lower or remove `enclave_size`"),
        ({"enclave_size": 2**36, "edmm": True}, 2**30, "do not fit in a `memory` of 1024 MiB"),
        ({"enclave_threads": 4}, None, "4 threads are too few.*`enclave_threads` to 12"),
        ({"enclave_threads": 11}, None, "11 threads are too few"),
    ],
)
def test_limits_that_no_run_could_start_in_are_refused(sgx, memory, cause):
    with pytest.raises(BadInput, match=f"(?s){cause}"):
        sized(sgx, memory=memory)


@pytest.mark.parametrize(
    ("sgx", "limits", "threads", "pool"),
    [
        ({}, {}, 74, "4"),
        ({}, {"cpus": 1.5}, 74, "2"),
        ({}, {"processes": 20}, 30, "1"),
        ({}, {"memory": 512 * MIB, "processes": 4096}, 74, "1"),
        ({}, {"memory": 2**35, "processes": 4096}, 522, "32"),
        ({"enclave_threads": 12}, {}, 12, "1"),
        ({"edmm": True, "enclave_threads": 4}, {}, 4, "4"),
    ],
)
def test_thread_pools_are_kept_well_within_the_slots(sgx, limits, threads, pool):
    sizing = sized(sgx, **limits)
    assert (sizing.threads, set(sizing.variables.values())) == (threads, {pool})
    assert {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"} < set(sizing.variables)


@pytest.mark.parametrize(
    ("sgx", "limits", "size", "threads", "most"),
    [
        ({}, {}, 1024, 68, 16),
        ({}, {"memory": 256 * MIB, "processes": 10}, 512, 14, 32),
        ({}, {"memory": 2 << 30, "processes": 100_000}, 4096, 516, 4),
        ({"edmm": True}, {}, 65536, 4, 2),
        ({"edmm": True}, {"memory": 2**36}, 131072, 4, 2),
        ({"enclave_size": 1 << 28, "enclave_threads": 4}, {"memory": 16 * MIB}, 256, 4, 64),
    ],
)
def test_a_format_2_bundle_keeps_the_numbers_in_its_measurement(sgx, limits, size, threads, most):
    sizing = sized(sgx, version=2, **limits)
    assert (sizing.size, sizing.threads, sizing.variables) == (size * MIB, threads, {})
    assert sizing.most == most


@pytest.mark.parametrize(("half_of_ram", "most"), [(1, 2), (5, 5), (500, 16)])
def test_by_default_real_enclaves_stay_within_half_of_the_hosts_ram(monkeypatch, half_of_ram, most):
    monkeypatch.setattr(backend, "default_memory", lambda: half_of_ram * 2**30)
    real = backend.GramineSgx("gramine-sgx")._enclaves(config_of(Sgx()), Sgx())
    assert (real.most, real.address_space, real.threads) == (most, None, None)
    assert (
        backend.GramineSgx("gramine-sgx")._enclaves(config_of(Sgx(), memory=2**32), Sgx()).most == 4
    )
