"""The process that becomes the agent, or a clean room's script.

It is forked at boot, before the supervisor has a key or has imported what attests. So the
supervisor goes on whatever the child does: holding the GIL, calling `os._exit` or `exec`, crashing.
"""

import gc
import marshal
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from enclave.guest import shim
from enclave.guest.failures import Failure

UNDER_GRAMINE: bool = sys.modules["_enclave_importer"].UNDER_GRAMINE
STREAMS = {"stdout": 1, "stderr": 2}
_SIGN = b"!"  # no marshalled value starts so


class Child:
    """Calls `become` with the arguments of `start`. `captures` takes its stdout and stderr.

    An `early` child does not wait for `start`. Its `become` is given the far end of the pipe
    `notes`, and the pipe on which `announce` and then `start` write, for `await_start`.
    """

    def __init__(
        self, become: Callable[..., NoReturn], *, captures: bool, early: bool = False
    ) -> None:
        orders, self._orders = os.pipe()
        self.notes, notes = os.pipe() if early else (-1, -1)
        # Under Gramine no pipe may have several writers, so there the shim carries the console.
        pipes = {name: os.pipe() for name in STREAMS if captures and not UNDER_GRAMINE}
        self.pid = os.fork()
        for ours, theirs in ((self._orders, orders), *pipes.values()):
            os.close(theirs if self.pid else ours)
        if early:
            os.close(notes if self.pid else self.notes)
        if self.pid == 0:
            gc.enable()
            if early and UNDER_GRAMINE and not os.read(orders, 1):
                os._exit(Failure.exit_code)
            arguments = (notes, orders) if early else _warm_up_until_start(orders)
            os.setpgid(0, 0)  # so that what it sends to its group spares the supervisor
            for name, number in STREAMS.items() if captures else ():
                path = f"{shim.CONSOLE}/{name}"
                replace(number, pipes[name][1] if pipes else os.open(path, os.O_WRONLY))
            become(*arguments)
        self.console = {name: ours for name, (ours, _) in pipes.items()}

    def begin(self) -> None:
        """Under Gramine an early child waits for this, because it needs the shim's server."""
        if UNDER_GRAMINE:
            os.write(self._orders, _SIGN)

    def announce(self) -> None:
        """Tell an early child that a run is waiting for it."""
        with suppress(BrokenPipeError):
            os.write(self._orders, _SIGN)

    def start(self, *arguments: Any) -> None:
        with open(self._orders, "wb") as pipe:
            pipe.write(marshal.dumps(arguments))

    def poll(self) -> int | None:
        """Its exit code once it has ended, which is negative after a signal."""
        ended, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None


def replace(number: int, descriptor: int) -> None:
    """Move `descriptor` to a standard stream's number."""
    os.dup2(descriptor, number)
    os.close(descriptor)


def _warm_up_until_start(orders: int) -> tuple[Any, ...]:
    """Do now, on another processor, what would otherwise delay the agent."""
    # This copies the pages that it shares with its parent. Freezing them instead would be faster,
    # but a file that the agent left open could then go unflushed at its exit.
    gc.collect()
    compile("", "", "exec")  # the first call sets the compiler up
    return await_start(orders)


def await_start(orders: int) -> tuple[Any, ...]:
    """In the child: the arguments of `start`."""
    with open(orders, "rb") as pipe:
        try:
            return tuple(marshal.loads(pipe.read().lstrip(_SIGN)))  # noqa: S302 (from its parent)
        except (EOFError, ValueError, OSError):  # the supervisor has stopped, or the host cut it
            os._exit(Failure.exit_code)
