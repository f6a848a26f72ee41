"""The room's entry: it attests for one call, has that call's snippet run, answers, and ends."""

import os
from typing import NoReturn

from enclave.guest.room.worker import Worker


def main() -> NoReturn:
    # First, so that the process which runs the snippet never holds the room's key or its line.
    worker = Worker()

    from enclave.guest.room.keeper import keep

    keep(worker)
    os._exit(0)
