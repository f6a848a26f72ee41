"""A process's memory map repeats a path for each mapping, so it costs its reader far more."""

import os
import subprocess
import sys
import threading
import tracemalloc

import pytest

from attest.base.files import opened
from enclave.jail.sampling import MemoryMeter
from enclave.services.limits.scan import Scan
from enclave.services.rehearsal.sharing import Mappings

MAP_BYTES = 64 * 2**20
MAPS_A_DEEP_FILE = f"""
import ctypes, mmap, os
for _ in range(128):
    os.mkdir("x" * 255), os.chdir("x" * 255)
file = os.open("file", os.O_CREAT | os.O_RDWR)
for _ in range({MAP_BYTES} // (128 * 256)):
    ctypes.CDLL(None).mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file, ctypes.c_long(0))
print(flush=True), input()
"""


@pytest.fixture
def process(tmp_path):
    """Its id, and a root folder whose /proc shows it alone."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MAPS_A_DEEP_FILE], cwd=tmp_path, **pipes) as child:
        assert child.stdout.readline()
        (tmp_path / "out").mkdir()
        (tmp_path / "proc").mkdir()
        (tmp_path / f"proc/{child.pid}").symlink_to(f"/proc/{child.pid}")
        with opened(str(tmp_path), os.O_PATH) as root:
            yield child.pid, root
        child.kill()


def measure(_, root):
    assert MemoryMeter(root, (), ()).measure(limit=1) > 1


def scan(_, root):
    with opened("out", os.O_PATH, root) as out:
        (taken := Scan(60, threading.Event())).take({"/out": out}, root)
    assert (taken.complete, taken.gave_up) == (False, False)


def rehearse(pid, _):
    (mappings := Mappings(lambda _: True)).note(0)
    assert mappings.writable(pid, anonymous=True) == []


@pytest.mark.parametrize("read", [measure, scan, rehearse])
def test_a_huge_memory_map_does_not_fill_the_runner(process, read):
    tracemalloc.start()
    try:
        read(*process)
        assert tracemalloc.get_traced_memory()[1] < MAP_BYTES / 2
    finally:
        tracemalloc.stop()
