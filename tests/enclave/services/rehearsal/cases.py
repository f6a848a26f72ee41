"""Small agents that meet Gramine's differences, and some that only come close.

Each prints the errno with which its last statement failed, as a program that swallows it might.
"""

import subprocess
import textwrap
import zipfile
from typing import NamedTuple

from tests.agents import write_agent

AGENT = """
import ctypes, errno, fcntl, mmap, os, signal, socket, subprocess, sys, threading, time

def in_child(work):
    if (child := os.fork()) == 0:
        work()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def mapped(path="/tmp/file", **options):
    file = open(path, "w+b", buffering=0)
    file.truncate(8192)
    return file, mmap.mmap(file.fileno(), 4096, **options)

if __name__ == "__main__":
    try:
        exec(sys.argv.pop(1))
    except OSError as error:
        print(errno.errorcode[error.errno])
    except MemoryError:
        print("MemoryError")
"""

_PACKAGE = """
import ctypes, os
native = ctypes.CDLL(os.path.dirname(__file__) + "/libnative.so", use_errno=True)

def call(name, *arguments):
    if getattr(native, name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)

def publish(path):
    os.symlink("latest", path)
"""

_LIBRARY = r"""
#include <errno.h>
#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/shm.h>
#include <sys/timerfd.h>
#include <unistd.h>
int watch(void) { return inotify_init1(0); }
int segment(void) { return shmget(IPC_PRIVATE, 4096, 0600); }
int timer(void) { return timerfd_create(CLOCK_MONOTONIC, 0); }
int hard_link(char *old, char *new) { return link(old, new); }
int raw_create(char *path) {
    long result = 2, flags = O_CREAT | O_WRONLY;
    __asm__ volatile("syscall" : "+a"(result) : "D"(path), "S"(flags), "d"(0600) : "rcx", "r11");
    errno = -result;
    return result;
}
int raw_address(int number, int socket, char *address) {
    long result = number;
    __asm__ volatile("syscall" : "+a"(result) : "D"(socket), "S"(address), "d"(16) : "rcx", "r11");
    errno = -result;
    return result;
}
"""
_STATIC = 'void _start(void) { __asm__("mov $231, %eax; xor %edi, %edi; syscall"); }'
_WATCHER = "#include <sys/inotify.h>\nint main(void) { return inotify_init() < 0 ? 7 : 0; }"


def _compile(source, output, *options):
    command = ["cc", *options, "-o", output, "-x", "c", "-"]
    subprocess.run(command, input=source.encode(), check=True)
    return output


def write_sample(folder, backend="gramine-sgx", limits=None):
    """An agent that runs its argument, with a package that has a C library, and two programs."""
    for each in (folder, folder.parent / "out"):
        each.mkdir()
    library = _compile(_LIBRARY, folder.parent / "libnative.so", "-shared", "-fPIC")
    info = "helper-1.dist-info"
    members = {
        "helper/__init__.py": _PACKAGE,
        "helper/libnative.so": library.read_bytes(),
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: helper\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in members)
    with zipfile.ZipFile(wheel := folder.parent / "helper-1-py3-none-any.whl", "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    _compile(_STATIC, folder / "static", "-static", "-nostdlib")
    _compile(_WATCHER, folder / "watcher")
    return write_agent(
        folder,
        AGENT,
        agent={"backend": backend} if backend else {},
        files_in_folder={"requirements.txt": f"{wheel}\n", "data.txt": "0123456789" * 10},
        files=[{"path": "/out", "mode": "write"}],
        limits=limits or {},
    )


LIMITS = {"enclave_size": "256MiB", "enclave_threads": 24, "open_files": 400, "memory": "2GiB"}


class Case(NamedTuple):
    row: str  # the difference that it meets, if any
    printed: str
    code: str
    outcome: str = "exited"

    @property
    def source(self):
        return textwrap.dedent(self.code)


_USED_PAIR = "a, b = socket.socketpair(); a.send(b'1'); b.recv(1)\n"
_DATA = "fd = os.open('/app/data.txt', os.O_RDONLY)\n"
_UDP = """
def send_two(own, address):
    '''With sendmmsg: an empty datagram for the resolver, and one for `address`.'''
    places = [ctypes.create_string_buffer(packed(own, *at)) for at in (resolver, address)]
    messages = b''.join(struct.pack('QI52x', ctypes.addressof(at), len(at) - 1) for at in places)
    if ctypes.CDLL(None, use_errno=True).sendmmsg(own.fileno(), messages, 2, 0) < 0:
        raise OSError(ctypes.get_errno(), '')

def packed(own, host, port):
    form = '!H4s8x' if own.family == socket.AF_INET else '!H4x16s4x'
    return bytes([own.family, 0]) + struct.pack(form, port, socket.inet_pton(own.family, host))

import struct
errors = []
away = [(host, 53) for host in ('127.0.0.1', '::ffff:127.0.0.1', '::1')]
for to in *away, ('127.0.0.2', 8125), ('::ffff:127.0.0.2', 8125):
    own = socket.socket(family := 10 if ':' in to[0] else 2, socket.SOCK_DGRAM)
    resolver = ('127.0.0.2' if family == 2 else '::ffff:127.0.0.2', 53)
    own.sendto(b'1', resolver)
    calls = (own.sendto, b'1'), (own.sendmsg, [b'1'], [], 0), (send_two, own), (own.connect,)
    for call, *arguments in calls:
        try:
            call(*arguments, to)
        except OSError as error:
            errors.append(errno.errorcode[error.errno])
    own.connect(resolver), own.send(b'1')
print(*errors)
"""
_RAW_SOCKET = """
import helper
own, address = socket.socket(), bytes([2, 0, 31, 64, 127, 0, 0, 1]) + bytes(8)
helper.call('raw_address', {}, own.fileno(), address)
"""
_POOL = """
import multiprocessing
with multiprocessing.get_context({!r}).Pool(1) as pool:
    print(pool.map(abs, [-1]))
"""

REFUSED = {
    "symlink": Case("host_link", "EPERM", "os.symlink('a', '/out/b')"),
    "fifo": Case("host_link", "EPERM", "os.chdir('/out'); os.mkfifo('fifo')"),
    "link by way of a link": Case(
        "host_link", "EPERM", "os.symlink('/out', '/tmp/way'); os.symlink('a', '/tmp/way/b')"
    ),
    "link in a package": Case("host_link", "EPERM", "import helper; helper.publish('/out/b')"),
    "link in a C library": Case(
        "host_link",
        "EPERM",
        "import helper; open('/out/a', 'w'); helper.call('hard_link', b'/out/a', b'/out/b')",
    ),
    "socket after a child": Case(
        "shared_socket",
        "EIO",
        _USED_PAIR + "in_child(lambda: a.send(b'2')); a.send(b'3')",
        "incomplete",
    ),
    "offset after a child": Case(
        "shared_offset",
        "EIO",
        _DATA + "in_child(lambda: os.read(fd, 1)); os.read(fd, 1)",
        "incomplete",
    ),
    "descriptor": Case(
        "passed_descriptor",
        "ENOTSUP",
        "a, b = socket.socketpair(); socket.send_fds(a, [b'1'], [0])",
    ),
    "datagrams": Case(
        "unix_datagram", "EPROTONOSUPPORT", "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"
    ),
    "write to what is mapped": Case("mapped_file", "EBUSY", "f, m = mapped(); f.write(b'1')"),
    "shorten what is mapped": Case("mapped_file", "EBUSY", "f, m = mapped(); f.truncate(1)"),
    "map again": Case("mapped_file", "EBUSY", "f, m = mapped(); mmap.mmap(f.fileno(), 0)"),
    "read what another maps": Case(
        "mapped_file",
        "2",
        "f, m = mapped(); print(subprocess.call('read x </tmp/file || exit 2', shell=True))",
    ),
    "killed with a mapping": Case(
        "lost_mapping",
        "-15",
        "print(in_child(lambda: (mapped(), os.kill(os.getpid(), 15), time.sleep(9))))\n"
        "os.listdir('/tmp')",
        "incomplete",
    ),
    "fork with a mapping": Case("forked_mapping", "EBUSY", "m = mmap.mmap(-1, 1); os.fork()"),
    "static program": Case("static_program", "EPERM", "subprocess.run('/app/static')"),
    "static program by a shell": Case(
        "static_program", "126", "print(subprocess.call('./static 2>/dev/null', shell=True))"
    ),
    "pipes of two processes": Case(
        "descriptors",
        "EMFILE",
        """
        def fill():
            try:
                [os.pipe() for _ in range(120)]
            except OSError as error:
                print(errno.errorcode[error.errno])
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.read(reader, 1), fill(), os._exit(0)
        fill(), os.write(writer, b'1'), os.wait()
        """,
    ),
    "full": Case(
        "full",
        "ENOSPC",
        "f = open('/tmp/big', 'wb', buffering=0)\nfor _ in range(240): f.write(bytes(2**20))",
    ),
    "inotify in a C library": Case("inotify", "ENOSYS", "import helper; helper.call('watch')"),
    "inotify in a program": Case("inotify", "7", "print(subprocess.call('/app/watcher'))"),
    "System V": Case("kernel_ipc", "ENOSYS", "import helper; helper.call('segment')"),
    "timerfd in a thread": Case(
        "event_descriptors",
        "ENOSYS",
        "import helper, concurrent.futures as f\n"
        "f.ThreadPoolExecutor().submit(helper.call, 'timer').result()",
    ),
    "mremap": Case("optional_calls", "ENOSYS", "mmap.mmap(-1, 1, mmap.MAP_PRIVATE).resize(9999)"),
    "interfaces": Case("interfaces", "EAFNOSUPPORT", "socket.if_nameindex()"),
    "profiler's timer": Case("processor_time", "ENOSYS", "signal.setitimer(signal.ITIMER_PROF, 0)"),
    "thread's clock": Case(
        "processor_time",
        "EINVAL",
        "time.clock_gettime(time.pthread_getcpuclockid(threading.get_ident()))",
    ),
    "reservation": Case("enclave_size", "ENOMEM", "mmap.mmap(-1, 2**30, mmap.MAP_PRIVATE, 0)"),
    "memory": Case("enclave_size", "MemoryError", "bytearray(240 << 20)"),
    "raw call": Case("raw_calls", "EACCES", "import helper; helper.call('raw_create', b'/tmp/a')"),
    "raw bind": Case("raw_sockets", "EPERM", _RAW_SOCKET.format(49)),
    "raw connect": Case("raw_sockets", "EPERM", _RAW_SOCKET.format(42)),
    "udp": Case("udp", "ENETUNREACH " * 19 + "ENETUNREACH", _UDP),
    "open files": Case("descriptor_limit", "EMFILE", "[socket.socket() for _ in range(390)]"),
}

WITH_EDMM = Case(
    "inherited_mapping",
    "0 -11 -11\n0 -11 -11",
    """
    for view in mmap.mmap(-1, 1), mapped()[1]:
        print(*map(in_child, (os.getpid, lambda: view[0], lambda: view.write(b'1'))))
    """,
)

MET = {
    "times": Case("host_times", "", "open('/out/a', 'w'); os.utime('/out/a', (1, 1))"),
    "lock": Case("host_locks", "", "fcntl.flock(open('/out/a', 'w'), fcntl.LOCK_EX)"),
    "rename": Case("host_rename", "", "os.mkdir('/out/a'); os.rename('/out/a', '/out/b')"),
    "forkserver": Case("forkserver", "[1]", _POOL.format("forkserver")),
    "terminal": Case("terminal", "", "os.openpty()"),
    "process time": Case("processor_time", "", "time.process_time()"),
}

OVER_A_LIMIT = {
    "threads": Case(
        "",
        "",
        "[threading.Thread(target=time.sleep, args=[60]).start() for _ in range(22)]",
        "processes-limit",
    ),
    "children": Case("", "", "[os.fork() for _ in range(3)]; time.sleep(60)", "memory-limit"),
}

ALIKE = {
    "child's environment": Case(
        "", "1 2", "subprocess.run('echo $MALLOC_ARENA_MAX $A', shell=True, env={'A': '2'})"
    ),
    "links in /tmp": Case("", "", "os.symlink('/out/a', '/tmp/b'); os.mkfifo('/tmp/fifo')"),
    "new socket pair": Case(
        "", "", "a, b = socket.socketpair(); in_child(lambda: a.send(b'2')); a.send(b'3')"
    ),
    "socket that a child ignores": Case("", "", _USED_PAIR + "os.system(':'); a.send(b'3')"),
    "seek first": Case(
        "", "", _DATA + "in_child(lambda: os.read(fd, 1)); os.lseek(fd, 0, 0); os.read(fd, 1)"
    ),
    "open again": Case(
        "", "", _DATA + "in_child(lambda: open('/app/data.txt').read()); os.read(fd, 1)"
    ),
    "write beside a mapping": Case(
        "",
        "",
        "f, m = mapped(); f.read(1); os.pwrite(f.fileno(), b'1', 4096); m.close(); f.write(b'1')",
    ),
    "program beside a mapping": Case(
        "", "0 0", "f, m = mapped(); print(os.system(':'), subprocess.call(':', shell=True))"
    ),
    "pool": Case("", "[1]", _POOL.format("fork")),
    "shared value": Case(
        "",
        "7",
        "import multiprocessing; v = multiprocessing.Value('i')\n"
        "in_child(lambda: setattr(v, 'value', 7)); print(v.value)",
    ),
    "SQLite with WAL": Case(
        "",
        "(1,)",
        """
        import sqlite3
        def connect(): return sqlite3.connect('/tmp/db', isolation_level=None)
        one, other = connect(), connect()
        one.executescript('pragma journal_mode=wal; create table t(a); insert into t values (1)')
        print(other.execute('select * from t').fetchone())
        """,
    ),
    "asyncio's child": Case(
        "",
        "b'1\\n'",
        """
        import asyncio
        async def main():
            child = await asyncio.create_subprocess_shell('read x; echo $x', stdin=-1, stdout=-1)
            print((await child.communicate(b'1\\n'))[0])
        asyncio.run(main())
        """,
    ),
    "within the enclave": Case(
        "",
        "",
        "[threading.Thread(target=time.sleep, args=[0.3]).start() for _ in range(12)]\n"
        "bytearray(100 << 20); open('/tmp/big', 'wb').write(bytes(100 << 20))",
    ),
}

CASES = REFUSED | MET | OVER_A_LIMIT | ALIKE
