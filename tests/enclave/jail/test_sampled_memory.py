"""Memory that no process maps still counts where there is no control group."""

import asyncio
import socket

import pytest

from enclave.config import Limits
from enclave.jail.launch import launch_jail
from tests.enclave.jail.harness import MIB, python

PRELUDE = """
import ctypes, mmap, socket, time
libc, CHUNK = ctypes.CDLL(None), bytes(2**20)
libc.shmat.restype = ctypes.c_void_p
def memfd(mebibytes):
    descriptor = os.memfd_create("hog")
    for _ in range(mebibytes):
        os.write(descriptor, CHUNK)
    return descriptor
def fill(sender):
    sender.setblocking(False)
    while outcome(sender.send, CHUNK) == "ok":
        pass
"""
HOGS = {
    "a memfd": "memfd(200)",
    "memfds in a socket's queue": """
ours, theirs = socket.socketpair()
for _ in range(20):
    socket.send_fds(ours, [b"."], [descriptor := memfd(10)])
    os.close(descriptor)
""",
    "a memfd behind a closed /proc folder": "libc.prctl(4, 0); memfd(200)",
    "shared pages that are no longer mapped": """
shared = mmap.mmap(-1, 200 * 2**20)
for _ in range(200):
    shared.write(CHUNK)
    shared.madvise(mmap.MADV_DONTNEED)
""",
    "detached System V segments": """
for _ in range(20):
    address = libc.shmat(libc.shmget(0, 10 * 2**20, 0o600), None, 0)
    ctypes.memset(address, 1, 10 * 2**20)
    libc.shmdt(ctypes.c_void_p(address))
""",
    "System V semaphores": "[libc.semget(0, 32000, 0o600) for _ in range(100)]",
    "unix sockets": """
pairs = [socket.socketpair() for _ in range(450)]
[fill(end) for pair in pairs for end in pair]
""",
    "TCP sockets": """
listener, kept = socket.create_server(("127.0.0.1", 0), backlog=200), []
for _ in range(100):
    kept.append(socket.create_connection(listener.getsockname()))
    fill(kept[-1])
""",
}
WITHIN = {
    "a memfd that is mapped, and open in two processes": """
shared = mmap.mmap(memfd(36), 0)
os.fork(), shared[::4096]
""",
    "a scratch file that is mapped": """
with open("/tmp/kept", "w+b") as file:
    [file.write(CHUNK) for _ in range(36)]
    (shared := mmap.mmap(file.fileno(), 0))[::4096]
""",
    "many idle connections": "pairs = [socket.socketpair() for _ in range(100)]",
}


@pytest.fixture
def sampled(runners):
    def run(code, seconds):
        spec = python(f"{PRELUDE}{code}\ntime.sleep({seconds})", limits=Limits(memory=64 * MIB))
        ran = runners("unprivileged", "no-cgroups")(spec)
        assert ran.enforcement["memory"].startswith("sampled")
        return ran

    return run


@pytest.mark.parametrize("hog", HOGS)
def test_memory_that_no_process_maps_ends_the_run(sampled, hog):
    ran = sampled(HOGS[hog], 10)
    assert (ran.exit.code, ran.exit.limit) == (137, "memory"), ran.output


@pytest.mark.parametrize("use", WITHIN)
def test_shared_memory_within_the_limit_counts_once(sampled, use):
    ran = sampled(WITHIN[use], 0.3)
    assert (ran.exit.code, ran.exit.limit) == (0, None), ran.output


async def test_shared_memory_that_was_filled_before_sampling_began_counts(monkeypatch):
    """A guest that is started early preloads before anything follows its jail."""
    monkeypatch.setattr("enclave.jail.limits.own_parents", dict)
    ours, theirs = socket.socketpair()
    code = f"{PRELUDE}memfd(200); say('filled'); time.sleep(10)"
    with ours, theirs:
        ours.settimeout(30)
        spec = python(code, limits=Limits(memory=64 * MIB), stdout=theirs.fileno())
        async with launch_jail(spec) as launch:
            assert b"filled" in await asyncio.to_thread(ours.recv, 64)
            ended = await launch.follow().wait()
    assert (ended.code, ended.limit) == (137, "memory")
