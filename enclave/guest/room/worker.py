"""The process that becomes the snippet, as its parent sees it.

Being a process apart, it can crash or spin in native code and still have its output returned.
"""

import os
import signal

from enclave.contract.rooms import WORK_FOLDER
from enclave.guest.child import Child
from enclave.guest.failures import Failure
from enclave.guest.serving import ChildServer


class Capped:
    """The first `cap` bytes of a stream."""

    def __init__(self, cap: int) -> None:
        self.data, self.truncated = bytearray(), False
        self._cap = cap

    def take(self, data: bytes) -> int:
        space = self._cap - len(self.data)
        self.data += data[:space]
        self.truncated |= len(data) > space
        return len(data)


def run_snippet(
    child: Child, files: dict[str, bytes], seconds: float, cap: int
) -> tuple[int | None, dict[str, Capped]]:
    """Return its streams, and its exit code: negative after a signal, or None if time ran out."""
    for name, content in files.items():
        path = f"{WORK_FOLDER}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
    streams = {"stdout": Capped(cap), "stderr": Capped(cap)}
    server = ChildServer(child, streams)
    child.start({})
    code = server.run(seconds)
    if code == -signal.SIGKILL:
        os._exit(128 + signal.SIGKILL)  # only the runner can tell whether a limit did that
    return Failure.exit_code if code == 0 and server.failures else code, streams
