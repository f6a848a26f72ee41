"""What the agent's container asks of its node: the manifest's limits, and room for the runner."""

import math

from enclave.config import BundleConfig, Limits, Sgx
from enclave.export.kubernetes.common import MIB, Object, mebibytes
from enclave.gramine.translate import enclave_size

__all__ = ["RUNNER_MEMORY", "agent_resources"]

RUNNER_MEMORY = 256 * MIB  # so that the runner's check of the agent fires before the kernel's
USUAL_MEMORY = 512 * MIB  # requested for an agent that sets no limit
USUAL_CPUS = 0.25
ROOMS = 2  # the clean room in use, and the one booted ahead


def agent_resources(config: BundleConfig, staged: int, devices: dict[str, str]) -> Object:
    """`staged` is the size of the bundle's measured copy."""
    limits = config.limits
    rooms = ROOMS * config.exec.memory if config.exec else 0
    memory = mebibytes((limits.memory or USUAL_MEMORY) + rooms + RUNNER_MEMORY)
    cpu = f"{math.ceil(round((limits.cpus or USUAL_CPUS) * 1000, 6))}m"
    if config.gramine and not config.broker.simulated:
        epc = _enclave_memory(config.gramine.sgx, limits)
        if config.exec:
            room = Sgx(edmm=config.gramine.sgx.edmm), Limits(memory=config.exec.memory)
            epc += ROOMS * _enclave_memory(*room)
        devices = {**devices, "sgx.intel.com/enclave": "1", "sgx.intel.com/epc": mebibytes(epc)}
    ceilings = {"memory": limits.memory and memory, "cpu": limits.cpus and cpu}
    return {
        "requests": {
            "memory": memory,
            "cpu": cpu,
            "ephemeral-storage": mebibytes(staged),
            **devices,
        },
        "limits": {name: value for name, value in ceilings.items() if value} | devices,
    }


def _enclave_memory(sgx: Sgx, limits: Limits) -> int:
    """With EDMM, an enclave's size is address space, and only what it uses is backed."""
    size = enclave_size(sgx, limits)
    return min(size, enclave_size(Sgx(), limits)) if sgx.edmm else size
