"""Control groups of either version, always below the runner's own."""

import functools
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from enclave.config import Limits
from enclave.jail.spec import LimitName, Usage

_CONTROLLERS: dict[LimitName, str] = {"memory": "memory", "cpus": "cpu", "processes": "pids"}
_TABLES = ("/proc/self/cgroup", "/proc/self/mountinfo")
_RUNNER_GROUP = "enclave-runner"
_JAIL_GROUP = re.compile(r"enclave-(\d{1,7})-[0-9a-f]{8}")  # with its runner's process id
_SWAP_FILES = ("memory.swap.max", "memory.memsw.limit_in_bytes")
_PERIOD = 100_000  # microseconds
_LEAST_QUOTA = 1_000
_MOST_PROCESSES = 2**22
_BOOTED = "/run/systemd/system"  # what sd_booted looks for
_UNIT = re.compile(r"_?(.+\.(?:service|scope|slice|socket|mount|swap))")
_USER_MANAGER = re.compile(r"user@\d+\.service")
_SYSTEMCTL_SECONDS = 5


class Parent(msgspec.Struct, frozen=True):
    """A group in which we may make others."""

    folder: Path
    version: int


@functools.cache
def own_memory_limit() -> int | None:
    """What a container or a unit allows the runner and its jails: the lowest limit above us."""
    folders, limits = _own_folders(), []
    for controller, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = folders.get(controller)
        for folder in (own, *own.parents) if own else ():
            with suppress(OSError, ValueError):  # "max" means no limit
                limits.append(int((folder / file).read_bytes()))
    return min(limits, default=None)


@functools.cache
def own_parents() -> Mapping[LimitName, Parent]:
    """Find where each limit can be set, and sweep away the groups of runners that were killed."""
    folders = _own_folders()
    unified = folders.get("")
    if unified and unified.name == _RUNNER_GROUP:
        unified = unified.parent  # we, or the runner that started us, moved to a subgroup before
    # systemd keeps the tree of its units in version 2, or else in a hierarchy of its own.
    ours = functools.cache(lambda: is_ours(unified or folders.get("name=systemd")))
    delegated = _enable_controllers(unified, ours) if unified else set()
    parents = {}
    for limit, controller in _CONTROLLERS.items():
        if unified and controller in delegated:
            parents[limit] = Parent(unified, 2)
        elif controller in folders and os.access(folders[controller], os.W_OK) and ours():
            parents[limit] = Parent(folders[controller], 1)
    for parent in set(parents.values()):
        for group in parent.folder.glob("enclave-*"):
            named = _JAIL_GROUP.fullmatch(group.name)
            if named and not Path("/proc", named[1]).exists():
                with suppress(OSError):  # the kernel keeps a group that is in use
                    group.rmdir()
    return parents


class Groups:
    """One jail's groups: one in each hierarchy that has a limit to enforce."""

    def __init__(self, limits: Limits, parents: Mapping[LimitName, Parent]) -> None:
        self._name = f"enclave-{os.getpid()}-{os.urandom(4).hex()}"
        self._made: set[Parent] = set()
        self._written: dict[Path, str] = {}
        self.enforced: dict[LimitName, Parent] = {}
        for limit, parent in parents.items():
            if (value := getattr(limits, limit)) is not None:
                # A limit that cannot be set stays out of `enforced`, and the caller falls back.
                with suppress(OSError):
                    self._set(limit, value, parent)
                    self.enforced[limit] = parent

    def membership_files(self) -> list[Path]:
        """A process joins by writing 0 to each. `tasks` moves one thread, with no global lock."""
        return [
            parent.folder / self._name / ("tasks" if parent.version == 1 else "cgroup.procs")
            for parent in set(self.enforced.values())
        ]

    def memory_alarm(self) -> int | None:
        """An eventfd for running out of memory. Version 2 needs none: it kills the whole group."""
        parent = self.enforced.get("memory")
        if parent is None or parent.version == 2:
            return None
        folder = parent.folder / self._name
        alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            with (folder / "memory.oom_control").open() as control:
                (folder / "cgroup.event_control").write_text(f"{alarm} {control.fileno()}")
        except OSError:
            os.close(alarm)
            return None  # the limit holds all the same, a process at a time
        return alarm

    def reached_memory_limit(self) -> bool:
        """Whether an alarm can be ours: it also fires when a group above runs out."""
        return any(self._count("memory", f"memory.{kind}failcnt") for kind in ("", "memsw."))

    def killed_for_memory(self) -> bool:
        files = ("memory.events", "memory.oom_control")
        return any(self._count("memory", file, "oom_kill") for file in files)

    def add_counters(self, usage: Usage) -> Usage:
        memory = self._count("memory", "memory.peak")
        memory = memory or self._count("memory", "memory.max_usage_in_bytes")
        return msgspec.structs.replace(
            usage,
            peak_memory=memory or usage.peak_memory,
            peak_processes=self._count("processes", "pids.peak") or usage.peak_processes,
            refused_forks=self._count("processes", "pids.events", "max"),
        )

    def members(self) -> set[str]:
        """The host's ids of the processes in any of the groups."""
        files = (each.with_name("cgroup.procs") for each in self.membership_files())
        return {pid for file in files for pid in file.read_text().split()}

    def hold(self, memberships: bytes) -> bool:
        """Whether a process whose /proc/PID/cgroup says this is in every one of the groups."""
        return memberships.count(f"/{self._name}\n".encode()) == len(set(self.enforced.values()))

    def loosened(self) -> Iterator[str]:
        """The files that now allow more than was written to them."""
        for file, written in self._written.items():
            if _is_looser(file.name, file.read_text().split(), written.split()):
                yield file.name

    def unthrottle(self) -> None:
        """Lift the CPU quota from a jail that is being killed: dying takes CPU time too."""
        if parent := self.enforced.get("cpus"):
            file, endless = {1: ("cpu.cfs_quota_us", "-1"), 2: ("cpu.max", "max")}[parent.version]
            with suppress(OSError):
                (parent.folder / self._name / file).write_text(endless)

    def remove(self) -> None:
        for parent in self._made:
            with suppress(OSError):  # left for a later runner's sweep
                (parent.folder / self._name).rmdir()

    def _set(self, limit: LimitName, value: float, parent: Parent) -> None:
        folder = parent.folder / self._name
        if parent not in self._made:
            folder.mkdir()
            self._made.add(parent)
        for file, setting in _settings(limit, value, parent.version).items():
            # Where the kernel does not count swap, it has no file to limit it.
            if file not in _SWAP_FILES or (folder / file).exists():
                (folder / file).write_text(str(setting))
                self._written[folder / file] = str(setting)

    def _count(self, limit: LimitName, file: str, key: str = "") -> int | None:
        try:
            text = (self.enforced[limit].folder / self._name / file).read_text()
        except (KeyError, OSError):
            return None
        found = re.search(rf"^{key} ?(\d+)$", text, re.MULTILINE)
        return int(found[1]) if found else None


def _settings(limit: LimitName, value: float, version: int) -> dict[str, object]:
    if limit == "processes":
        return {"pids.max": min(value, _MOST_PROCESSES)}
    if limit == "cpus":
        period = _PERIOD if value * _PERIOD >= _LEAST_QUOTA else 10 * _PERIOD
        quota = round(value * period)
        if version == 2:
            return {"cpu.max": f"{quota} {period}"}
        return {"cpu.cfs_period_us": period, "cpu.cfs_quota_us": quota}
    if version == 2:
        return {"memory.max": value, "memory.swap.max": 0, "memory.oom.group": 1}
    return {
        "memory.limit_in_bytes": value,
        "memory.memsw.limit_in_bytes": value,
        "memory.swappiness": 0,
    }


def _is_looser(file: str, now: list[str], written: list[str]) -> bool:
    """The kernel rounds memory down, and an administrator may tighten any ceiling."""
    if file in ("cpu.cfs_period_us", "memory.oom.group"):  # for these, less is looser
        return int(now[0]) < int(written[0])
    if not now[0].isdigit():  # "max", or -1
        return True
    # cpu.max has a period beside its quota.
    return int(now[0]) > int(written[0]) or (len(now) > 1 and int(now[1]) < int(written[1]))


def _own_folders() -> dict[str, Path]:
    """Our group's folder for each version 1 controller, and under "" for version 2."""
    try:
        memberships, mountinfo = (os.fsdecode(Path(each).read_bytes()) for each in _TABLES)
    except FileNotFoundError:
        return {}
    groups: dict[str, Path] = {}
    for line in filter(None, memberships.split("\n")):
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), Path(path))
    folders = {}
    for line in mountinfo.split("\n"):
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if filesystem[0] in ("cgroup", "cgroup2"):
            root, point = (_unescape(field) for field in mount[3:5])
            for name in filesystem[2].split(",") if filesystem[0] == "cgroup" else [""]:
                group = groups.get(name)
                if group and group.is_relative_to(root) and ".." not in group.parts:
                    folders[name] = point / group.relative_to(root)
    return folders


def _unescape(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field))


def is_ours(group: Path | None) -> bool:
    """Whether the runner may manage `group`, its folder in the hierarchy of systemd's units.

    Being able to write to it shows nothing: root can write to any, and a user to all that their own
    manager makes. systemd resets an undelegated group when it reloads, and every limit below goes.
    """
    for folder in (group, *group.parents) if group else ():
        if unit := _UNIT.fullmatch(folder.name):  # the innermost decides
            return _is_delegated(unit[1], folder)
    return not os.path.isdir(_BOOTED)


def _is_delegated(unit: str, folder: Path) -> bool:
    # The system's manager marks a delegated group, from systemd 251 on. A user's does not.
    with suppress(OSError):
        if os.getxattr(folder, "user.delegate") == b"1":
            return True
    by_user = any(_USER_MANAGER.fullmatch(each.name) for each in folder.parents)
    manager = "--user" if by_user else "--system"
    command = ["systemctl", manager, "show", "--property=Delegate", "--", unit]
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(command, input=b"", capture_output=True, timeout=_SYSTEMCTL_SECONDS)
        return answer.stdout.split() == [b"Delegate=yes"]
    return False


def _enable_controllers(folder: Path, ours: Callable[[], bool]) -> set[str]:
    """Hand version 2 controllers down to the groups below `folder`, and say which are."""
    control = folder / "cgroup.subtree_control"
    try:
        if not all(os.access(path, os.W_OK) for path in (folder, folder / "cgroup.procs")):
            return set()
        offered = {*(folder / "cgroup.controllers").read_text().split()} & {*_CONTROLLERS.values()}
        enabled = {*control.read_text().split()}
        if not (enabled or (offered and _holds_only_us(folder))) or not ours():
            return set()
        if offered <= enabled or not _holds_only_us(folder):
            return enabled
        for pid in filter(_descends_from_us, _blocking_processes(folder)):
            (folder / _RUNNER_GROUP).mkdir(exist_ok=True)
            with suppress(ProcessLookupError):
                (folder / _RUNNER_GROUP / "cgroup.procs").write_text(str(pid))
        control.write_text(" ".join(f"+{name}" for name in sorted(offered)))
    except OSError:
        return set()
    return offered


def _holds_only_us(folder: Path) -> bool:
    return all(map(_descends_from_us, _blocking_processes(folder)))


def _blocking_processes(folder: Path) -> list[int]:
    """A group that hands controllers down can hold no process, unless it is the machine's root."""
    is_root = not (folder / "cgroup.type").exists()
    return [] if is_root else [int(pid) for pid in (folder / "cgroup.procs").read_text().split()]


def _descends_from_us(pid: int) -> bool:
    while pid not in (0, os.getpid()):
        pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid != 0
