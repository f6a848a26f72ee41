"""Chooses how to enforce each limit on this machine, and refuses where nothing can."""

import contextlib
import itertools
import os
import resource
from typing import get_args

from attest.errors import BadInput, Unavailable
from enclave.config import Limits
from enclave.jail.bubblewrap import kernel_version
from enclave.jail.cgroups import Groups, own_parents
from enclave.jail.spec import LimitName

__all__ = ["DELEGATE", "SAMPLE_SECONDS", "Enforcer"]

SAMPLE_SECONDS = 0.05
DELEGATE = f"systemd-run {'--user ' * bool(os.getuid())}--scope -p Delegate=yes enclave run ..."

_SAMPLED = f"sampled every {SAMPLE_SECONDS * 1000:.0f} ms"
_PINNED = "CPU affinity"
_RLIMIT = "RLIMIT_NPROC"
_turns = itertools.count(os.getpid())  # spreads pinned jails over the CPUs


class Enforcer:
    """One jail's limits. `how` names the mechanism of each that is set."""

    def __init__(self, limits: Limits, waive: frozenset[str], held: contextlib.ExitStack) -> None:
        chosen = _check(limits, waive)
        self._limits = limits
        self.groups = Groups(limits, own_parents() if chosen - {"time"} else {})
        held.callback(self.groups.remove)
        self.how: dict[str, str] = {}
        for name in sorted(chosen):
            if parent := self.groups.enforced.get(name):
                self.how[name] = f"cgroup v{parent.version}"
            elif fallback := _fallback(name, limits):
                self.how[name] = fallback
            elif name in waive:
                self.how[name] = "waived"
            else:
                raise Unavailable(
                    f"Nothing here can enforce the limit on {name}: "
                    "without a control group, it must be a whole number.",
                    f"Give the runner a control group ({DELEGATE}), or waive the limit.",
                )

    @property
    def pins_cpus(self) -> bool:
        return self.how.get("cpus") == _PINNED

    @property
    def sampled(self) -> dict[LimitName, int]:
        """The limits that the runner itself must watch."""
        names: tuple[LimitName, ...] = ("memory", "processes")
        return {n: getattr(self._limits, n) for n in names if self.how.get(n) == _SAMPLED}

    def restrain(self, pid: int) -> None:
        """Set what the process, which is yet to become the program, will pass to its children."""
        # A core file would hold secrets. A limit of 1 also stops a pipe to a crash reporter.
        _lower(pid, resource.RLIMIT_CORE, 1)
        if self._limits.processes and self.how["processes"] == _RLIMIT:
            _lower(pid, resource.RLIMIT_NPROC, self._limits.processes + 1)  # process 1 counts
        if self._limits.cpus and self.pins_cpus:
            cpus = sorted(os.sched_getaffinity(0))
            count = min(int(self._limits.cpus), len(cpus))
            os.sched_setaffinity(pid, {cpus[next(_turns) % len(cpus)] for _ in range(count)})


def _check(limits: Limits, waive: frozenset[str]) -> set[LimitName]:
    names: tuple[LimitName, ...] = get_args(LimitName)
    if unknown := waive - {*names}:
        raise BadInput(f"There is no limit {min(unknown)!r} to waive.", f"Use {', '.join(names)}.")
    chosen = {name for name in names if getattr(limits, name) is not None}
    for name in chosen:
        if not 0 < getattr(limits, name) < 2**62:
            raise BadInput(f"The limit on {name} is out of range.", "Give a positive number.")
    return chosen


def _fallback(name: LimitName, limits: Limits) -> str | None:
    if name == "time":
        return "timer"
    if name == "cpus":
        cpus = min(getattr(limits, name), len(os.sched_getaffinity(0)))
        return _PINNED if cpus == int(cpus) else None
    # RLIMIT_NPROC exempts root, and before Linux 5.14 it counted all of a user's processes.
    by_jail = os.getuid() != 0 and kernel_version() >= (5, 14)
    return _RLIMIT if name == "processes" and by_jail else _SAMPLED


def _lower(pid: int, kind: int, value: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    resource.prlimit(pid, kind, (value, value))
