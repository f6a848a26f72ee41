"""Default limits: enough for any honest agent, and less than the host has."""

import os

from enclave.config import Limits
from enclave.jail.cgroups import own_memory_limit

PROCESSES = 4096
OPEN_FILES = 8192
FILES = 1_000_000
OUTPUT = 4 * 2**30
OUTPUT_PERIOD = 86400.0  # seconds; a service logs for weeks

_RUNNER_MEMORY = 128 * 2**20


def default_memory() -> int:
    """Half of the host's RAM, or less in a container, whose limit could kill the runner too."""
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    outer = own_memory_limit()
    return half if outer is None else min(half, max(outer // 2, outer - _RUNNER_MEMORY))


def jail_defaults() -> Limits:
    """The default limits. That on CPUs groups the processes, so that many get only one share."""
    return Limits(default_memory(), os.cpu_count(), processes=PROCESSES, open_files=OPEN_FILES)
