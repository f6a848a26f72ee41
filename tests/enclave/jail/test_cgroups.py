"""Version 2 against plain folders that stand in for the kernel's: they show what we write and
read, and not what the kernel then does. `test_limits.py` uses whichever version the machine has."""

import os
import random
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from enclave.config import Limits
from enclave.jail import cgroups, defaults
from enclave.jail.cgroups import Groups, Parent
from enclave.jail.spec import Usage
from tests.enclave.jail.harness import run, shell


def mount_line(point, kind="cgroup2", options="rw", root="/"):
    point = str(point).replace(" ", "\\040")
    return f"35 24 0:30 {root} {point} rw,nosuid shared:9 - {kind} cgroup {options}\n"


@contextmanager
def in_groups(memberships, mountinfo):
    """As if this process's files in /proc said so."""
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        tables = Path(folder, "cgroup"), Path(folder, "mountinfo")
        for table, text in zip(tables, (memberships, mountinfo), strict=True):
            table.write_bytes(os.fsencode(text))
        patch.setattr(cgroups, "_TABLES", tables)
        yield


def find_parents(memberships, mountinfo):
    with in_groups(memberships, mountinfo):
        return cgroups.own_parents.__wrapped__()


@pytest.fixture(autouse=True)
def systemctl(tmp_path, monkeypatch):
    """It calls a unit delegated if asked just as this file says. The machine has no systemd."""
    (tmp_path / "bin").mkdir()
    script, question = tmp_path / "bin/systemctl", tmp_path / "question"
    script.write_text(
        f'#!/bin/sh\n[ "$*" = "$(cat {question})" ] && echo Delegate=yes || echo Delegate=no\n'
    )
    script.chmod(0o755)
    question.write_text("--system show --property=Delegate -- run.scope")
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(cgroups, "_BOOTED", str(tmp_path / "booted"))
    return question


@pytest.fixture
def scope(tmp_path):
    folder = tmp_path / "a mount/user.slice/run.scope"
    folder.mkdir(parents=True)
    for name, content in {
        "cgroup.type": "domain",
        "cgroup.controllers": "cpu io memory pids",
        "cgroup.subtree_control": "",
        "cgroup.procs": f"{os.getpid()}\n",
    }.items():
        (folder / name).write_text(content)
    return folder


def parents_in(scope, below=""):
    return find_parents(f"0::/user.slice/run.scope{below}\n", mount_line(scope.parent.parent))


def test_the_runner_steps_aside_and_hands_controllers_down(scope):
    assert parents_in(scope) == dict.fromkeys(("memory", "cpus", "processes"), Parent(scope, 2))
    assert (scope / "enclave-runner/cgroup.procs").read_text() == str(os.getpid())
    assert (scope / "cgroup.subtree_control").read_text() == "+cpu +memory +pids"


def test_a_group_shared_with_others_is_left_alone(scope):
    (scope / "cgroup.procs").write_text(f"{os.getpid()}\n{os.getppid()}\n")
    assert parents_in(scope) == {}
    assert not (scope / "enclave-runner").exists()
    assert (scope / "cgroup.subtree_control").read_text() == ""


@pytest.mark.parametrize("enabled", ["", "memory pids"])
def test_a_group_that_is_writable_but_not_delegated_is_left_alone(scope, systemctl, enabled):
    systemctl.write_text("")
    (scope / "cgroup.subtree_control").write_text(enabled)
    assert parents_in(scope) == {}
    assert not (scope / "enclave-runner").exists()
    assert (scope / "cgroup.subtree_control").read_text() == enabled


def test_version_1_groups_of_a_unit_need_delegation_too(scope, systemctl):
    mountinfo = mount_line(scope.parent.parent, "cgroup", "rw,name=systemd")
    mountinfo += mount_line(scope.parent.parent, "cgroup", "rw,memory")
    memberships = "2:memory:/user.slice\n1:name=systemd:/user.slice/run.scope\n"
    assert find_parents(memberships, mountinfo) == {"memory": Parent(scope.parent, 1)}
    systemctl.write_text("")
    assert find_parents(memberships, mountinfo) == {}


def test_the_innermost_unit_decides_and_its_own_manager_is_asked(tmp_path, systemctl):
    manager = tmp_path / "user.slice/user@1000.service"
    group = manager / "app.slice/_cpu.scope/leaf"
    group.mkdir(parents=True)
    try:
        os.setxattr(manager, "user.delegate", b"1")
    except OSError:
        pytest.skip("needs a file system with extended attributes")
    assert cgroups.is_ours(manager)
    assert not cgroups.is_ours(group)
    systemctl.write_text("--user show --property=Delegate -- cpu.scope")
    assert cgroups.is_ours(group)


def test_a_group_outside_any_unit_is_ours_only_where_there_is_no_systemd(tmp_path):
    assert cgroups.is_ours(tmp_path / "docker/a")
    (tmp_path / "booted").mkdir()
    assert not cgroups.is_ours(tmp_path / "docker/a")


def test_a_runner_that_stepped_aside_uses_what_was_delegated(scope):
    for name in ("cgroup.controllers", "cgroup.subtree_control"):
        (scope / name).write_text("memory pids")
    assert set(parents_in(scope, "/enclave-runner")) == {"memory", "processes"}


def test_limits_are_written_and_counters_read(scope):
    groups = Groups(Limits(memory=1 << 26, cpus=1.5, processes=9), parents_in(scope))
    (file,) = groups.membership_files()
    group = file.parent
    assert (file.name, group.parent) == ("cgroup.procs", scope)
    assert {file.name: file.read_text() for file in group.iterdir()} == {
        "memory.max": "67108864",
        "memory.oom.group": "1",
        "cpu.max": "150000 100000",
        "pids.max": "9",
    }
    (group / "memory.events").write_text("max 4\noom 1\noom_kill 0\noom_group_kill 0\n")
    assert not groups.killed_for_memory()
    (group / "memory.events").write_text("max 4\noom 1\noom_kill 2\noom_group_kill 1\n")
    (group / "memory.peak").write_text("5000\n")
    (group / "pids.events").write_text("max 3\n")
    assert groups.killed_for_memory()
    assert groups.add_counters(Usage(1.0, 0.5, 7)) == Usage(1.0, 0.5, 5000, None, 3)


def test_a_limit_that_cannot_be_written_is_not_claimed(tmp_path):
    assert Groups(Limits(memory=1), {"memory": Parent(tmp_path / "gone", 2)}).enforced == {}


def test_version_1_in_a_container_that_sees_part_of_the_tree(tmp_path):
    mountinfo = mount_line(tmp_path, "cgroup", "rw,cpu,cpuacct", root="/docker/a")
    mountinfo += mount_line(tmp_path, "cgroup", "rw,memory", root="/docker/other")
    mountinfo += mount_line(tmp_path, "cgroup", "rw,pids")
    memberships = "3:cpu,cpuacct:/docker/a\n2:memory:/docker/a\n1:pids:/..\n"
    assert find_parents(memberships, mountinfo) == {"cpus": Parent(tmp_path, 1)}


@pytest.mark.parametrize(("outer", "default"), [(512, 384), (128, 64)])
def test_the_default_for_memory_stays_below_a_containers_limit(scope, monkeypatch, outer, default):
    (scope / "memory.max").write_text("max\n")
    (scope.parent / "memory.max").write_text(f"{outer << 20}\n")
    (scope.parent.parent / "memory.max").write_text(f"{1 << 40}\n")
    monkeypatch.setattr(defaults, "own_memory_limit", cgroups.own_memory_limit.__wrapped__)
    with in_groups("0::/user.slice/run.scope\n", mount_line(scope.parent.parent)):
        assert defaults.jail_defaults().memory == default << 20


def test_any_group_name_is_found_below_any_mount_point():
    chance = random.Random(1)
    for _ in range(200):
        point, group = ("/x" + "".join(chance.choices("a -:é\\0\x1c\x85", k=6)) for _ in "12")
        line = mount_line(point.replace("\\", "\\134"))
        with in_groups(f"0::{group}\n", line):
            assert cgroups._own_folders() == {"": Path(point + group)}


async def test_the_program_alone_enters_a_real_version_2_group(monkeypatch):
    own = cgroups._own_folders().get("")
    if not own or not os.access(own / "cgroup.procs", os.W_OK):
        pytest.skip("needs a version 2 group to write to")
    group = own / f"enclave-{os.getpid()}-22222222"
    group.mkdir()
    monkeypatch.setattr(Groups, "membership_files", lambda _: [group / "cgroup.procs"])
    try:
        ran = await run(shell("grep -h ^0:: /proc/1/cgroup /proc/2/cgroup"))
    finally:
        group.rmdir()
    assert ran.output.split() == ["0::/", f"0::/{group.name}"]
