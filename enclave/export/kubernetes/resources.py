"""What the agent's container asks of its node: the manifest's limits, and room for the runner."""

import math

from enclave.backends.gramine.sizing import DEFAULT_SIZE, RESTING_ENCLAVES, size_enclaves
from enclave.bundle.room_view import room_config
from enclave.config import BundleConfig
from enclave.export.kubernetes.common import Object

MIB = 2**20
RUNNER_MEMORY = 256 * MIB  # so that the runner's check of the agent fires before the kernel's
USUAL_MEMORY = 512 * MIB  # requested for an agent that sets no limit
USUAL_CPUS = 0.25
ROOMS = 2  # the clean room in use, and the one booted ahead


def agent_resources(config: BundleConfig, staged: int, devices: dict[str, str]) -> Object:
    """Return requests and limits. `staged` is the size of the bundle's measured copy."""
    limits = config.limits
    rooms = ROOMS * config.exec.memory if config.exec else 0
    memory = _mebibytes((limits.memory or USUAL_MEMORY) + rooms + RUNNER_MEMORY)
    cpu = f"{math.ceil(round((limits.cpus or USUAL_CPUS) * 1000, 6))}m"
    if config.gramine and not config.broker.simulated:
        epc = _enclave_memory(config)
        if config.exec:
            epc += ROOMS * _enclave_memory(room_config(config, config.exec))
        devices = {**devices, "sgx.intel.com/enclave": "1", "sgx.intel.com/epc": _mebibytes(epc)}
    ceilings = {"memory": limits.memory and memory, "cpu": limits.cpus and cpu}
    return {
        "requests": {
            "memory": memory,
            "cpu": cpu,
            "ephemeral-storage": _mebibytes(staged),
            **devices,
        },
        "limits": {name: value for name, value in ceilings.items() if value} | devices,
    }


def _enclave_memory(config: BundleConfig) -> int:
    """All that `memory` allows, and at least what a run starts with."""
    if config.gramine is None:
        return 0
    sizing = size_enclaves(config, config.gramine.sgx)
    # With EDMM, only what an enclave uses is backed, and its size may be far more than any node's.
    size = min(sizing.size, DEFAULT_SIZE) if config.gramine.sgx.edmm else sizing.size
    return max(config.limits.memory or 0, RESTING_ENCLAVES * size)


def _mebibytes(size: int) -> str:
    return f"{-(-size // MIB)}Mi"
