"""The test plays an administrator who changes a jail that the test itself started."""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest

from enclave.bundle.stage import stage
from enclave.control import drift, registry
from enclave.control.drift import jail_drift
from enclave.jail.cgroups import _is_looser, own_parents
from tests.support import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root")
needs_cgroups = pytest.mark.skipif(len(own_parents()) < 3, reason="needs control groups")

DETECTION_FINDING = 2004  # in OCSF
SLEEPER = "import time; print('up', flush=True); time.sleep(60)"


@pytest.fixture(autouse=True)
def _eager_monitor(monkeypatch):
    monkeypatch.setattr(registry, "MONITOR_SECONDS", 0.02)
    monkeypatch.setattr(drift, "MAX_PERIODS", 3)


async def assert_stopped(run, code, words):
    report = (await run).report
    assert (report.outcome, report.exit_code, report.code) == ("drift", 137, code)
    assert words in report.reason
    finding = json.loads(run.audit.getvalue().splitlines()[-2])
    assert (finding["class_uid"], finding["message"]) == (DETECTION_FINDING, report.reason)


@contextmanager
def intruder(*words):
    """`cat` ends with its input, even where `nsenter` has forked."""
    with subprocess.Popen([*map(str, words), "cat"], stdin=subprocess.PIPE) as process:
        yield process


def group_of(run, limit):
    groups = run.live.jail.enforcer.groups
    return groups.enforced[limit].folder / groups._name


async def test_a_busy_agent_is_no_drift(runs, monkeypatch):
    looks = []

    def look(*arguments):
        looks.append(jail_drift(*arguments))
        return looks[-1]

    monkeypatch.setattr(drift, "jail_drift", look)
    code = r"""
        import ctypes, os, resource, time
        ctypes.CDLL(None).prctl(15, b'\nPPid:\t0\n')  # a name that looks like an intruder's status
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        print('up', flush=True)
        while not os.path.exists('/out/enough'):
            if os.fork() == 0:
                os.fork() or time.sleep(0.03)  # an orphan
                os._exit(0)
            os.wait()
            time.sleep(0.01)
    """
    out = runs.folder()
    run = await runs.start(code, out=out)
    looks.clear()
    await until(lambda: len(looks) > 5 or run.done())
    assert not any(looks)
    (out / "enough").touch()
    report = (await run).report
    assert report.outcome == "exited", report.reason


async def test_a_changed_bundle_stops_its_runs_and_no_others(runs):
    async with runs.beside_a_neighbour():
        run = await runs.start(SLEEPER, {"time": "1h"})
        with stage(await runs.bundle(time="1h")) as copy:
            script = copy.root / "app/agent.py"
            before = script.stat()
            script.write_bytes(script.read_bytes().upper())
            os.utime(script, ns=(before.st_atime_ns, before.st_mtime_ns))
        await assert_stopped(run, "bundle-changed", str(copy.root))


@needs_root
async def test_a_changed_mount(runs):
    run = await runs.start(SLEEPER)
    # The jail has no `mount` program, so this one enters it with all that it needs loaded.
    code = f"""if True:
        import os
        from enclave.jail.libc import system_call
        system_call("setns", os.open("/proc/{run.live.jail.pid}/ns/mnt", os.O_RDONLY), 0)
        system_call("mount", b"none", b"/dev/shm", b"tmpfs", 0, None)
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    await assert_stopped(run, "mounts-changed", "/dev/shm")


@needs_cgroups
async def test_a_raised_limit(runs):
    run = await runs.start(SLEEPER)
    (group_of(run, "processes") / "pids.max").write_text("max")
    await assert_stopped(run, "limit-lost", "pids.max")


@needs_cgroups
async def test_a_process_that_was_moved_out_of_its_group(runs):
    run = await runs.start(SLEEPER)
    home = group_of(run, "memory").parent
    home = home / "enclave-runner" if (home / "enclave-runner").exists() else home
    (home / "cgroup.procs").write_text(str(run.live.jail.pid))
    await assert_stopped(run, "limit-lost", "has left its control group")


async def test_a_resource_limit_that_is_higher_than_was_set(runs):
    run = await runs.start(SLEEPER)
    # Raising one takes CAP_SYS_RESOURCE, so this lowers the runner's record of it instead.
    run.live.jail.enforcer.rlimits[resource.RLIMIT_NOFILE] -= 1
    await assert_stopped(run, "limit-lost", "max open files")


@needs_root
@pytest.mark.parametrize(
    ("namespace", "words"),
    [("--net", "the jail's net namespace"), ("--pid", "came in from outside")],
)
async def test_a_foreign_process_in_a_namespace(runs, namespace, words):
    run = await runs.start(SLEEPER)
    with intruder("nsenter", "--target", run.live.jail.pid, namespace):
        await assert_stopped(run, "foreign-process", words)


@needs_cgroups
async def test_a_foreign_process_in_the_control_group(runs):
    run = await runs.start(SLEEPER)
    group = group_of(run, "processes")
    with intruder() as foreign:
        (group / "cgroup.procs").write_text(str(foreign.pid))
        await assert_stopped(run, "foreign-process", f"Process {foreign.pid} of the host")
        assert foreign.poll() is None  # it is not ours to kill
    group.rmdir()


async def test_a_monitor_that_fails_stops_the_run(runs, monkeypatch):
    run = await runs.start(SLEEPER)
    monkeypatch.setattr(drift, "_mounts", None)
    await assert_stopped(run, "monitor-failed", "TypeError")


@pytest.mark.parametrize(
    ("file", "now", "written", "looser"),
    [
        ("memory.max", "max", "4096", True),
        ("memory.max", "4096", "5000", False),
        ("memory.swap.max", "1", "0", True),
        ("memory.oom.group", "0", "1", True),
        ("cpu.max", "50000 100000", "50000 100000", False),
        ("cpu.max", "50000 50000", "50000 100000", True),
        ("cpu.cfs_quota_us", "-1", "50000", True),
        ("cpu.cfs_period_us", "50000", "100000", True),
    ],
)
async def test_only_a_looser_setting_is_a_lost_limit(file, now, written, looser):
    assert _is_looser(file, now.split(), written.split()) == looser
