"""How large a bundle's enclaves are, how many a run may have, and how many threads fit in each.

Under SGX every process is an enclave, and all of a bundle's have one size. The processor holds each
to that size. No control group counts that memory, so the jail bounds it by counting the processes.
"""

import math

import msgspec

from attest.errors import BadInput
from enclave.config import BundleConfig, Limits, Sgx

_MIB, _GIB = 2**20, 2**30

RESTING_ENCLAVES = 2  # the guest's supervisor, and the agent
DEFAULT_SIZE = _GIB
DEFAULT_TOTAL = 16 * _GIB  # of all a run's enclaves, where the manifest sets no `memory`
USUAL_SIZE = 256 * _MIB  # not halved to make room for a child: NumPy needs it
MIN_SIZE = 128 * _MIB  # Gramine, Python and the guest leave about half of this
MAX_SIZE_WITHOUT_EDMM = 64 * _GIB
MAX_SIZE = 1024 * _GIB

# A new pipe takes a thread for its TLS handshake. The program and the IPC worker can each make one.
HANDSHAKE_THREADS = 2
# With the IPC worker, the timers' worker, and a thread that has ended but still holds its slot.
_GRAMINE_THREADS = HANDSHAKE_THREADS + 3
# Its main thread, the lease's, a service's, the checkpoints', and one `enclave_agent` call's.
_SUPERVISOR_THREADS = 5
OWN_THREADS = _GRAMINE_THREADS + _SUPERVISOR_THREADS
# Each slot beyond those serves a thread of the agent's, and in the supervisor a call that it makes.
MIN_THREADS = OWN_THREADS + 2
DEFAULT_THREADS = 64
MAX_DEFAULT_THREADS = 512

_STACK_BYTES = 4 * _MIB  # what a running thread takes from the enclave
_SLOT_BYTES = 360 * 1024  # what Gramine sets aside for each slot: its stacks and saved state
_LOADER_BYTES = 4 * _MIB  # Gramine's platform layer and the manifest, rounded up

# Libraries that would start a thread for each of the host's cores read these.
_POOL_VARIABLES = (
    "BLIS_NUM_THREADS",
    "GOMAXPROCS",
    "LOKY_MAX_CPU_COUNT",  # joblib
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",  # also PyTorch, scikit-learn and Arrow
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "PYTHON_CPU_COUNT",  # from Python 3.13
    "RAYON_NUM_THREADS",  # tokenizers
    "TOKIO_WORKER_THREADS",
)
_SLOTS_FOR_EACH_POOL_THREAD = 16  # so that eight pools leave the agent half of the slots
_BYTES_FOR_EACH_POOL_THREAD = 256 * _MIB  # OpenBLAS alone maps 32 MiB for each


class Sizing(msgspec.Struct, frozen=True, kw_only=True):
    """The enclaves of one bundle."""

    size: int  # of each, in bytes
    threads: int  # slots in each; with EDMM, more are added on demand
    most: int  # how many a run may have at once
    variables: dict[str, str]  # for the enclave's environment: they keep thread pools in the slots

    @property
    def address_space(self) -> int:
        """The bytes of one enclave that are left for the library OS and the program."""
        return self.size - self.threads * _SLOT_BYTES - _LOADER_BYTES


def size_enclaves(config: BundleConfig, sgx: Sgx) -> Sizing:
    """Size a bundle's enclaves, or raise BadInput if no run could start within its limits."""
    limits = config.limits
    if config.gramine and config.gramine.format <= 2:
        return _size_format_2(sgx, limits)
    size = enclave_size(sgx, limits)
    for_agent = min(limits.processes or DEFAULT_THREADS, MAX_DEFAULT_THREADS, size // _STACK_BYTES)
    threads = sgx.enclave_threads or max(MIN_THREADS, OWN_THREADS + (0 if sgx.edmm else for_agent))
    if limits.memory and limits.memory < RESTING_ENCLAVES * size:
        remedy = f"Raise `memory` to {RESTING_ENCLAVES * size >> 20}MiB or more"
        raise BadInput(
            f"Under Gramine a run or a clean room starts with {RESTING_ENCLAVES} enclaves of "
            f"{size >> 20} MiB, which do not fit in a `memory` of {limits.memory >> 20} MiB.",
            f"{remedy}, or lower or remove `enclave_size`." if sgx.enclave_size else f"{remedy}.",
        )
    if threads < MIN_THREADS and not sgx.edmm:
        raise BadInput(
            f"{threads} threads are too few for an enclave: Gramine and the guest take up to "
            f"{OWN_THREADS} of their own.",
            f"Under [limits], raise `enclave_threads` to {MIN_THREADS} or more, or leave it out.",
        )
    _check_size(sgx, size, threads)
    pool = min(
        math.ceil(limits.cpus or MAX_DEFAULT_THREADS),
        (for_agent if sgx.edmm else threads - OWN_THREADS) // _SLOTS_FOR_EACH_POOL_THREAD,
        size // _BYTES_FOR_EACH_POOL_THREAD,
    )
    return Sizing(
        size=size,
        threads=threads,
        most=max(RESTING_ENCLAVES, (limits.memory or DEFAULT_TOTAL) // size),
        variables=dict.fromkeys(_POOL_VARIABLES, str(max(1, pool))),
    )


def enclave_size(sgx: Sgx, limits: Limits) -> int:
    """In bytes, for a new bundle. SGX demands a power of two.

    EDMM changes nothing: the host cannot see how far an enclave has grown, so each counts whole.
    """
    if sgx.enclave_size or not limits.memory:
        return sgx.enclave_size or DEFAULT_SIZE
    with_a_child = max(USUAL_SIZE, limits.memory // (RESTING_ENCLAVES + 1))
    share = min(with_a_child, limits.memory // RESTING_ENCLAVES, MAX_SIZE_WITHOUT_EDMM)
    return max(MIN_SIZE, 1 << share.bit_length() >> 1)


def _size_format_2(sgx: Sgx, limits: Limits) -> Sizing:
    """These numbers are in the MRENCLAVE of stored bundles, so they must never change.

    One such enclave is larger than `memory`, so the run is held to the default total.
    """
    wanted = limits.memory + 256 * _MIB if limits.memory else _GIB
    size = sgx.enclave_size or 1 << (max(wanted, 64 * _GIB if sgx.edmm else 0) - 1).bit_length()
    threads = sgx.enclave_threads or (4 if sgx.edmm else min(limits.processes or 64, 512) + 4)
    _check_size(sgx, size, threads)
    most = max(RESTING_ENCLAVES, max(DEFAULT_TOTAL, limits.memory or 0) // size)
    return Sizing(size=size, threads=threads, most=most, variables={})


def _check_size(sgx: Sgx, size: int, threads: int) -> None:
    largest = MAX_SIZE if sgx.edmm else MAX_SIZE_WITHOUT_EDMM
    if size > largest:
        raise BadInput(
            f"An enclave of {size >> 30} GiB is over the limit of {largest >> 30} GiB.",
            "Under [limits], lower `enclave_size`" + ("." if sgx.edmm else " or set edmm = true."),
        )
    if threads * _MIB // 2 > size * 3 // 4:
        raise BadInput(
            f"{threads} threads leave too little of an enclave of {size >> 20} MiB.",
            "Under [limits], lower `enclave_threads` or raise `enclave_size`.",
        )
