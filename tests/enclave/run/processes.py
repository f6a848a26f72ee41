"""Looking at the processes that a test started."""

import os
from contextlib import suppress
from pathlib import Path


def descendants(ancestor):
    """The command line of each live process below `ancestor`, by its id."""
    found = {}
    for children in Path(f"/proc/{ancestor}/task").glob("*/children"):
        with suppress(OSError):
            for pid in map(int, children.read_text().split()):
                with suppress(OSError):
                    if words := Path(f"/proc/{pid}/cmdline").read_bytes():
                        found |= {pid: words, **descendants(pid)}
    return found


def alive(pids):
    return [pid for pid in pids if os.path.exists(f"/proc/{pid}/exe")]
