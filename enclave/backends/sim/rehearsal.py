"""How much an agent on `sim` may use, so that it would also fit in Gramine's enclaves."""

from typing import NamedTuple

from msgspec.structs import replace

from enclave.backends.gramine.sizing import HANDSHAKE_THREADS, RESTING_ENCLAVES, size_enclaves
from enclave.backends.seam import Launch
from enclave.config import BundleConfig
from enclave.jail.spec import Enclaves

_MIB = 2**20
# What Gramine and the guest take for themselves, rounded up from runs under gramine-direct.
_LIBRARY_OS_BYTES = 16 * _MIB
_SUPERVISOR_BYTES = 64 * _MIB
_LIBRARY_OS_THREADS = 2  # its workers for messages and for timers
_LIBRARY_OS_DESCRIPTORS = 45
_STACK_BYTES = 4 * _MIB


class Capacity(NamedTuple):
    """What is left for the agent."""

    address_space: int  # of each process, in bytes
    files: int  # bytes in all the folders that lie in memory
    descriptors: int  # of each process, and for the pipes of all together
    has_edmm: bool  # without it, no page can be protected once the enclave runs


def capacity_of(config: BundleConfig) -> Capacity:
    """Raises BadInput if its limits leave no room for enclaves."""
    from enclave.backends.gramine.translate import OPEN_FILES

    sgx = config.enclave_settings
    space = size_enclaves(config, sgx).address_space - _LIBRARY_OS_BYTES
    descriptors = (config.limits.open_files or OPEN_FILES) - _LIBRARY_OS_DESCRIPTORS
    return Capacity(space, space - _SUPERVISOR_BYTES, max(descriptors, 0), sgx.edmm)


def as_under_gramine(launch: Launch, config: BundleConfig) -> Launch:
    """The launch with the enclaves' limits, and with the variables that Gramine's manifest sets."""
    sgx = config.enclave_settings
    sizing = size_enclaves(config, sgx)
    enclaves = Enclaves(
        size=sizing.size,
        most=sizing.most,
        address_space=sizing.address_space - _LIBRARY_OS_BYTES,
        stack=_STACK_BYTES,
        threads=None if sgx.edmm else sizing.threads - HANDSHAKE_THREADS - _LIBRARY_OS_THREADS,
        # Gramine's own would count towards `processes`.
        spare_threads=-min(
            RESTING_ENCLAVES * _LIBRARY_OS_THREADS, (config.limits.processes or 1) - 1
        ),
    )
    env = {**launch.env, **sizing.variables, "MALLOC_ARENA_MAX": "1"}
    return replace(launch, env=env, enclaves=enclaves)
