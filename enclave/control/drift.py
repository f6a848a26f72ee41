"""Halts a run whose jail has changed since its launch. Each check only reads, and may block.

The agent can cause none of this. It is the work of the host: an administrator, a tool, a fault.
"""

import asyncio
import os
import re
import resource
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from enclave.bundle.stage import StagedBundle
from enclave.control.live import LiveRun
from enclave.events.report import Ending
from enclave.jail.running import Jail
from enclave.jail.sampling import jail_proc, jailed_processes

IDLE_RATIO = 200  # each kind of check gets at most this fraction of a CPU
MAX_PERIODS = 30  # no check is put off for longer, however slow the agent makes it
_RECHECK_SECONDS = 0.05

_Finding = TypeVar("_Finding")

Namespaces = dict[str, list[str]]  # the host's processes, by the namespaces that they are in

_NAMESPACES = ("mnt", "net", "user", "ipc", "uts", "cgroup")
_PF_EXITING = 4
_GONE = (FileNotFoundError, ProcessLookupError)
_RLIMIT_ROWS = {
    resource.RLIMIT_CORE: "Max core file size",
    resource.RLIMIT_FSIZE: "Max file size",
    resource.RLIMIT_NOFILE: "Max open files",
    resource.RLIMIT_NPROC: "Max processes",
}


class _Paced(Generic[_Finding]):
    """A check that is repeated only when it is due. Until then, callers get the last result."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._due = 0.0
        self._turn = asyncio.Lock()

    async def latest(self, check: Callable[[], _Finding]) -> _Finding:
        def timed() -> tuple[_Finding, float]:
            began = time.thread_time()
            return check(), time.thread_time() - began

        async with self._turn:
            if (began := time.monotonic()) >= self._due:
                self._result, cost = await asyncio.to_thread(timed)
                periods = min(max(1, IDLE_RATIO * cost / self._period), MAX_PERIODS)
                self._due = began + periods * self._period
            return self._result


class Monitor:
    """One for each runner. Its runs share one search of the host, and one check of each bundle."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._host: _Paced[Namespaces] = _Paced(period)
        self._bundles = weakref.WeakValueDictionary[Path, _Paced[Ending | None]]()

    async def watch(self, run: LiveRun) -> None:
        copy = self._bundles.setdefault(run.bundle.root, _Paced(self._period))
        own: _Paced[Ending | None] = _Paced(self._period)
        while not run.jail.is_dying:
            check = partial(jail_drift, run.jail, await self._host.latest(host_namespaces))
            if drift := await own.latest(check):
                # A process or a jail that is just ending can look amiss for a moment.
                await asyncio.sleep(_RECHECK_SECONDS)
                drift = await asyncio.to_thread(check)
            drift = drift or await copy.latest(partial(_bundle_drift, run.bundle))
            if drift and not run.jail.is_dying:
                run.halt(drift)
                return
            await asyncio.sleep(self._period)


def _drift(code: str, reason: str) -> Ending:
    return Ending("drift", code, reason, "Find out what on this host did that, then run it again.")


def _bundle_drift(bundle: StagedBundle) -> Ending | None:
    if bundle.is_intact():
        return None
    return _drift("bundle-changed", f"The measured copy of the bundle, {bundle.root}, has changed.")


def jail_drift(jail: Jail, seen: Namespaces) -> Ending | None:
    """The first change to the jail, if any. `seen` may be old: each process is checked again."""
    try:
        return next(_findings(jail, seen), None)
    except OSError as error:
        return _drift("monitor-failed", f"The jail cannot be inspected: {error.strerror}.")


def host_namespaces() -> Namespaces:
    """Find which of the host's visible processes are in each namespace."""
    found = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # gone, or another user's
            for kind in _NAMESPACES:
                found[_namespace(f"/proc/{pid}", kind)].append(pid)
    return dict(found)


def _findings(jail: Jail, seen: Namespaces) -> Iterator[Ending]:
    for point, *_ in sorted(_mounts(jail.mounts_at_launch) ^ _mounts(jail.read_mounts())):
        yield _drift("mounts-changed", f"The mount at {point} was added, removed or changed.")
    for setting in jail.enforcer.groups.loosened():
        yield _drift("limit-lost", f"The control group's {setting} was raised or removed.")
    yield from _outsiders(jail, seen)
    for process in jailed_processes(jail.root):
        with suppress(*_GONE):
            yield from (each for each in _faults_of(process, jail) if not _is_exiting(process))


def _mounts(mountinfo: bytes) -> set[tuple[str, ...]]:
    """Without the options of the host's own file systems, which are the host's to tune."""
    found: set[tuple[str, ...]] = set()
    for line in mountinfo.decode(errors="replace").split("\n")[:-1]:
        (number, _, device, _, point, options, *_), (kind, *_, sizes) = (
            part.split(" ") for part in line.split(" - ", 1)
        )
        found.add((point, number, device, options, sizes if kind == "tmpfs" else ""))
    return found


def _outsiders(jail: Jail, seen: Namespaces) -> Iterator[Ending]:
    """Processes that have joined a part of the jail, but not its PID namespace."""
    first = f"{jail_proc(jail.root)}/1"
    inside = _namespace(first, "pid")

    def is_outside(pid: str) -> bool:
        try:
            return _namespace(f"/proc/{pid}", "pid") != inside
        except PermissionError:
            return not _is_exiting(f"/proc/{pid}")  # nothing in our own jail is closed to us

    for kind in _NAMESPACES:
        ours = _namespace(first, kind)
        for pid in seen.get(ours, ()):
            with suppress(*_GONE, PermissionError):
                if _namespace(f"/proc/{pid}", kind) == ours and is_outside(pid):
                    yield _intruder(f"Process {pid} of the host is in the jail's {kind} namespace")
    for pid in jail.enforcer.groups.members():
        with suppress(*_GONE):
            if is_outside(pid):
                yield _intruder(f"Process {pid} of the host is in the jail's control group")


def _faults_of(process: str, jail: Jail) -> Iterator[Ending]:
    who = f"Process {os.path.basename(process)} of the jail"
    # The agent chooses its name, in which the kernel escapes a line break.
    status = dict(re.findall(rb"(?m)^(\w+):\t(.*)$", Path(f"{process}/status").read_bytes()))
    # An intruder's orphan is adopted by process 1, but it never had the agent's filter.
    if status[b"PPid"] == b"0" or (status[b"Seccomp"], status[b"NoNewPrivs"]) != (b"2", b"1"):
        yield _intruder(f"{who} came in from outside")
    enforcer = jail.enforcer
    if not enforcer.groups.hold(Path(f"{process}/cgroup").read_bytes()):
        yield _drift("limit-lost", f"{who} has left its control group.")
    table = Path(f"{process}/limits").read_text()
    for kind, value in list(enforcer.rlimits.items()):
        row = re.search(rf"(?m)^{_RLIMIT_ROWS[kind]} +\S+ +(\S+)", table)
        if row and (row[1] == "unlimited" or int(row[1]) > value):
            yield _drift("limit-lost", f"{who} has had its {_RLIMIT_ROWS[kind].lower()} raised.")
    cpus = int(status[b"Cpus_allowed"].replace(b",", b""), 16).bit_count()
    if enforcer.pins_cpus and cpus > (enforcer.limits.cpus or 0):
        yield _drift("limit-lost", f"{who} may now use {cpus} CPUs.")


def _is_exiting(process: str) -> bool:
    """On its way out, a process shows no parent, control group or namespace."""
    flags = Path(f"{process}/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_EXITING)


def _namespace(process: str, kind: str) -> str:
    return os.readlink(f"{process}/ns/{kind}")


def _intruder(what: str) -> Ending:
    return _drift("foreign-process", f"{what}, and does not descend from the agent.")
