"""An agent's processes share files and pipes as on Linux. Under Gramine, the shim sees to that."""

import pytest

from enclave.guest.shim.differences import DIFFERENCES
from tests.enclave.run.test_conformance import backend, bundle, echo_port, owner, printed, run

__all__ = ["backend", "bundle", "echo_port", "owner", "run"]
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

PRELUDE = """
import errno, fcntl, mmap, os, select, signal, socket, sqlite3, subprocess, tempfile, threading
def sh(command, **options):
    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, **options).stdout
def child(work):
    if not (pid := os.fork()):
        os._exit(work() or 0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
def error_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
"""

# Each prints what Linux gives, which `sim` shows.
PROGRAMS = {
    "one pipe, several writers": (
        "print(sh('echo a; /bin/sh -c \"echo b\"; (echo c); echo d > /dev/stdout').split())",
        ["['a', 'b', 'c', 'd']"],
    ),
    "one pipe, several readers": (
        "print(sh('read a; (read b; echo $b); read c; echo $a $c', input='1\\n2\\n3\\n').split())",
        ["['2', '1', '3']"],
    ),
    "a pipeline, and a full pipe": (
        """
flood = "python -c 'print(\\"x\\" * 3_000_000)'"
print(sh(flood + " | python -c 'print(len(input()))'"), end='')
""",
        ["3000000"],
    ),
    "a pipe's edges": (
        """
r, w = os.pipe()
os.set_blocking(r, False)
print(error_of(os.read, r, 1), select.select([r], [w], [], 0) == ([], [w], []))
os.writev(w, [b'a', b'bc'])
print(os.read(r, 1), select.select([r], [], [], 5)[0] == [r], os.read(r, 9))
print(select.select([r], [], [], 0)[0], error_of(os.lseek, r, 0, 0), error_of(os.write, r, b'x'))
os.close(w)
print(select.select([r], [], [], 5)[0] == [r], os.read(r, 1))
r, w = os.pipe()
os.close(r)
print(error_of(os.write, w, b'x'))
""",
        ["EAGAIN True", "b'a' True b'bc'", "[] ESPIPE EBADF", "True b''", "EPIPE"],
    ),
    "a signal ends a blocked read": (
        """
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    os.read(os.pipe()[0], 1)
except ZeroDivisionError:
    print('interrupted')
""",
        ["interrupted"],
    ),
    "every signal ends a blocked write": (
        """
r, w = os.pipe()
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
for _ in range(40):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        while True:
            os.write(w, bytes(500_000))
    except ZeroDivisionError:
        continue
print('interrupted')
""",
        ["interrupted"],
    ),
    "a child that writes more than it reads": (
        """
expand = ['python', '-c', 'import os\\nwhile data := os.read(0, 65536): os.write(1, data * 30)']
print(len(subprocess.run(expand, input=bytes(600_000), stdout=subprocess.PIPE).stdout))
""",
        ["18000000"],
    ),
    "children that signals end": (
        """
import multiprocessing, time
for end in 'terminate', 'kill':
    process = multiprocessing.get_context('fork').Process(target=time.sleep, args=[99])
    process.start(), getattr(process, end)(), process.join()
    print(process.exitcode)
print(sh('while :; do echo y; done | (read a; echo $a)'), end='')
""",
        ["-15", "-9", "y"],
    ),
    "asyncio's subprocesses": (
        """
import asyncio
async def main():
    pipe = subprocess.PIPE
    process = await asyncio.create_subprocess_shell('read a; (echo $a)', stdin=pipe, stdout=pipe)
    print((await process.communicate(b'hello\\n'))[0])
asyncio.run(main())
""",
        [r"b'hello\n'"],
    ),
    "threads": (
        """
def work(name):
    for _ in range(50):
        with open('/tmp/log', 'a') as file:
            file.write(name)
threads = [threading.Thread(target=work, args=name) for name in 'abcd']
[each.start() for each in threads], [each.join() for each in threads]
print(sorted(open('/tmp/log').read()) == sorted('abcd' * 50))
""",
        ["True"],
    ),
    "appends and offsets": (
        """
for path, mode in ('/out/log', 'a'), ('/tmp/log', 'w'):
    with open(path, mode, buffering=1) as log:
        log.write('1 ')
        log.flush()
        subprocess.run('echo 2; (echo 3)', shell=True, stdout=log)
        log.write('4\\n')
    sh(f'echo 5 >> {path}')
    print(*open(path).read().split(), os.path.getsize(path))
""",
        ["1 2 3 4 5 10"] * 2,
    ),
    "one /tmp and one /run/secrets": (
        """
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.makedirs('a/b')
    print(sh('cd a/b && echo x > ../made && test -s /run/secrets/pem && echo ../*'), end='')
    print(os.getcwd() == folder, sorted(os.listdir('a')), open('../../data/fact.txt').read())
    print(error_of(os.rename, 'a/made', '/out/moved'), error_of(open, 'a/made/'))
    os.chdir('/app')
print(os.listdir('/tmp'), os.path.exists('helper.py'))
""",
        ["../b ../made", "True ['b', 'made'] measured", "EXDEV ENOTDIR", "[] True"],
    ),
    "read-only folders": (
        """
for file in '/in/note.txt', '/data/fact.txt', 'helper.py':
    changes = (os.remove,), (os.rename, file + '2'), (os.chmod, 0), (os.truncate, 0), (open, 'a')
    print(*{error_of(call, file, *rest) for call, *rest in changes}, os.access(file, os.W_OK))
print(error_of(os.mkdir, '/in/new'), error_of(os.mkdir, '/in'), error_of(open, '/in/new', 'w'))
print(error_of(open, '/in/new', 'r+'), open('/in/note.txt').read())
""",
        [*["EROFS False"] * 3, "EROFS EEXIST EROFS", "ENOENT from the host"],
    ),
    "a script that the agent wrote": (
        """
with open('/tmp/script', 'w') as file:
    file.write('#!/bin/sh -e\\necho $0 $1\\n')
print(error_of(subprocess.run, ['/tmp/script']))
os.chmod('/tmp/script', 0o700)
subprocess.run(['/tmp/script', 'word'])
with open('/tmp/shell', 'wb', opener=lambda *it: os.open(*it, 0o700)) as file:
    file.write(open('/bin/sh', 'rb').read())
os.system('/tmp/shell -c "echo copied"')
""",
        ["EACCES", "/tmp/script word", "copied"],
    ),
    "locks": (
        """
held = open('/tmp/lock', 'w')
fcntl.lockf(held, fcntl.LOCK_EX)
def take():
    return bool(error_of(fcntl.lockf, open('/tmp/lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB))
print(child(take))
held.close()
print(child(take))
""",
        ["1", "0"],
    ),
    "SQLite in two processes": (
        """
db = sqlite3.connect('/tmp/db', isolation_level=None)
db.execute('create table t as select 4 as n')
insert = "import sqlite3; d = sqlite3.connect('/tmp/db'); d.execute('insert into t values (100)')"
subprocess.run(['python', '-c', insert + '; d.commit()'], check=True)
print(*db.execute('select sum(n) from t').fetchone())
""",
        ["104"],
    ),
    "mapped files": (
        """
with open('/tmp/map', 'w+b') as file:
    file.truncate(5)
    with mmap.mmap(file.fileno(), 0) as shared:
        shared[:] = b'hello'
    print(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)[:], sh('read a < /tmp/map; echo $a'))
""",
        ["b'hello' hello", ""],
    ),
    "a read of a mapped file, and a new file of its name": (
        """
with open('/tmp/map', 'w+b', 0) as file:
    file.write(b'hello')
    shared = mmap.mmap(file.fileno(), 0)
    shared[1:3] = b'EL'
    print(file.seek(1), file.read(), os.pread(file.fileno(), 2, 2))
os.remove('/tmp/map')
print(open('/tmp/map', 'wb', 0).write(b'new'), open('/tmp/map').read())
""",
        ["1 b'ELlo' b'Ll'", "3 new"],
    ),
    "a file that shrinks and grows": (
        """
def shrink_by_opening(path, size):
    open(path, 'w').close()
for shrink, size in (shrink_by_opening, 0), (os.truncate, 0), (os.truncate, 70_000):
    open('/tmp/file', 'wb', 0).write(b'x' * 200_000)
    shrink('/tmp/file', size)
    os.truncate('/tmp/file', 200_000)
    print(open('/tmp/file', 'rb').read().count(b'x'))
""",
        ["0", "0", "70000"],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_gives_the_answer_that_linux_gives(run, name):
    code, lines = PROGRAMS[name]
    result = await run(PRELUDE + code)
    assert (printed(result), result.stderr) == (lines, b"")


def said_of(difference):
    return DIFFERENCES[difference].message.encode()


@pytest.fixture
def under_gramine(run, backend):
    if not backend.startswith("gramine"):
        pytest.skip("Linux can share these")
    return lambda code: run(PRELUDE + code)


async def test_a_used_socket_passes_to_one_child_and_a_second_user_fails_aloud(under_gramine):
    result = await under_gramine("""
ours, theirs = socket.socketpair()
ours.send(b'used')
send = lambda: print(error_of(theirs.send, b'once'))
child(send), child(send), send()
print(ours.recv(99))
""")
    assert result.stdout.split() == [b"None", b"EIO", b"EIO", b"b'once'"]
    assert said_of("shared_socket") in result.stderr
    assert (result.report.outcome, result.exit_code) == ("incomplete", 126)


async def test_a_socket_in_use_at_a_fork_is_not_the_childs_to_use(under_gramine):
    result = await under_gramine("""
import time
ours, theirs = socket.socketpair()
threading.Thread(target=theirs.recv, args=[1], daemon=True).start()
time.sleep(1)
child(lambda: print(error_of(theirs.send, b'x')))
os._exit(0)
""")
    assert result.stdout == b"EIO\n"


async def test_an_offset_that_two_processes_advance_fails_aloud(under_gramine):
    result = await under_gramine("""
note = os.open('/in/note.txt', os.O_RDONLY)
child(lambda: print(os.read(note, 4)))
print(error_of(os.read, note, 4), os.lseek(note, 5, 0), os.read(note, 3))
""")
    assert result.stdout == b"b'from'\nEIO 5 b'the'\n"
    assert said_of("shared_offset") in result.stderr


async def test_a_write_that_a_mapped_copy_would_miss_fails_aloud(under_gramine):
    result = await under_gramine("""
file = os.open('/tmp/map', os.O_RDWR | os.O_CREAT)
os.write(file, b'old')
view = mmap.mmap(file, 0, access=mmap.ACCESS_READ)
print(error_of(os.pwrite, file, b'new', 0), error_of(mmap.mmap, file, 0))
view.close()
print(error_of(os.pwrite, file, b'new', 0))
""")
    assert printed(result) == ["EBUSY EBUSY", "None"]
    assert said_of("mapped_file") in result.stderr


async def test_a_mapped_file_stays_guarded_after_a_rename_and_from_other_processes(under_gramine):
    result = await under_gramine("""
file = os.open('/tmp/map', os.O_RDWR | os.O_CREAT)
os.write(file, b'old')
view = mmap.mmap(file, 0)
os.rename('/tmp/map', '/tmp/moved')
print(error_of(open('/tmp/moved', 'r+b', 0).write, b'new'))
read = f'import os; os.pread({file}, 3, 0)'
print(b'busy' in subprocess.run([sys.executable, '-c', read], pass_fds=[file], stderr=-1).stderr)
""")
    assert printed(result) == ["EBUSY", "True"]


async def test_no_child_gets_memory_that_only_seems_shared(under_gramine):
    result = await under_gramine("""
file = os.open('/tmp/map', os.O_RDWR | os.O_CREAT)
os.write(file, b'a')
print(child(lambda view=mmap.mmap(file, 0, access=mmap.ACCESS_READ): view[0]))
for where in (-1, 1), (file, 0):
    with mmap.mmap(*where):
        print(error_of(os.fork), sh('echo started'), end='')
print(child(lambda: 7))
""")
    assert printed(result) == ["97", "EBUSY started", "EBUSY started", "7"]
    assert said_of("forked_mapping") in result.stderr


@pytest.mark.parametrize(
    ("end", "said", "outcome"),
    [("os._exit(0)", b"new", "exited"), ("signal.raise_signal(15)", b"old", "incomplete")],
)
async def test_a_childs_change_to_a_mapping_is_kept_or_reported(under_gramine, end, said, outcome):
    result = await under_gramine(f"""
file = os.open('/tmp/map', os.O_RDWR | os.O_CREAT)
os.write(file, b'old')
child(lambda: ((view := mmap.mmap(file, 0)).write(b'new'), {end}))
os.listdir('/tmp')
print(os.pread(file, 3, 0).decode(), end='')
""")
    assert (result.stdout, result.report.outcome) == (said, outcome)
    assert (said_of("lost_mapping") in result.stderr) == (outcome == "incomplete")


# A buffer that cannot take the reply ends a connection as a cut does. Gramine reports SIGPWR for a
# child that the host has killed.
LOST_CHILDREN = {
    "cut": "child(lambda: ctypes.CDLL(None).read(r, None, 1))",
    "killed": "os.system('kill -30 $$')",
    "waitid": "os.waitid(os.P_PID, os.fork() or signal.raise_signal(30), os.WEXITED)",
}


@pytest.mark.parametrize("way", LOST_CHILDREN)
async def test_a_lost_child_makes_the_run_incomplete(under_gramine, way):
    result = await under_gramine(
        f"import ctypes\nr, w = os.pipe()\nos.write(w, b'x')\n{LOST_CHILDREN[way]}"
    )
    assert said_of("lost_child") in result.stderr
    assert (result.report.outcome, result.exit_code) == ("incomplete", 126)


async def test_no_descendant_reaches_the_hosts_terminal(under_gramine):
    command = "( (echo $KEY > /dev/tty); true ); true"
    result = await under_gramine(f"sh({command!r}, stdin=subprocess.DEVNULL)")
    assert (printed(result), result.stderr.count(b"/dev/tty: Permission denied")) == ([], 1)


@pytest.mark.parametrize("call", ["os.pipe", "os.open, '/out/f', os.O_CREAT"])
async def test_an_agent_that_uses_up_the_supervisors_descriptors_goes_on(under_gramine, call):
    result = await under_gramine(f"""
while not (error := error_of({call})):
    continue
os.closerange(3, 4096)
print(error, sh('echo on'), end='')
""")
    assert printed(result) == ["EMFILE on"]
    assert said_of("descriptors") in result.stderr


async def test_no_folder_of_gramines_takes_a_fifo(under_gramine):
    result = await under_gramine(
        "print({error_of(os.mkfifo, x) for x in ('/dev/f', 'f', '/in/f')})"
    )
    assert printed(result) == ["{'EROFS'}"]


async def test_a_write_that_evades_the_shim_fails(under_gramine):
    result = await under_gramine("""
import ctypes
code = mmap.mmap(-1, 8, mmap.MAP_PRIVATE, 7)
code[:] = bytes.fromhex('b801000000 0f05 c3')  # mov $SYS_write, %eax; syscall; ret
write = ctypes.CFUNCTYPE(ctypes.c_long)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
for descriptor in os.pipe()[1], os.open('/tmp/file', os.O_WRONLY | os.O_CREAT):
    print(errno.errorcode.get(-write(descriptor, b'x', 1)))
""")
    assert printed(result) == ["EPIPE", "EBADF"]


async def test_a_program_that_would_evade_the_shim_is_not_started(under_gramine):
    result = await under_gramine("""
with open('/tmp/static', 'wb', opener=lambda *it: os.open(*it, 0o700)) as file:
    file.write(open('/gramine/shim', 'rb').read())
print(error_of(os.execv, '/tmp/static', ['static']))
""")
    assert printed(result) == ["EPERM"]
    assert b"statically linked" in result.stderr
