"""The shim at its edges: a host that meddles with children and listings, and unusual calls."""

import os
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import pytest

from enclave.guest.shim.differences import DIFFERENCES
from tests.enclave.backends.gramine.support import Unpacked, needs_gramine, supervised

pytestmark = [needs_gramine, pytest.mark.slow]

LOST = DIFFERENCES["lost_child"].message
PRELUDE = """
import ctypes, errno, fcntl, mmap, os, signal, sys, time
sys.stdout.reconfigure(line_buffering=True)
libc = ctypes.CDLL(None, use_errno=True)
def child(work):
    if not (pid := os.fork()):
        os._exit(work() or 0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
def error_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
def made(path, content):
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o700)
    os.write(file, content)
    return file
"""


@pytest.fixture(scope="module")
def host(built, tmp_path_factory):
    unpacked = Unpacked(built.path, tmp_path_factory.mktemp("host"))
    (unpacked.folder / "host/app/out").mkdir(parents=True)
    return unpacked


def said(host, code):
    done = host.python("-c", supervised(PRELUDE + code))
    assert done.returncode == 0, done
    return done.stdout


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize(
    ("inside", "outside"), [("/app/out", "host/app/out"), ("/gramine/unverified/data", "root/data")]
)
def test_a_listed_name_that_leads_out_of_its_folder_stops_the_run(host, inside, outside):
    """The supervisor lists a `write` folder, and each process any other. strace plays the host."""
    (folder := host.folder / outside / "listed").mkdir()
    (folder / "x").touch()
    entry = struct.pack("<QqHB", 1, 1, 72, 8) + b"../listed/x\0"  # as long as ".", ".." and "x"
    forge = f"inject=getdents64:poke_exit=@arg2={entry.hex()}"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", os.devnull, "-e", "trace=getdents64"]
    code = f"""
entries = ctypes.create_string_buffer(999)
libc.getdents64(libc.open(b'{inside}/listed', 0), entries, 999)
print(entries.raw)
"""
    command = host.command("test", "-c", supervised(PRELUDE + code))
    try:
        done = subprocess.run(
            [*strace, "-P", folder, "-e", forge, *command],
            cwd=host.folder,
            capture_output=True,
            text=True,
        )
    finally:
        shutil.rmtree(folder)
    assert "../listed" not in done.stdout
    assert (done.returncode, "a name that no file can have" in done.stdout) == (125, True), done


def youngest(pid):
    found = [each.read_text().split() for each in Path(f"/proc/{pid}/task").glob("*/children")]
    children = [int(child) for each in found for child in each]
    return youngest(children[-1]) if children else pid


WAYS_TO_TAKE_SIGTERM = {
    "by default, after an exec": "os.execl('/bin/sh', 'sh', '-c', 'echo up; while :; do :; done')",
    "in a handler": "signal.signal(15, lambda *_: os._exit(0)), print('up'), time.sleep(600)",
    "by waiting": "signal.pthread_sigmask(0, [15]), print('up'), signal.sigwait([15]), os._exit(0)",
}


@pytest.mark.parametrize("way", WAYS_TO_TAKE_SIGTERM)
def test_a_child_that_the_host_terminates_is_lost(host, way):
    code = f"{PRELUDE}print(child(lambda: ({WAYS_TO_TAKE_SIGTERM[way]})))"
    command = host.command("test", "-c", supervised(code))
    with subprocess.Popen(command, cwd=host.folder, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "up\n"
        os.kill(youngest(process.pid), signal.SIGTERM)
        assert process.communicate()[0] == f"enclave: {LOST}\n-{signal.SIGPWR}\n"


def test_the_agents_own_sigterm_does_what_a_child_has_asked_for(host):
    code = """
def work():
    print(signal.getsignal(15).name)
    for action in signal.SIG_IGN, lambda *_: print('handled'), signal.SIG_DFL:
        signal.signal(15, action)
        os.kill(os.getpid(), 15)
        time.sleep(0.01)
print(child(work), os.system("trap 'exit 3' TERM; kill $$; sleep 9") >> 8)
"""
    assert said(host, code) == "SIG_DFL\nhandled\n-15 3\n"


# A buffer that cannot take the reply ends a connection as the host's cut does.
CUT = "(ends := os.pipe(), os.write(ends[1], b'x'), libc.read(ends[0], None, 1))"


def test_a_child_that_ignores_sigpwr_is_lost_all_the_same(host):
    code = f"print(child(lambda: (signal.signal(signal.SIGPWR, signal.SIG_IGN), {CUT})))"
    assert said(host, code) == f"enclave: {LOST}\n-{signal.SIGPWR}\n"


@pytest.mark.parametrize(
    ("end", "is_lost"),
    [(CUT, True), ("os._exit(1)", False), ("os.kill(os.getpid(), 9)", False)],
    ids=["cut", "exit", "kill"],
)
def test_a_cut_is_reported_though_nobody_waits_for_that_process(host, end, is_lost):
    code = f"""
output, kept_open = os.pipe()
go, start = os.pipe()
child(lambda: os._exit(0) if os.fork() else (os.read(go, 1), {end}))
os.close(kept_open), os.write(start, b'x')
print(os.read(output, 1))
"""
    assert said(host, code) == "b''\n" + (f"enclave: {LOST}\n" if is_lost else "")


def test_posix_spawn_has_stack_enough_for_nested_scripts_and_many_variables(host):
    code = """
made('/tmp/inner', b'#!/bin/sh\\necho $# $V5999\\n'), made('/tmp/outer', b'#!/tmp/inner\\n')
variables = {f'V{number}': 'v' for number in range(6000)}
print(os.waitpid(os.posix_spawn('/tmp/outer', ['outer', *'a' * 6000], variables), 0)[1])
"""
    assert said(host, code) == "6001 v\n0\n"


def test_a_program_in_go_is_known_by_any_of_its_notes(host, tmp_path):
    note = (
        '.section .note.go.buildid,\\"a\\"; .balign 4; .long 4, 4, 4; .ascii \\"Go\\\\0\\\\0abcd\\"'
    )
    for name, source in ("plain", ""), ("go", f'asm("{note}; .text");'):
        program = host.folder / "host/app/out" / name
        source += "int main() { return 7; }"
        subprocess.run(["cc", "-xc", "-", "-o", program], input=source.encode(), check=True)
    code = "print(error_of(os.execv, 'out/go', ['go']), os.system('out/plain') >> 8)"
    assert said(host, code) == f"enclave: {DIFFERENCES['static_program'].message}\nEPERM 7\n"


def test_advice_to_drop_pages_loses_nothing_of_a_mapped_file(host):
    code = """
file = made('/tmp/map', b'kept')
for access in mmap.ACCESS_READ, mmap.ACCESS_COPY, mmap.ACCESS_WRITE:
    with mmap.mmap(file, 0, access=access) as view:
        view.madvise(mmap.MADV_DONTNEED)
        print(view[:].decode())
print(os.pread(file, 4, 0).decode())
"""
    assert said(host, code).split() == ["kept"] * 4


def test_what_is_mapped_over_a_file_does_not_reach_it_and_no_write_is_dropped(host):
    code = """
long = ctypes.c_long
libc.mmap.restype, file = long, made('/app/out/map', b'public')
place = libc.mmap(None, 4096, 3, mmap.MAP_SHARED, file, long(0))
libc.mmap(long(place), 4096, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10, -1, long(0))
ctypes.memmove(place, b'secret', 6)
libc.munmap(long(place), 4096)
place = libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, file, long(0))
print(os.pread(file, 6, 0), libc.mprotect(long(place), 4096, 3))
"""
    assert said(host, code) == f"enclave: {DIFFERENCES['mapped_file'].message}\nb'public' -1\n"


def test_a_lock_that_a_child_takes_on_an_inherited_measured_file_stays(host):
    code = """
file, exclusive = os.open('/data/rules.txt', 0), fcntl.LOCK_EX | fcntl.LOCK_NB
child(lambda: fcntl.flock(file, exclusive))
print(error_of(fcntl.flock, os.open('/data/rules.txt', 0), exclusive))
os.close(file)
print(error_of(fcntl.flock, os.open('/data/rules.txt', 0), exclusive))
"""
    assert said(host, code) == "EAGAIN\nNone\n"


def test_no_append_comes_between_the_parts_of_another(host):
    code = """
log, pid = os.open('/tmp/log', os.O_RDWR | os.O_CREAT | os.O_APPEND), os.fork()
while not pid:
    os.write(log, b'.')
while not os.fstat(log).st_size:
    continue
os.writev(log, [b'x' * 5000] * 50)
os.kill(pid, 9), os.wait()
print(b'x' * 250_000 in open('/tmp/log', 'rb').read())
"""
    assert said(host, code) == "True\n"


def test_a_wake_up_connection_that_the_host_cuts_does_not_pass_for_the_streams_end(host):
    """libuv believes a hang-up without reading. The supervisor plays the host, and cuts each."""
    cut = "from enclave.guest.shim.pipes import End\nattach = End.attach\n"
    cut += "End.attach = lambda *given: (attach(*given), given[2].shutdown(2))\n"
    code = """
import select, socket
listener = socket.create_server(('127.0.0.1', 0))
tcp = socket.create_connection(listener.getsockname()).detach(), listener.accept()[0].detach()
for reader, writer in os.pipe(), tcp:
    waits = select.poll(), select.epoll()
    [each.register(reader, select.POLLIN) for each in waits]
    hung_up = lambda: [bool(each.poll()[0][1] & select.POLLHUP) for each in waits]
    print(hung_up(), os.close(writer), hung_up())
"""
    done = host.python("-c", supervised(PRELUDE + code).replace("server = ", f"{cut}server = "))
    assert done.stdout == "[False, False] None [True, True]\n" * 2, done


def test_a_process_that_ends_unannounced_resets_its_connections(host):
    """The host can end a worker in the middle of a reply, which must not then seem whole."""
    code = """
import socket
listener = socket.create_server(('127.0.0.1', 0))
for end in lambda: None, lambda: signal.raise_signal(signal.SIGKILL):
    client, kept = socket.create_connection(listener.getsockname()), []
    child(lambda: (kept.append(listener.accept()[0]), kept[0].send(b'half'), end())[2])
    print(client.recv(9), error_of(client.recv, 9))
"""
    assert said(host, code) == "b'half' None\nb'half' ECONNRESET\n"
