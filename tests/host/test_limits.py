"""Limits by cgroup v2, under each way of starting a runner that the docs give."""

import json
import re

import pytest

from tests.host.manual import ENCLAVE, as_owner, publish, start, wait_for, wait_for_output
from tests.support import REPOSITORY

MIB = 2**20
LIMITS = {"memory": "160MiB", "cpus": 0.5, "processes": 12}
LIMITS_PAGE = (REPOSITORY / "docs/reference/limits.md").read_text()
[SCOPE] = re.findall(r"(systemd-run --user .*) enclave run", LIMITS_PAGE)

# It waits while the test disturbs systemd, and then runs into each limit.
GREEDY = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
if WAITS:
    print("Waiting", flush=True)
    signal.sigwait([signal.SIGUSR2])

began, used = time.monotonic(), time.process_time()
while time.monotonic() < began + 5:
    pass
print("Share", (time.process_time() - used) / (time.monotonic() - began), flush=True)

for children in range(50):
    try:
        os.fork() or signal.pause()
    except BlockingIOError:
        break
print("Children", children, flush=True)

hoard = [b"x" * 2**20 for _ in range(400)]
print("Unharmed")
"""


def assert_limits_held(report, said):
    assert {report["enforcement"][name] for name in LIMITS} == {"cgroup v2"}
    assert float(re.search(r"Share (\S+)", said)[1]) < 0.55
    assert 0 < int(re.search(r"Children (\d+)", said)[1]) < LIMITS["processes"]
    assert (report["outcome"], report["exit_code"]) == ("memory-limit", 137)
    usage = report["usage"]
    assert (usage["peak_processes"], usage["refused_forks"]) == (LIMITS["processes"], 1)
    assert 150 * MIB < usage["peak_memory"] < 165 * MIB


def test_the_units_limits_outlast_a_reload_of_systemd(machine):
    publish(machine, "patient", GREEDY.replace("WAITS", "True"), limits=LIMITS)
    start(machine, "patient")
    wait_for_output(machine, "patient", "Waiting")
    # A reload and then any new unit: that is when systemd resets a group that is not delegated.
    machine.run("""
        systemctl daemon-reload
        systemd-run --quiet --wait -p MemoryMax=1G true
        cd "/sys/fs/cgroup$(systemctl show -P ControlGroup enclave-agent@patient)"
        kill -USR2 $(sort -n enclave-*-*/cgroup.procs | tail -1)""")
    report = wait_for(machine, "patient")
    assert_limits_held(report, report["journal"])
    assert report["result"] != "success"


@pytest.fixture(scope="module")
def run_greedy(machine):
    """Runs the agent from a shell, for which root and Alice each enrol as a host of their own."""
    publish(machine, "greedy", GREEDY.replace("WAITS", "False"), limits=LIMITS)
    machine.run("loginctl enable-linger alice; systemctl start user@$(id -u alice)")
    broker = "--broker https://OWNER:8443"
    for user in ("root", "alice"):
        as_owner(machine, f"on_broker join-token > {user}.json")
        machine.run(f"{ENCLAVE} enrol {broker} --token ~alice/{user}.json --name {user}", user)

    def run(user, starter, options=""):
        command = f"{starter} {ENCLAVE} run /etc/enclave/greedy.bundle {broker} {options}"
        done = machine.attempt(f"rm -f ~/report.json; {command} --report ~/report.json", user)
        return json.loads(machine.run("cat ~/report.json", user)), done.stdout

    return run


@pytest.mark.parametrize("user", ["alice", "root"])
def test_a_delegated_scope_gives_exact_limits(run_greedy, user):
    assert_limits_held(*run_greedy(user, SCOPE.replace("--user", "") if user == "root" else SCOPE))


def test_root_leaves_a_scope_that_is_not_delegated_alone(run_greedy):
    report, _ = run_greedy("root", "systemd-run --scope")
    assert report["outcome"] == "not-started"
    assert "Delegate=yes" in report["remedy"]


def test_without_a_group_an_ordinary_users_memory_and_processes_are_still_limited(run_greedy):
    report, said = run_greedy("alice", "", "--waive cpus")
    assert report["enforcement"]["memory"].startswith("sampled")
    assert 0 < int(re.search(r"Children (\d+)", said)[1]) < LIMITS["processes"]
    assert report["outcome"] == "memory-limit"
