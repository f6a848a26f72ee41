"""Chooses how to enforce each limit on this machine, and refuses where nothing can."""

import contextlib
import itertools
import os
import resource
from typing import get_args

import msgspec

from attest.errors import BadInput, Unavailable
from enclave.config import Limits
from enclave.jail.bubblewrap import kernel_version
from enclave.jail.cgroups import Groups, own_parents
from enclave.jail.spec import JailSpec, LimitName

SAMPLE_SECONDS = 0.05
DEFAULT_SAMPLE_SECONDS = 0.25  # a default leaves the host room to overshoot into
DELEGATE = f"systemd-run {'--user ' if os.getuid() else ''}--scope -p Delegate=yes enclave run ..."

_LARGEST = 2**63 - 1
_SAMPLED = "sampled"
_PINNED = "CPU affinity"
_RLIMIT = "RLIMIT_NPROC"
# Spreads pinned jails over the CPUs. Not by process id, which is 1 in every container.
_next_cpu = itertools.count(int.from_bytes(os.urandom(2)))


def sampled_every(seconds: float) -> str:
    """How `Enforcer.how` names sampling at this interval."""
    return f"{_SAMPLED} every {seconds * 1000:.0f} ms"


class Enforcer:
    """One jail's `limits`, defaults included. `how` names the mechanism of each that is set."""

    def __init__(self, spec: JailSpec, held: contextlib.ExitStack) -> None:
        chosen = _check(spec.limits, spec.waive)
        defaulted = _check(spec.defaults, spec.waive) - chosen
        defaults = {name: getattr(spec.defaults, name) for name in defaulted}
        limits = msgspec.structs.replace(spec.limits, **defaults)
        if spec.enclaves and spec.limits.processes:
            processes = spec.limits.processes + spec.enclaves.spare_threads
            limits = msgspec.structs.replace(limits, processes=processes)
        self.limits, self._enclaves = limits, spec.enclaves
        grouped = limits.memory or limits.cpus or limits.processes
        self.groups = Groups(limits, own_parents() if grouped else {})
        held.callback(self.groups.remove)
        self.how: dict[str, str] = {}
        self.sampled: dict[LimitName, float] = {}  # how often the runner itself must look
        self.rlimits: dict[int, int] = {}  # as they were set
        for name in sorted(chosen | defaulted):
            fallback = _fallback(name, limits)
            if parent := self.groups.enforced.get(name):
                self.how[name] = f"cgroup v{parent.version}"
            elif name == "cpus" and name in defaulted:
                self.limits = msgspec.structs.replace(limits, cpus=None)  # only a group helps
            elif fallback == _SAMPLED:
                self.sampled[name] = SAMPLE_SECONDS if name in chosen else DEFAULT_SAMPLE_SECONDS
                self.how[name] = sampled_every(self.sampled[name])
            elif fallback:
                self.how[name] = fallback
            elif name in spec.waive:
                self.how[name] = "waived"
            else:
                raise Unavailable(
                    f"Nothing here can enforce the limit on {name}: "
                    "without a control group, it must be a whole number.",
                    f"Give the runner a control group ({DELEGATE}), or waive the limit.",
                )
        self.pins_cpus = self.how.get("cpus") == _PINNED

    def apply(self, pid: int) -> None:
        """Set what the process, which is yet to become the program, will pass to its children."""
        # A core file would hold secrets. A limit of 1 also stops a pipe to a crash reporter.
        self.lower(pid, resource.RLIMIT_CORE, 1)
        if self.limits.processes and self.how["processes"] == _RLIMIT:
            self.lower(pid, resource.RLIMIT_NPROC, self.limits.processes + 1)  # process 1 counts
        if self.limits.open_files:
            granted = self.lower(pid, resource.RLIMIT_NOFILE, self.limits.open_files)
            self.limits = msgspec.structs.replace(self.limits, open_files=granted)
        if self._enclaves and (space := self._enclaves.address_space):
            _lower(pid, resource.RLIMIT_AS, space)
        if self._enclaves and (stack := self._enclaves.stack):
            _lower(pid, resource.RLIMIT_STACK, stack)
        if self.limits.cpus and self.pins_cpus:
            cpus = sorted(os.sched_getaffinity(0))
            count = min(int(self.limits.cpus), len(cpus))
            os.sched_setaffinity(pid, {cpus[next(_next_cpu) % len(cpus)] for _ in range(count)})

    def lower(self, pid: int, kind: int, value: int) -> int:
        """Set a resource limit, and note it for the drift monitor."""
        self.rlimits[kind] = _lower(pid, kind, value)
        return self.rlimits[kind]


def _lower(pid: int, kind: int, value: int) -> int:
    """Set a resource limit for good, to no more than the runner's own."""
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        value = min(value, ceiling)
    value = min(value, _LARGEST)  # a sparse file that an agent left can be longer
    resource.prlimit(pid, kind, (value, value))
    return value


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
    if name == "open_files":
        return "RLIMIT_NOFILE"
    if name == "cpus":
        cpus = min(getattr(limits, name), len(os.sched_getaffinity(0)))
        return _PINNED if cpus == int(cpus) else None
    # RLIMIT_NPROC exempts root, and before Linux 5.14 it counted all of a user's processes.
    by_jail = os.getuid() != 0 and kernel_version() >= (5, 14)
    return _RLIMIT if name == "processes" and by_jail else _SAMPLED
