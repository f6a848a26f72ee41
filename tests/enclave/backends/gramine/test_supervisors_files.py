"""What the supervisor keeps for the agent, asked directly. This needs no Gramine."""

import builtins
import errno
import fcntl
import os
import stat
import termios

import pytest

from enclave.guest import shim
from enclave.guest.shim import by_descriptor, by_name, nodes
from enclave.guest.shim.differences import Refused
from enclave.guest.shim.process import Process
from enclave.guest.shim.terminals import Multiplexer
from enclave.guest.shim.tree import Tree


@pytest.fixture
def process():
    tree = Tree([{"path": "/out", "mode": "write", "sealed": True}])
    terminals = tree.roots[shim.TERMINALS.encode()]
    terminals.add(b"ptmx", Multiplexer(terminals))
    return Process(tree, print)


def opened(process, path, flags=os.O_RDWR | os.O_CREAT):
    return by_name.open(process, 0, flags, 0o600, 0, path)[0]


def write(process, number, data, overfills=False):
    return by_descriptor.write(process, number, -1, overfills, 0, data)


def use_up_memory(monkeypatch):
    def allocate(size):
        if size == nodes._SPARE_BYTES:
            raise MemoryError
        return builtins.bytes(size)

    monkeypatch.setattr(nodes, "bytes", allocate, raising=False)
    monkeypatch.setattr(nodes, "_unchecked", 0)


def test_small_files_that_grow_leave_the_supervisor_its_spare_memory(process, monkeypatch):
    files = [opened(process, b"/tmp/%d" % number) for number in range(200)]
    for file in files:
        write(process, file, b"x")
    use_up_memory(monkeypatch)
    with pytest.raises(Refused, match="filled the supervisor's enclave"):
        [write(process, file, bytes(60_000)) for file in files]


def test_a_write_that_is_refused_leaves_nothing_behind(process, monkeypatch):
    file, written = opened(process, b"/out/log"), []
    use_up_memory(monkeypatch)
    with pytest.raises(Refused, match="filled the supervisor's enclave"):
        written.extend(write(process, file, bytes(700_000)) for _ in range(99))
    assert process.tree.mode_and_size(b"/out/log")[1] == sum(written)
    assert by_descriptor.write(process, file, 0, 0, 0, b"over") == 4


def test_a_pipe_that_nobody_reads_leaves_the_supervisor_its_spare_memory(process, monkeypatch):
    _, writer, _ = by_descriptor.pipe(process)
    use_up_memory(monkeypatch)
    with pytest.raises(Refused, match="a pipe that nobody reads"):
        [write(process, writer, bytes(2**20), overfills=True) for _ in range(16)]
    assert write(process, by_descriptor.pipe(process)[1], b"x", overfills=True) == 1


def test_a_terminal_that_nobody_reads_fills(process):
    master = opened(process, b"/dev/pts/ptmx", os.O_RDWR)
    with pytest.raises(BlockingIOError):
        [write(process, master, b"x" * 3999 + b"\n") for _ in range(2 * shim.PIPE_BYTES // 4000)]
    assert by_descriptor.pending(process, master) < shim.PIPE_BYTES + 3


def test_a_terminals_impossible_group_does_not_stop_the_supervisor(process):
    master = opened(process, b"/dev/pts/ptmx", os.O_RDWR)
    by_descriptor.control(process, master, termios.TIOCSPGRP, 0, 0, b"\xff" * 4)
    by_descriptor.end(process)
    assert process.tree.listdir(b"/dev/pts") == [b"ptmx"]


def test_no_lock_is_taken_that_closing_would_not_release(process):
    file, path_only = opened(process, b"/tmp/lock"), opened(process, b"/tmp/lock", os.O_PATH)
    with pytest.raises(OSError, match=os.strerror(errno.EBADF)):
        by_descriptor.flock(process, path_only, fcntl.LOCK_EX)
    by_descriptor.flock(process, file, fcntl.LOCK_EX)


@pytest.mark.parametrize("call", [by_name.link, by_name.rename])
def test_no_secret_gets_a_name_in_a_sealed_folder(process, call):
    opened(process, b"/run/secrets/key")
    by_name.symlink(process, 0, 0, 0, 0, b"/out/secrets\0/run/secrets")
    with pytest.raises(OSError, match=os.strerror(errno.EXDEV)):
        call(process, 0, 0, 0, False, b"/out/secrets/key\0/out/key")
    assert stat.S_ISLNK(process.tree.mode_and_size(b"/out/secrets")[0])
