"""The room's entry: it attests for one call, has that call's snippet run, answers, and ends."""

import os
import sys
from typing import Any, NoReturn

from enclave.contract.rooms import SNIPPET_NAME, WORK_FOLDER
from enclave.guest.agent import run_agent
from enclave.guest.child import UNDER_GRAMINE, Child, replace


def main() -> NoReturn:
    """Return in neither process. The snippet's leaves by `SystemExit`."""
    # First, so that the process which runs the snippet never holds the room's key or its line.
    child = Child(_become_snippet, captures=True)

    from enclave.guest.room.server import keep

    keep(child)
    os._exit(0)


def _become_snippet(_order: dict[str, Any]) -> NoReturn:
    replace(0, os.open(os.devnull, os.O_RDONLY))  # until now, it was the host's
    if UNDER_GRAMINE:
        os.chmod("/dev/tty", 0)  # another name for the host's streams
    # What it printed before a crash or a time-out should not be lost in a buffer.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ["OMP_NUM_THREADS"] = "1"  # NumPy's one for each core could exceed `processes`
    run_agent(SNIPPET_NAME, [], WORK_FOLDER)
