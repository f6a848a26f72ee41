"""Looks for what has changed around a jail since its launch. Each check only reads, and may block.

The agent can cause none of this. It is the work of the host: an administrator, a tool, a fault.
"""

import os
import re
import resource
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from enclave.bundle.stage import StagedBundle
from enclave.events.report import Ending
from enclave.jail.running import Jail
from enclave.jail.sampling import jail_proc, jailed_processes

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


def _drift(code: str, reason: str) -> Ending:
    return Ending("drift", code, reason, "Find out what on this host did that, then run it again.")


def bundle_drift(bundle: StagedBundle) -> Ending | None:
    """The run's ending, if its staged copy no longer matches what was measured."""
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
    yield from _changed_mounts(jail)
    for setting in jail.enforcer.groups.loosened():
        yield _drift("limit-lost", f"The control group's {setting} was raised or removed.")
    yield from _outsiders(jail, seen)
    for process in jailed_processes(jail.root):
        with suppress(*_GONE):
            yield from (each for each in _faults_of(process, jail) if not _is_exiting(process))


def _changed_mounts(jail: Jail) -> Iterator[Ending]:
    before, now = _mounts(jail.mounts_at_launch), _mounts(jail.read_mounts())
    for point, *_ in sorted(before ^ now):
        yield _drift("mounts-changed", f"The mount at {point} was added, removed or changed.")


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
