"""Under SGX each of Gramine's pipes is a TLS stream whose state is copied at fork.

gramine-direct makes the same unix sockets on the host, without TLS, so their users can be counted.
"""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from itertools import groupby, pairwise

import pytest

from tests.agents import write_agent
from tests.enclave.backends.gramine.support import needs_gramine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("strace"), reason="needs strace"),
]

AGENT = """
import enclave_agent, os, subprocess
SEVERAL = 'echo a; /bin/sh -c "echo b"; (echo c)'
print('first')
os.system(SEVERAL)
print(subprocess.run(SEVERAL, shell=True, capture_output=True).stdout)
subprocess.run('read a; (read b; echo $b); read c', shell=True, input=b'1\\n2\\n3\\n')
print(enclave_agent.run_code(f'import os; print(0); os.system({SEVERAL!r}); print(1)').stdout)
"""
CONTROL = """
import os, socket
ours, theirs = socket.socketpair()
for _ in range(2):
    os.fork() and os.wait() or os._exit(os.write(theirs.fileno(), b'x'))
"""


def shared_streams(tmp_path, *command, only_below=""):
    """Run `command`. Return it, and the sockets that are used from an outdated copy.

    A process may go on where its parent left off, if the parent never uses the socket again.
    """
    log = tmp_path / "trace"
    calls = "trace=read,write,clone,clone3,fork,vfork,execve"
    strace = ["strace", "-f", "--seccomp-bpf", "-y", "-s0", "-e", calls, "-o", log]
    strace.append("--pidns-translation")  # a fork in the jail returns the jail's own number
    done = subprocess.run([*strace, *command], capture_output=True, text=True)
    process, parent, begun, watched, uses = {}, {}, {}, set(), []
    for task, call in re.findall(r"(?m)^(\d+) +(.*)", log.read_text()):
        if call.endswith("<unfinished ...>"):
            begun[task] = call
            continue
        call = begun.pop(task, "") + call if call.startswith("<...") else call
        if made := re.match(r"(?:clone3?|v?fork)\(.* = (?:\d+ /\* )?(\d+)", call):
            (process if "CLONE_THREAD" in call else parent)[made[1]] = task
        elif call.startswith("execve") and only_below in call:
            watched.add(task)
        elif used := re.match(r"(read|write)\(\d+<(socket:\[\d+\])>.* = [1-9]", call):
            uses.append((used.groups(), task))

    def owner(task):
        return owner(process[task]) if task in process else task

    def is_watched(task):
        return task in watched or (task in parent and is_watched(owner(parent[task])))

    def descends(task, ancestor):
        above = owner(parent.get(task, ""))
        return bool(above) and (above == ancestor or descends(above, ancestor))

    users = defaultdict(list)
    for stream, task in uses:
        users[stream] += [owner(task)] if is_watched(owner(task)) else []
    assert any(users.values())
    turns = {stream: [user for user, _ in groupby(each)] for stream, each in users.items()}
    stale = {
        s: each for s, each in turns.items() if not all(descends(b, a) for a, b in pairwise(each))
    }
    return done, stale


def test_the_count_finds_two_writers(tmp_path):
    _, stale = shared_streams(tmp_path, sys.executable, "-c", CONTROL)
    assert [direction for direction, _ in stale] == ["write"]


@needs_gramine
def test_no_pipe_of_a_run_or_its_room_has_two_writers_or_readers(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sk-0123456789")
    sections = {"secrets": [{"name": "key", "env": "KEY"}], "exec": {"memory": "1GiB", "time": 120}}
    manifest = write_agent(tmp_path / "agent", AGENT, **sections)
    run = [sys.executable, "-m", "enclave", "run", manifest, "--dev", "--backend", "gramine-direct"]
    done, stale = shared_streams(tmp_path, *run, only_below="/gramine/libos/")
    assert done.stdout.split() == ["first", *"abc", r"b'a\nb\nc\n'", "2", *"0abc1"], done.stderr
    assert stale == {}
