"""Which of a standing order's leases belong to runs that have died on this host.

A runner locks a file for each lease that it holds, and removes it once the run has closed. The
kernel drops the lock when the runner dies, so a file that nobody locks names a lease that the next
run may replace.
"""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MAX_REPLACED = 15  # the broker takes one more, for --take-over


class LeaseFiles:
    """One order's files in one folder. Without them, a restart waits for the lease to lapse."""

    def __init__(self, folder: Path, order: str) -> None:
        self._folder, self._prefix = folder, f".{order}.lease."

    def hold(self, lease: str) -> BinaryIO | None:
        """Mark the lease as a live run's, until the returned file is closed."""
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            file = open(self._path(lease), "xb", buffering=0)  # noqa: SIM115
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(_identity(file))
            return file
        return None

    def dead(self) -> list[str]:
        """The leases of runs that ended without closing."""
        leases = []
        for path in sorted(self._folder.glob(self._prefix + "[0-9a-f]" * 32)):
            with suppress(OSError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if file.read(64) == _identity(file):
                    leases.append(path.name.removeprefix(self._prefix))
        return leases[:MAX_REPLACED]

    def forget(self, leases: Iterable[str]) -> None:
        """These leases have ended."""
        for lease in leases:
            with suppress(OSError):
                self._path(lease).unlink()

    def _path(self, lease: str) -> Path:
        return self._folder / f"{self._prefix}{lease}"


def _identity(file: BinaryIO) -> bytes:
    """A copy of the folder has no locks, and must not make a live run pass for a dead one."""
    return b"%d" % os.fstat(file.fileno()).st_ino
