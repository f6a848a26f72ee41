"""Who would keep each of the agent's files under Gramine."""

import os

from enclave.backends.gramine import translate
from enclave.config import BundleConfig
from enclave.guest import shim


class Folders:
    """Each method takes a plain path of the jail."""

    def __init__(self, config: BundleConfig) -> None:
        self._in_memory = [*translate.folders_in_memory(config), shim.SHARED_MEMORY]
        self._kinds: dict[str, str] = {f"{each.path}/": each.mode for each in config.files}
        self._kinds |= {f"{path}/": "memory" for path in self._in_memory} | {"/memfd:": "memory"}
        self._innermost_first = sorted(self._kinds, reverse=True)

    def _kind(self, path: str) -> str:
        inside = (self._kinds[each] for each in self._innermost_first if path.startswith(each))
        return next(inside, "measured")

    def is_in_memory(self, path: str) -> bool:
        return self._kind(path) == "memory"

    def is_the_hosts(self, path: str) -> bool:
        return self._kind(path) in ("read", "write")

    def is_hosts_writable(self, path: str) -> bool:
        return self._kind(path) == "write"

    def is_served(self, path: str) -> bool:
        """Whether the supervisor keeps it for all processes."""
        return self._kind(path) in ("memory", "write")

    def bytes_in_memory(self, thread: int) -> int:
        """What the folders in the supervisor's enclave would hold."""
        each = (os.statvfs(f"/proc/{thread}/root{path}") for path in self._in_memory)
        return sum((it.f_blocks - it.f_bfree) * it.f_frsize for it in each)
