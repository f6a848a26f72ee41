"""The ways to hide from a disk limit, in real jails. Every filler stops by itself."""

import asyncio
import os
import threading
from contextlib import ExitStack

import pytest

from enclave.config import Limits
from enclave.jail.launch import start_jail
from enclave.jail.spec import Mount
from enclave.services.limits import disk, scan
from enclave.services.limits.disk import DiskWatch
from tests.enclave.jail.harness import MIB, python, run

LIMITS = Limits(disk=8 * MIB, files=40)
PRELUDE = """
import signal, time
def nameless():
    return os.open("/out", os.O_TMPFILE | os.O_RDWR)
def fill(descriptor):
    os.write(descriptor, bytes(2**20))
    return descriptor
"""
# Each takes 12 MiB, a file at a time, so that RLIMIT_FSIZE is no help.
HIDEOUTS = {
    "scratch and folder together": """
for n in range(12):
    fill(os.open(f"{('/tmp', '/dev/shm', '/out')[n % 3]}/{n}", os.O_CREAT | os.O_WRONLY))
""",
    "sparse files": """
for n in range(12):
    os.ftruncate(os.open(f"/out/{n}", os.O_CREAT | os.O_WRONLY), 2**20)
""",
    "files that never had a name": "kept = [fill(nameless()) for _ in range(12)]",
    "a thread that outlives the first": """
import ctypes, threading
threading.Thread(target=lambda: [[fill(nameless()) for _ in range(12)], time.sleep(20)]).start()
ctypes.CDLL(None).syscall(60, 0)
""",
}
# These cannot be sized, so the run is charged with what the file system loses. That is more than
# it takes here, because other programs may be freeing room meanwhile.
UNSIZED = {
    "a mapping": """
import ctypes
held = fill(nameless())
ctypes.CDLL(None).mmap(None, 1, 1, 1, held, 0)
os.close(held)
""",
    "a socket's queue": """
import socket
ours, theirs = socket.socketpair()
socket.send_fds(ours, [b"."], [held := fill(nameless())])
os.close(held)
""",
    "folders nested too deep": f"os.makedirs('/out' + '/d' * {scan.MAX_DEPTH + 2})",
}


async def watched(code, folder, limits=LIMITS, then=None):
    """Run `code` under a watch, until it ends or a limit is reached. Return the watch."""
    source, start = os.pipe()
    code = f"{PRELUDE}\nos.read(0, 1)\n{code}"
    spec = python(code, mounts=[Mount(folder, "/out", writable=True)], limits=limits, stdin=source)
    async with start_jail(spec) as jail:
        with ExitStack() as held:
            for end in (source, start):
                held.callback(os.close, end)
            watch = DiskWatch(limits, jail, held)
            await watch.prepare()
            os.write(start, b".")
            waits = [asyncio.create_task(each) for each in (watch.watch(), jail.wait())]
            waits += [asyncio.create_task(then(jail))] if then else []
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
            if jail.has_ended:
                assert (await jail.wait()).code == 0
                await watch.conclude()
            return watch


def scanned(folder, root=None, budget=60):
    descriptor = os.open(folder, os.O_PATH)
    taken = scan.Scan(budget, threading.Event())
    taken.take({"/out": descriptor}, root)
    os.close(descriptor)
    return taken


@pytest.mark.parametrize("hideout", HIDEOUTS)
async def test_bytes_are_found_in(hideout, tmp_path):
    watch = await watched(f"{HIDEOUTS[hideout]}\ntime.sleep(20)", tmp_path)
    assert watch.reached == "disk"
    assert 8 * MIB <= watch.peak.bytes < 13 * MIB


@pytest.mark.parametrize("hideout", UNSIZED)
async def test_a_run_with_something_unsized_is_charged_with_the_file_systems_loss(
    hideout, tmp_path, monkeypatch
):
    real, lost = disk._used, []

    def used(systems):  # as if nobody else wrote to the disk, or freed any of it
        on_disk = systems and os.fstat(systems[0]).st_dev == tmp_path.stat().st_dev
        return disk.Amount(sum(lost)) if on_disk else real(systems)

    async def lose_room(_):
        while not (tmp_path / "hidden").exists():
            await asyncio.sleep(0.005)
        lost.append(100 * MIB)
        await asyncio.Future()

    monkeypatch.setattr(disk, "_used", used)
    tell = "open('/out/hidden', 'w')\ntime.sleep"
    limits = Limits(disk=8 * MIB)
    watch = await watched(f"{UNSIZED[hideout]}\n{tell}(20)", tmp_path, limits, lose_room)
    assert watch.reached == "disk"


async def test_what_a_neighbour_writes_to_the_same_disk_does_not_count(tmp_path):
    async def neighbour(_):
        (tmp_path / "other").write_bytes(bytes(20 * MIB))
        await asyncio.Future()

    (tmp_path / "out").mkdir()
    code = "import mmap; kept = mmap.mmap(fill(nameless()), 1); time.sleep(0.3)"
    watch = await watched(code, tmp_path / "out", then=neighbour)
    assert (watch.reached, watch.peak.bytes // MIB) == (None, 1)


async def test_a_nearly_full_file_system_ends_a_run_whose_files_no_scan_sees(tmp_path, monkeypatch):
    real = os.statvfs

    async def fill_up(_):
        def full(descriptor):
            room = real(descriptor)
            same = os.fstat(descriptor).st_dev == tmp_path.stat().st_dev
            return os.statvfs_result((*room[:3], 0, 0, *room[5:])) if same else room

        monkeypatch.setattr(os, "statvfs", full)
        await asyncio.Future()

    assert (await watched("time.sleep(20)", tmp_path, then=fill_up)).reached == "disk"


async def test_under_the_defaults_a_crowded_folder_is_not_scanned(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "FIRST_SCAN_BUDGET", -1)
    watch = await watched("open('/out/new', 'w'); time.sleep(0.4)", tmp_path, Limits())
    assert (watch.reached, watch.peak.files, watch.peak_open_files) == (None, 0, 3)


async def test_what_was_there_before_does_not_count_and_can_be_appended_to(tmp_path):
    (tmp_path / "old").write_bytes(bytes(10 * MIB))
    for number in range(50):
        (tmp_path / str(number)).touch()
    watch = await watched("fill(os.open('/out/old', os.O_APPEND | os.O_WRONLY))", tmp_path)
    assert (watch.reached, watch.peak.bytes // MIB, watch.peak.files) == (None, 1, 0)


async def test_filling_the_holes_of_an_old_file_counts(tmp_path):
    (tmp_path / "old").touch()
    os.truncate(tmp_path / "old", 20 * MIB)
    watch = await watched("open('/out/old', 'r+b').write(b'x' * 12 * 2**20)", tmp_path)
    assert watch.reached == "disk"


@pytest.mark.parametrize("folder", ["/tmp", "/out"])
async def test_names_of_every_kind_count_as_files(folder, tmp_path):
    code = f"""
os.chdir({folder!r})
for n in range(11):
    os.mkdir(f"d{{n}}"), os.mkfifo(f"p{{n}}"), os.symlink("/", f"s{{n}}"), open(f"f{{n}}", "w")
"""
    watch = await watched(code, tmp_path)
    assert watch.reached == "files"
    assert watch.peak.files <= 44


async def test_scratch_is_no_larger_than_the_limit_and_nothing_is_allocated_unwritten(tmp_path):
    code = """
        import ctypes
        room = os.statvfs("/tmp")
        file, libc = os.open("/out/file", os.O_CREAT | os.O_RDWR), ctypes.CDLL(None, use_errno=True)
        beyond_the_end = libc.fallocate(file, 1, ctypes.c_long(0), ctypes.c_long(20 * 2**20))
        refusal = ctypes.get_errno()
        os.posix_fallocate(file, 0, 8192)
        say([room.f_blocks * room.f_frsize, beyond_the_end, refusal == errno.ENOTSUP])
    """
    mounts = [Mount(tmp_path, "/out", writable=True)]
    assert (await run(python(code, mounts=mounts, limits=LIMITS))).said == [8 * MIB, -1, True]
    assert (tmp_path / "file").stat().st_size == 8192


def test_a_scan_follows_no_link_opens_no_pipe_and_counts_a_hard_link_once(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "outside").write_bytes(bytes(4 * MIB))
    os.symlink(tmp_path, tmp_path / "out/up")
    os.mkfifo(tmp_path / "out/pipe")
    (tmp_path / "out/file").write_bytes(bytes(MIB))
    os.link(tmp_path / "out/file", tmp_path / "out/again")
    taken = scanned(tmp_path / "out")
    assert (taken.complete, taken.files, taken.apparent // MIB) == (True, 4, 1)
    assert not scanned(tmp_path / "out", budget=-1).complete
