"""What Gramine lacks and the shim supplies. `sim` shows that each answer is Linux's."""

import errno

import pytest

from enclave.guest.shim.differences import DIFFERENCES
from tests.enclave.run.test_conformance import backend, bundle, echo_port, owner, printed, run
from tests.enclave.run.test_sharing import PRELUDE, under_gramine

__all__ = ["backend", "bundle", "echo_port", "owner", "run", "under_gramine"]
pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.slow]

PROGRAMS = {
    "renaming folders": (
        """
for top in '/tmp', '/out':
    os.makedirs(f'{top}/a/b'), os.makedirs(f'{top}/full/x'), os.mkdir(f'{top}/empty')
    file = open(f'{top}/a/b/f', 'w')
    os.chmod(f'{top}/a/b', 0o500), os.chdir(f'{top}/a')
    print(*(error_of(os.rename, f'{top}/a', f'{top}/{to}') for to in ('full', 'a/b/c', 'empty')))
    print('kept', file=file, flush=True)
    print(os.getcwd()[4:], open('b/f').read().strip(), oct(os.stat('b').st_mode))
    print(sorted(os.listdir(top)))
    os.chmod('b', 0o700)
""",
        ["ENOTEMPTY EINVAL None", "/empty kept 0o40500", "['empty', 'full']"] * 2,
    ),
    "links": (
        """
os.chdir('/tmp'), os.makedirs('d/e'), open('d/f', 'w').write('text')
os.symlink('d/e', 'soft'), os.link('d/f', 'hard'), os.symlink('loop', 'loop')
print(open('soft/../f').read(), os.readlink('soft'), os.path.realpath('soft'))
print(os.path.samefile('hard', 'd/f'), os.stat('hard').st_nlink)
print(error_of(open, 'loop'), error_of(os.link, 'hard', '/out/x'))
os.remove('d/f'), os.symlink('/out/new', 'dangling'), open('dangling', 'w').write('through')
print(sh('read a < hard; read b < /out/new; echo $a $b'), end='')
print(error_of(os.open, 'dangling', os.O_NOFOLLOW), error_of(os.symlink, 'x', '/data/x'))
""",
        ["text d/e /tmp/d/e", "True 2", "ELOOP EXDEV", "text through", "ELOOP EROFS"],
    ),
    "links to measured files": (
        """
os.symlink(os.__file__, '/tmp/source'), os.symlink('/data', '/tmp/data')
print(open('/tmp/source').read() == open(os.__file__).read(), os.listdir('/tmp/data'))
print(os.path.islink('/tmp/data'), os.path.isdir('/tmp/data'), error_of(open, '/tmp/data/x', 'w'))
os.symlink('/bin/sh', '/tmp/shell'), os.chdir('/tmp/data')
subprocess.run(['/tmp/shell', '-c', 'read a < /tmp/data/fact.txt; echo $a; pwd -P'])
""",
        ["True ['fact.txt']", "True True EROFS", "measured", "/data"],
    ),
    "times": (
        """
import shutil, time, zipfile
for path in '/tmp/f', '/out/f':
    shutil.copy2('/data/fact.txt', path)
    copied = os.path.getmtime(path)
    os.utime(path, ns=(1, 1_234_567_890_123_456_789))
    set_ = os.stat(path).st_mtime_ns
    open(path, 'a', buffering=1).write('\\n')
    print(copied, set_, abs(os.path.getmtime(path) - time.time()) < 60)
zipfile.ZipFile('/tmp/z', 'w').write('/in/note.txt')
""",
        ["946684800.0 1234567890123456789 True"] * 2,
    ),
    "flock": (
        """
import time
for path in '/tmp/lock', '/out/lock', '/data/fact.txt':
    mode = 'r' if path.startswith('/data') else 'w'
    held, other = open(path, mode), open(path, mode)
    fcntl.flock(held, fcntl.LOCK_SH), fcntl.flock(other, fcntl.LOCK_SH)
    print(error_of(fcntl.flock, other, fcntl.LOCK_EX | fcntl.LOCK_NB), end=' ')
    threading.Timer(0.1, held.close).start()
    print(fcntl.flock(other, fcntl.LOCK_EX), held.closed)
if not (pid := os.fork()):
    fcntl.flock(held := open('/tmp/lock'), fcntl.LOCK_EX), os.mkdir('/tmp/taken'), time.sleep(99)
while not os.path.exists('/tmp/taken'):
    time.sleep(0.01)
take = lambda: error_of(fcntl.flock, open('/tmp/lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)
print(take(), os.kill(pid, 9), os.wait()[1], take())
""",
        [*["EAGAIN None True"] * 3, "EAGAIN None 9 None"],
    ),
    "ranges and a deadlock": (
        """
import struct, time
file = open('/out/f', 'w+')
fcntl.lockf(file, fcntl.LOCK_EX, 10), fcntl.lockf(file, fcntl.LOCK_UN, 2, 4)
if not (pid := os.fork()):
    print(*(error_of(fcntl.lockf, file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, n) for n in (3, 4, 6)))
    found = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack('hhqqi', fcntl.F_RDLCK, 0, 7, 1, 0))
    *lock, holder = struct.unpack('hhqqi', found)
    print(*lock, holder == os.getppid()), os.mkdir('/tmp/waits')
    os._exit(error_of(fcntl.lockf, file, fcntl.LOCK_EX, 1, 0) == 'EDEADLOCK')
while not os.path.exists('/tmp/waits'):
    time.sleep(0.01)
mine = error_of(fcntl.lockf, file, fcntl.LOCK_EX, 1, 4) == 'EDEADLOCK'
file.close()
print(mine + os.waitstatus_to_exitcode(os.wait()[1]))
""",
        ["EAGAIN None EAGAIN", "1 0 6 4 True", "1"],
    ),
    "SQLite's WAL in three processes": (
        """
WORK = '''
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=99, isolation_level=None)
db.execute('pragma wal_autocheckpoint = 40')
for _ in range(100):
    db.execute('begin immediate')
    (n,) = db.execute('select count(*) from t').fetchone()
    db.execute('insert into t values (?, randomblob(3000))', [n])
    db.execute('commit')
'''
for path in '/tmp/db', '/out/db':
    db = sqlite3.connect(path, timeout=99, isolation_level=None)
    db.executescript('pragma journal_mode = wal; create table t (n primary key, filling)')
    writers = [subprocess.Popen(['python', '-c', WORK, path]) for _ in range(2)]
    while None in [each.poll() for each in writers]:
        rows, last = db.execute('select count(filling), coalesce(max(n), -1) from t').fetchone()
        assert rows == last + 1
    print(*db.execute('select count(*) from t').fetchone(), *db.execute('pragma integrity_check'))
""",
        ["200 ('ok',)"] * 2,
    ),
    "multiprocessing's locks and shared memory": (
        """
import multiprocessing
from multiprocessing.shared_memory import SharedMemory
context = multiprocessing.get_context('fork')
total, barrier = context.Value('i'), context.Barrier(2)
queue, event = context.Queue(), context.Event()
memory = SharedMemory(create=True, size=100_000)
def work(number):
    barrier.wait(), event.wait()
    for _ in range(200):
        with total.get_lock():
            total.value += 1
    memory.buf[70_000 + number] = 7
    queue.put(bytes(500_000))
workers = [context.Process(target=work, args=[number]) for number in range(2)]
[each.start() for each in workers], event.set()
print([len(queue.get()) for _ in workers], [each.join() for each in workers], total.value)
print(bytes(memory.buf[70_000:70_003]), memory.close(), memory.unlink())
two = context.BoundedSemaphore(2)
print([two.acquire(timeout=0.01) for _ in range(3)], two.release(), two.get_value())
""",
        [
            "[500000, 500000] [None, None] 400",
            r"b'\x07\x07\x00' None None",
            "[True, True, False] None 1",
        ],
    ),
    "pools and a manager": (
        """
open('/tmp/pools.py', 'w').write('''
import multiprocessing.pool
from concurrent.futures import ProcessPoolExecutor
if __name__ == '__main__':
    for method in 'fork', 'spawn':
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(abs, [-1, -2, -3]))
    with ProcessPoolExecutor(1, multiprocessing.get_context('forkserver')) as pool:
        print(list(pool.map(abs, [-1, -2, -3])))
    with multiprocessing.pool.ThreadPool(2) as pool, multiprocessing.Manager() as manager:
        print(manager.list(pool.map(abs, [-1, -2, -3])))
''')
subprocess.run(['python', '/tmp/pools.py'])
""",
        ["[1, 2, 3]"] * 4,
    ),
    "a FIFO": (
        """
os.mkfifo('/tmp/fifo')
print(error_of(os.open, '/tmp/fifo', os.O_WRONLY | os.O_NONBLOCK))
for word in 'one', 'two':
    with subprocess.Popen(f'echo {word} > /tmp/fifo', shell=True):
        print(open('/tmp/fifo').read(), end='')
""",
        ["ENXIO", "one", "two"],
    ),
    "a socket pair with several writers": (
        """
ours, theirs = socket.socketpair()
with subprocess.Popen('read a; (echo $a); echo b', shell=True, stdin=theirs, stdout=theirs):
    ours.sendall(b'a\\n'), ours.shutdown(socket.SHUT_WR), theirs.close()
print(ours.recv(1, socket.MSG_PEEK), ours.recv(9, socket.MSG_WAITALL), ours.recv(9))
""",
        [r"b'a' b'a\nb\n' b''"],
    ),
    "edges of a pipe": (
        """
r, w = os.pipe2(os.O_NONBLOCK)
edges = select.epoll()
edges.register(r, select.EPOLLIN | select.EPOLLET)
for _ in range(3):
    os.write(w, b'x')
    print(len(edges.poll(30)), os.read(r, 9), error_of(os.read, r, 9), edges.poll(0))
file = open('/tmp/file', 'w+')
print(select.select([file], [file], [], 30)[:2] == ([file], [file]))
""",
        [*["1 b'x' EAGAIN []"] * 3, "True"],
    ),
    "a pseudo-terminal": (
        """
import pty, termios, tty
def until(fd, end, text=b''):
    return text if text.endswith(end) else until(fd, end, text + os.read(fd, 99))
pid, master = pty.fork()
if not pid:
    os.execv('/bin/sh', ['sh', '-c', 'test -t 0 && echo name; read a; echo "<$a>"; read b'])
print(until(master, b'\\n'))
os.write(master, b'ax\\x7fb\\r')
print(until(master, b'>\\r\\n'))
os.write(master, b'\\x03')
print(os.wait()[1] & 0x7f)
master, other = os.openpty()
tty.setraw(other), termios.tcsetwinsize(master, (24, 80)), os.write(master, b'\\r')
print(os.read(other, 9), termios.tcgetwinsize(other), os.ttyname(other)[:9])
os.close(other)
print(error_of(os.read, master, 1))
""",
        [r"b'name\r\n'", r"b'ax\x08 \x08b\r\n<ab>\r\n'", "2", r"b'\r' (24, 80) /dev/pts/", "EIO"],
    ),
    "calls that Gramine lacks": (
        """
import resource
file = os.open('/tmp', os.O_TMPFILE | os.O_RDWR)
print(os.pwritev(file, [b'a', b'bc'], 2**33), os.fstat(file).st_size, os.pread(file, 9, 2**33 - 1))
r, w = os.pipe()
print(os.sendfile(w, file, 2**33, 2), os.read(r, 9), os.getresuid() == (os.getuid(),) * 3)
print(resource.getrusage(resource.RUSAGE_SELF).ru_utime >= 0, os.times().elapsed > 0)
""",
        [r"3 8589934595 b'\x00abc'", "2 b'ab' True", "True True"],
    ),
    "a fork with much address space reserved": (
        """
import ctypes
libc, size = ctypes.CDLL(None), 600 << 20
libc.mmap.restype = ctypes.c_void_p
start = libc.mmap(None, ctypes.c_long(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, None)
def page(offset):
    libc.mprotect(ctypes.c_void_p(start + offset), 4096, mmap.PROT_READ | mmap.PROT_WRITE)
    return ctypes.c_ubyte.from_address(start + offset)
page(size // 2).value = 7
print(child(lambda: page(size // 2).value + page(0).value), page(size // 2).value, page(0).value)
""",
        ["7 7 0"],
    ),
    "many threads in a child with no environment": (
        """
THREADS = '''
import threading
all_there = threading.Barrier(30, timeout=99)
threads = [threading.Thread(target=lambda: (bytes(9999), all_there.wait())) for _ in range(30)]
[each.start() for each in threads], [each.join() for each in threads]
print(len(bytes(400 << 20)) >> 20)
'''
subprocess.run([sys.executable, '-c', THREADS], env={})
""",
        ["400"],
    ),
    "a connection in progress is no error": (
        """
server = socket.create_server(('127.0.0.1', 0))
client = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
print(errno.errorcode[client.connect_ex(server.getsockname())])
accepted = server.accept()[0]
print(client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), client.send(b'x'), accepted.recv(1))
print(client.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT))
outward = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
print(errno.errorcode[outward.connect_ex(('echo.example', 7))])
print(*(outward.getsockopt(socket.SOL_SOCKET, n) for n in (socket.SO_ERROR, socket.SO_RCVLOWAT)))
""",
        ["EINPROGRESS", "0 1 b'x'", "1", "EINPROGRESS", "0 1"],
    ),
    "a pipe that another process has emptied is not readable": (
        """
import select, socket
for reader, writer in os.pipe(), [end.detach() for end in socket.socketpair()]:
    poll, epoll = select.poll(), select.epoll()
    poll.register(reader, select.POLLIN), epoll.register(reader, select.POLLIN)
    by_select = lambda: select.select([reader], [], [], 0)[0]
    for wait in lambda: poll.poll(0), lambda: epoll.poll(0), by_select:
        if not os.fork():
            os.write(writer, b'1'), os.read(reader, 1), os._exit(0)
        os.wait()
        print(len(wait()), os.write(writer, b'2'), len(wait()), os.read(reader, 9))
""",
        ["0 1 1 b'2'"] * 6,
    ),
    "native code reads any measured file": (
        "print(sh(f'read a < {os.__file__}; echo $a') == open(os.__file__).readline())",
        ["True"],
    ),
}

# What cannot work, by its name in `differences.py`.
REFUSED = {
    "host_link": "os.symlink, 'a', '/out/b'",
    "passed_descriptor": "socket.send_fds, socket.socketpair()[0], [b'x'], [0]",
    "unix_datagram": "socket.socketpair, socket.AF_UNIX, socket.SOCK_DGRAM",
    "inotify": "native, 'inotify_init'",
    "kernel_ipc": "native, 'semget', 0, 1, 0",
    "event_descriptors": "native, 'timerfd_create', 1, 0",
}
NATIVE = """
import ctypes
def native(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)
"""


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_gives_the_answer_that_linux_gives(run, name):
    code, lines = PROGRAMS[name]
    result = await run(PRELUDE + code)
    assert (printed(result), result.stderr) == (lines, b"")


async def test_what_cannot_work_fails_at_once_and_names_gramine_and_a_remedy(under_gramine):
    calls = "\n".join(f"print(error_of({call}), error_of({call}))" for call in REFUSED.values())
    result = await under_gramine(NATIVE + calls)
    expected = [DIFFERENCES[name] for name in REFUSED]
    assert printed(result) == ["{0} {0}".format(errno.errorcode[each.error]) for each in expected]
    assert result.stderr.decode().splitlines() == [f"enclave: {each.message}" for each in expected]


async def test_a_full_enclave_is_a_full_disk_and_the_run_goes_on(under_gramine):
    result = await under_gramine("""
file, piece = os.open('/tmp/hog', os.O_WRONLY | os.O_CREAT), bytes(2**20)
while not (error := error_of(os.write, file, piece)):
    continue
os.close(file), os.remove('/tmp/hog')
print(error, open('/tmp/small', 'wb', 0).write(piece))
""")
    assert printed(result) == ["ENOSPC 1048576"]
    assert DIFFERENCES["full"].message in result.stderr.decode()


async def test_a_folder_of_the_hosts_that_cannot_be_renamed_is_left_as_it_was(
    under_gramine, tmp_path
):
    for name in "a/one", "a/z/two", "elsewhere/three":
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text(name)
    (tmp_path / "out/a/z/link").symlink_to("../../elsewhere")  # Gramine takes it for a folder
    before = sorted((tmp_path / "out").rglob("*"))
    result = await under_gramine("print(bool(error_of(os.rename, '/out/a', '/out/b')))")
    assert (printed(result), sorted((tmp_path / "out").rglob("*"))) == (["True"], before)
