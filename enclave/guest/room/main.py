"""The room's entry: it attests for one call, has that call's snippet run, answers, and ends."""

import os
import sys
from typing import NoReturn

from enclave.contract.rooms import SNIPPET_NAME, WORK_FOLDER
from enclave.guest.agent import run_agent
from enclave.guest.child import UNDER_GRAMINE, Child, replace


def main() -> NoReturn:
    """Fork. Neither process returns: the snippet's ends by raising `SystemExit`."""
    # First, so that the process which runs the snippet never holds the room's key or connection.
    child = Child(_become_snippet, captures=True)

    from enclave.guest.room.server import answer_one_call

    answer_one_call(child)
    os._exit(0)


def _become_snippet() -> NoReturn:
    replace(0, os.open(os.devnull, os.O_RDONLY))  # until now, it was the host's
    if UNDER_GRAMINE:
        os.chmod("/dev/tty", 0)  # another name for the host's streams
    # What it printed before a crash or a time-out should not be lost in a buffer.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ["OMP_NUM_THREADS"] = "1"  # NumPy's one for each core could exceed `processes`
    run_agent(SNIPPET_NAME, [], WORK_FOLDER)
