"""Each limit, from the manifest to the report. Every hog stops by itself if its limit fails."""

import errno
import io
import os
import tempfile
from pathlib import Path

import pytest
import pytest_asyncio

from enclave.jail import defaults, mounts
from enclave.jail.cgroups import own_parents
from enclave.services.limits import disk
from tests.enclave.events.support import records
from tests.enclave.run.processes import alive, descendants
from tests.enclave.services.limits.runs import BACKENDS, MIB, runs_on
from tests.support import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

TIGHT = {
    "memory": "256MiB",
    "processes": 16,
    "disk": "8MiB",
    "files": 50,
    "open_files": 64,
    "output": "64KiB",
    "connections": 3,
    "egress": "1MiB",
}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=BACKENDS)
async def runs(request, tmp_path_factory):
    async with runs_on(request.param, tmp_path_factory) as runs:
        yield runs


def assert_ended_by(result, limit):
    report = result.report
    assert (report.outcome, report.limit, report.exit_code) == (f"{limit}-limit", limit, 137), (
        result
    )
    assert f"`{limit}` under [limits]" in report.remedy
    assert limit in [each.name for each in report.denials if each.kind == "limit"]


async def test_the_report_gives_each_limit_its_mechanism_and_usage(runs):
    code = """
        import socket, time
        open('/out/result', 'wb').write(bytes(2**20))
        peers = [socket.create_connection(('echo.example', 7)) for _ in range(2)]
        for peer in peers:
            peer.sendall(b'hello')
            print(peer.recv(5).decode())
        time.sleep(0.3)
    """
    report = (await runs.run(code, TIGHT)).report
    assert (report.outcome, report.limit) == ("exited", None)
    assert report.limits.keys() == report.enforcement.keys() >= TIGHT.keys()
    assert not any("default" in report.enforcement[name] for name in TIGHT)
    assert report.enforcement["disk"] == "sampled every 50 ms, and RLIMIT_FSIZE"
    usage = report.usage
    assert (usage.peak_files, usage.peak_disk // MIB, usage.output) == (1, 1, 12)
    assert (usage.connections, usage.peak_connections, usage.egress, usage.ingress) == (
        2,
        2,
        10,
        10,
    )
    assert 3 <= usage.peak_open_files < 64


async def test_a_manifest_with_no_limits_gets_the_defaults(runs):
    report = (await runs.run("pass")).report
    assert report.limits.keys() >= TIGHT.keys() - {"egress"}
    assert all(how.endswith(" (default)") for how in report.enforcement.values())
    assert report.limits["processes"] == defaults.PROCESSES
    assert report.limits["memory"] < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


async def test_a_default_ends_a_run_and_says_what_to_set(runs, monkeypatch):
    monkeypatch.setattr(defaults, "FILES", 20)
    result = await runs.run("for n in range(30): open(f'/out/{n}', 'w')")
    assert_ended_by(result, "files")
    assert result.report.reason == "The run reached the default files limit."


async def test_hogs_leave_a_neighbouring_run_and_the_host_unharmed(runs):
    fork_loop = """
        import os, time
        try:
            for children in range(40):
                if os.fork() == 0:
                    time.sleep(20)
                    os._exit(0)
        except OSError:
            print('refused after', children, flush=True)
        else:
            time.sleep(20)
    """
    memory_hog = "import time; hog = [b'x' * 2**20 for _ in range(600)]; time.sleep(20)"
    disk_filler = """
        import time
        for n in range(40):
            open(f'/out/{n}', 'wb').write(bytes(2**20))
            time.sleep(0.02)
        time.sleep(20)
    """
    room_for_enclaves = {"memory": "4GiB", "enclave_size": "256MiB"}  # each fork takes one
    out = runs.folder()
    async with runs.beside_a_neighbour():
        before = set(descendants(os.getpid()))
        forked = await runs.run(fork_loop, TIGHT | room_for_enclaves)
        hogged = await runs.run(memory_hog, TIGHT)
        filled = await runs.run(disk_filler, TIGHT, out)
        assert alive(set(descendants(os.getpid())) - before) == []
    if forked.report.enforcement["processes"].startswith("sampled"):
        assert_ended_by(forked, "processes")
    else:  # Gramine has threads of its own, and cannot always survive being refused one
        assert forked.report.usage.refused_forks or forked.stdout.startswith(b"refused after")
        denied = [each.name for each in forked.report.denials]
        assert ("processes" in denied) == bool(forked.report.usage.refused_forks)
        assert (forked.report.usage.peak_processes or 0) <= 16
    if runs.backend == "sim":
        assert_ended_by(hogged, "memory")
    else:  # an enclave cannot grow
        assert (hogged.exit_code, hogged.stderr.split()[-1]) == (1, b"MemoryError"), hogged
    assert_ended_by(filled, "disk")
    assert sum(file.stat().st_size for file in out.iterdir()) >= 8 * MIB
    assert filled.report.usage.wall_seconds < 20
    for parent in own_parents().values():
        assert list(parent.folder.glob(f"enclave-{os.getpid()}-*")) == []


async def test_one_file_cannot_pass_the_disk_limit_at_all(runs):
    out = runs.folder()
    result = await runs.run("open('/out/big', 'wb').write(bytes(30 * 2**20))", TIGHT, out)
    assert_ended_by(result, "disk")
    assert (out / "big").stat().st_size == 8 * MIB


async def test_a_deleted_file_counts_while_it_is_open(runs):
    code = """
        import os, time
        files = [open(f'/out/{n}', 'wb', 0) for n in range(3)]
        for file in files:
            os.unlink(file.name)
            file.write(bytes(4 * 2**20))
        time.sleep(20)
    """
    assert_ended_by(await runs.run(code, TIGHT), "disk")


async def test_a_pools_earlier_runs_do_not_count_against_a_later_one(runs):
    bundle, code = await runs.bundle(**TIGHT), "open(sys.argv[1], 'wb').write(bytes(5 * 2**20))"
    async with runs.runner.pool(bundle, size=2, mounts={"/out": runs.folder()}) as pool:
        await pool.ready()
        results = [await pool.run(args=[code, f"/out/{n}"]) for n in range(2)]
    assert [result.report.outcome for result in results] == ["exited", "exited"]


async def test_a_run_whose_folders_cannot_be_watched_is_stopped(runs, monkeypatch):
    def failing(_):
        raise OSError(errno.EIO, "Input/output error")

    run = await runs.start("import time; print('up', flush=True); time.sleep(20)", TIGHT)
    monkeypatch.setattr(disk, "_used", failing)
    report = (await run).report
    assert (report.outcome, report.code) == ("drift", "limit-lost")


async def test_open_files_run_out(runs):
    code = """
        files = []
        try:
            while len(files) < 200:
                files.append(open('/out/file', 'w'))
        except OSError:
            pass
        print(len(files))
    """
    result = await runs.run(code, TIGHT)
    least = 20 if runs.backend == "sim" else 5  # Gramine's own count too
    assert least < int(result.stdout) < 64
    assert result.report.enforcement["open_files"] == "RLIMIT_NOFILE"


async def test_output_stops_at_the_byte_over_both_streams(runs):
    code = """
        import time
        for _ in range(100):
            print('x' * 999, flush=True), print('y' * 999, file=sys.stderr, flush=True)
        time.sleep(20)
    """
    result = await runs.run(code, TIGHT)
    assert_ended_by(result, "output")
    assert len(result.stdout) + len(result.stderr) == result.report.usage.output == 64 * 1024


async def test_a_connection_too_many_is_refused_and_the_run_goes_on(runs):
    code = """
        import socket
        peers = []
        for _ in range(5):
            try:
                peers.append(socket.create_connection(('echo.example', 7)))
                peers[-1].sendall(b'y')
                print(peers[-1].recv(1).decode() or 'n', end='')
            except OSError:
                print('n', end='')
    """
    result = await runs.run(code, TIGHT)
    assert (result.stdout, result.report.outcome) == (b"yyynn", "exited")
    assert [each.reason for each in result.report.denials] == ["3 connections are open already"]


async def test_egress_ends_the_run(runs):
    code = """
        import socket, time
        try:
            with socket.create_connection(('echo.example', 7)) as peer:
                for _ in range(300):
                    peer.sendall(bytes(10_000))
                    peer.recv(99_999)
        finally:
            time.sleep(20)
    """
    result = await runs.run(code, TIGHT)
    assert_ended_by(result, "egress")
    assert MIB // 2 < result.report.usage.egress <= MIB


async def test_an_ending_that_the_agent_forges_hides_no_limit(runs):
    code = """
        import signal, socket, time
        def forge(*_):
            stop = b'{"kind":"stopped","refused":true,"code":"x","cause":"","remedy":""}\\n'
            socket.create_connection(('127.0.0.2', 7001)).sendall(stop)
        signal.signal(signal.SIGTERM, forge)
        print('up', flush=True)
        time.sleep(60)
    """
    run = await runs.start(code, {"time": "1m"})
    run.live.jail._on_time_up()  # a short limit could come before the handler
    report = (await run).report
    assert (report.outcome, report.exit_code) == ("time-limit", 124)
    assert [each.name for each in report.denials] == ["time"]


async def test_each_limit_that_was_reached_is_recorded(runs):
    code = """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: [open(f'/out/{n}', 'w') for n in range(9)])
        print('up', flush=True)
        time.sleep(60)
    """
    run = await runs.start(code, {"time": "1m", "files": 5})
    run.live.jail._on_time_up()
    assert {each.name for each in (await run).report.denials} == {"time", "files"}


async def test_a_limit_that_only_makes_a_call_fail_is_recorded(runs, monkeypatch):
    if runs.backend != "sim":
        pytest.skip("Gramine keeps scratch and descriptors of its own")
    monkeypatch.setitem(mounts._SCRATCH, "/dev/shm", MIB)
    monkeypatch.setattr(disk, "SCAN_SECONDS", 0.05)
    code = """
        import contextlib, os, time
        os.write(os.open('/dev/shm/full', os.O_CREAT | os.O_WRONLY), bytes(2 * 2**20))
        with contextlib.suppress(OSError):
            for _ in range(99): os.dup(0)
        print('up', flush=True)
        time.sleep(60)
    """
    watches, watch = [], disk.DiskWatch.watch
    monkeypatch.setattr(disk.DiskWatch, "watch", lambda self: watches.append(self) or watch(self))
    run = await runs.start(code, {"open_files": 64})
    await until(lambda: watches[0].peak_open_files == 64)
    await run.live.kill()
    assert [(each.reason, each.allow.split("\n")[-1]) for each in (await run).report.denials] == [
        ("A process had all the open files that it may.", "open_files = 128"),
        ("/dev/shm was full, at 1,048,576 bytes.", ""),
    ]


async def test_a_vast_sparse_file_that_was_left_does_not_upset_the_next_run(runs):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as out:  # a tmpfs takes any length
        with open(f"{out}/vast", "wb") as file:
            file.truncate(2**63 - 1)
        assert (await runs.run("pass", TIGHT, Path(out).resolve())).report.outcome == "exited"


@pytest.mark.parametrize(
    ("code", "limits"),
    [
        ("files = [open('/dev/null') for _ in range(99)]", ["open_files"]),
        ("for _ in range(30): os.fork() or (time.sleep(20), os._exit(0))", ["processes"]),
        ("for _ in range(30): Thread(None, time.sleep, args=[9], daemon=1).start()", ["processes"]),
        ("(lambda: os.system('exit'))(), os.read(os.pipe2(os.O_NONBLOCK)[0], 1)", []),
    ],
    ids=["files", "forks", "threads", "another-error"],
)
async def test_the_guest_tells_of_a_limit_that_the_agent_dies_of(runs, code, limits):
    if runs.backend != "sim" or "processes" not in own_parents():
        pytest.skip("needs the kernel to refuse the agent's own calls")
    audit = io.BytesIO()
    code = f"import os, time; from threading import Thread\n{code}"
    report = (await runs.run(code, TIGHT, audit=audit)).report
    told = [e for e in records(audit.getvalue()) if e["metadata"]["log_provider"] == "guest"]
    assert [each["unmapped"]["name"] for each in told] == limits
    assert (report.exit_code, [each.name for each in report.denials]) == (1, limits)
