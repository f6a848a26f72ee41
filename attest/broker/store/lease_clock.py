"""The clock by which leases and challenges expire. Setting the date does not move it.

It starts out equal to the date, and from then on counts the machine's uptime. A reading in the
store carries it to other processes, and over a restart. Only between two machines, or two boots
of one, does the date have to say how much time has passed.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from attest.broker.store.schema import Queries, json_text, put_setting, setting

_SETTING = "lease-clock"
_LOOK_EVERY = 0.25  # seconds
_LEAST_STEP = 1.0


class _Reading(msgspec.Struct, frozen=True):
    """Three clocks at one instant."""

    lease_time: float
    date: float
    uptime: float
    boot: str  # names the boot that `uptime` counts from; "" if unknown


class LeaseClock:
    """One process's copy of the clock. `date` gives the store's time of day."""

    def __init__(self, date: Callable[[], float]) -> None:
        self._date, self._boot = date, _boot_id()
        self._offset: float | None = None  # from uptime
        self._looked = 0.0  # the date at the last look at the store

    def read(self, db: Queries) -> float:
        """The lease time, in seconds."""
        date, uptime = self._date(), _uptime()
        if self._offset is None or abs(date - self._looked) >= _LOOK_EVERY:
            self._looked, kept = date, _kept(db)
            # A replica whose machine was paused has fallen behind, and would revive lapsed leases.
            if self._offset is None or (kept and kept.lease_time > uptime + self._offset):
                self._offset = (self._since(kept, date, uptime) if kept else date) - uptime
        return uptime + self._offset

    def has_stepped(self, db: Queries) -> bool:
        """Whether the date was set since the stored reading, which would mislead a new replica."""
        lead, kept = self._date() - self.read(db), _kept(db)
        return kept is None or abs(lead - (kept.date - kept.lease_time)) > _LEAST_STEP

    def save(self, db: Queries) -> None:
        """Store a reading. No process that opens the store later starts behind it."""
        self._looked = 0.0  # so that this does not overwrite a later one
        reading = _Reading(self.read(db), self._date(), _uptime(), self._boot)
        put_setting(db, _SETTING, json_text(reading))

    def _since(self, kept: _Reading, date: float, uptime: float) -> float:
        same_boot = self._boot and self._boot == kept.boot
        return kept.lease_time + max(0.0, uptime - kept.uptime if same_boot else date - kept.date)


def _kept(db: Queries) -> _Reading | None:
    text = setting(db, _SETTING)
    return msgspec.json.decode(text, type=_Reading) if text else None


def _uptime() -> float:
    """Unlike `time.monotonic`, this runs on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _boot_id() -> str:
    boot = ""
    with suppress(OSError):  # a sandbox may hide the first, and an old kernel lacks the second
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        boot = " ".join([boot, *Path("/proc/self/timens_offsets").read_text().split()])
    return boot
