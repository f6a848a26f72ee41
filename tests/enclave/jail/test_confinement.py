import errno
import os
import pty
import signal
import socket
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from enclave.jail import landlock
from enclave.jail.bubblewrap import find_bubblewrap
from enclave.jail.root import is_host_root
from enclave.jail.spec import JailSpec, Listen, Mount
from tests.enclave.jail.harness import MIB, SYSTEM, python, run, shell
from tests.support import REPOSITORY


def test_the_program_is_nobody_special(jailed):
    said = jailed(
        python("""
        status = dict(line.split(":\\t") for line in open("/proc/self/status").read().splitlines())
        say({
            "ids": [os.getuid(), os.getgid()],
            "host": os.uname().nodename,
            "capabilities": [int(v, 16) for k, v in status.items() if k.startswith("Cap")],
            "locks": [status["NoNewPrivs"], status["Seccomp"]],
            "processes": sorted(name for name in os.listdir("/proc") if name.isdigit()),
            "namespaces": [os.readlink(f"/proc/self/ns/{n}") for n in
                           ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")],
        })
        """)
    ).said
    ours = {os.readlink(path) for path in Path("/proc/self/ns").iterdir()}
    assert not ours & set(said.pop("namespaces"))
    assert said == {
        "ids": [1000, 1000],
        "host": "enclave",
        "capabilities": [0] * 5,
        "locks": ["1", "2"],
        "processes": ["1", "2"],
    }


async def test_nothing_is_inherited(monkeypatch):
    monkeypatch.setenv("LEAK", "1")
    ignored = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    umask = os.umask(0)
    try:
        with open(__file__) as leak:
            os.set_inheritable(leak.fileno(), True)
            environment = await run(JailSpec(["/usr/bin/env"], {"A": "é =\n"}, mounts=SYSTEM))
            rest = await run(shell("ls /proc/$$/fd; umask; exec grep 'Sig[BI]' /proc/self/status"))
    finally:
        os.umask(umask)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        signal.signal(signal.SIGHUP, ignored)
    assert environment.output == "A=é =\n\n"
    assert rest.output.split() == ["0", "1", "2", "0022", "SigBlk:", "0" * 16, "SigIgn:", "0" * 16]


@pytest.mark.parametrize("options", [(), ("no-landlock",)])
def test_only_scratch_and_write_folders_take_writes(runners, user, options, folder):
    for name in ("in", "out"):
        (folder / name).mkdir()
        (folder / name).chmod(0o755 if user == "root" else 0o777)
    spec = python(
        f"""
        folders = ["/", "/usr", "/dev", "/run", "/in", "/out", "/tmp", "/dev/shm", "/run/secrets"]
        say([
            sorted(os.listdir("/")),
            [each for each in folders if outcome(open, each + "/new", "w") == "ok"],
            outcome(open, "/etc/hosts", "w"),
            outcome(os.stat, {str(folder)!r}),
            os.listdir("/tmp"),
            [os.statvfs(each).f_blocks * 4096 for each in folders[-3:]],
        ])
        """,
        mounts=[Mount(folder / "in", "/in"), Mount(folder / "out", "/out", writable=True)],
        files={"/etc/hosts": b""},
    )
    root, writable, hosts, unlisted, temporary, sizes = runners(user, *options)(spec).said
    assert " ".join(root) == ".init bin dev etc in lib lib64 main.py out proc run tmp usr"
    assert writable == ["/out", "/tmp", "/dev/shm", "/run/secrets"]
    assert (hosts, unlisted, temporary) == ("EROFS", "ENOENT", ["new"])
    assert (folder / "out/new").exists()
    if find_bubblewrap().sizes_tmpfs:
        assert sizes == [1024 * MIB, 256 * MIB, 16 * MIB]


def test_the_hosts_settings_and_devices_are_not_the_programs(jailed, user):
    settings, devices, private, null = jailed(
        python("""
        def read_only(where): return bool(os.statvfs(where).f_flag & os.ST_RDONLY)
        def owned(where): return os.stat(where).st_uid == os.getuid()
        devices = [0, *(f"/dev/{name}" for name in "null zero full random urandom tty".split())]
        files = [f"/proc/{name}" for name in os.listdir("/proc") if os.path.isfile(f"/proc/{name}")]
        say([
            read_only("/proc/sys/kernel") and read_only("/proc/cpuinfo"),
            [each for each in devices if owned(each) and not read_only(each)],
            [each for each in files if owned(each) and not os.stat(each).st_mode & 4],
            open("/dev/null", "w").write("x"),
        ])
        """)
    ).said
    assert (settings, devices, private, null) == (True, [], [], 1)


def test_nothing_in_proc_that_only_root_may_read_can_be_read(jailed):
    code = """
        found = []
        for folder, folders, files in os.walk("/proc"):
            folders[:] = [name for name in folders if not name.isdigit() and name != "net"]
            for path in (f"{folder}/{name}" for name in folders + files):
                about = os.lstat(path)
                if about.st_uid == os.getuid() and about.st_mode & 0o404 == 0o400:
                    found.append(path)
        say(found)
        """
    assert jailed(python(code)).said == []


def test_nothing_set_id_and_no_device_is_left_in_a_write_folder(jailed, folder):
    spec = python(
        """
        import stat
        file = os.open("plain", os.O_CREAT | os.O_WRONLY)
        say([
            outcome(os.chmod, "plain", 0o755),
            outcome(os.mkfifo, "fifo"),
            outcome(os.chmod, "plain", 0o4755),
            outcome(os.fchmod, file, 0o2755),
            outcome(os.open, "created", os.O_CREAT, 0o4755),
            outcome(os.open, ".", os.O_TMPFILE | os.O_WRONLY, 0o4755),
            outcome(os.mknod, "node", stat.S_IFREG | 0o4755),
            outcome(os.mknod, "device", stat.S_IFCHR | 0o600, 0),
            outcome(os.setxattr, "plain", "user.note", b"x"),
        ])
        """,
        mounts=[Mount(folder, "/out", writable=True)],
        cwd="/out",
    )
    assert jailed(spec).said == ["ok", "ok", "EPERM", "EPERM", *["ENOSYS"] * 4, "ENOTSUP"]
    assert sorted(os.listdir(folder)) == ["fifo", "plain"]
    assert stat.S_IMODE((folder / "plain").stat().st_mode) == 0o755


def test_the_filter_refuses_with_errors(jailed):
    """Each call has arguments that the kernel itself would answer differently, and harmlessly."""
    said = jailed(
        python("""
        import ctypes, resource, socket
        libc = ctypes.CDLL(None, use_errno=True)
        def call(*words):
            failed = libc.syscall(*map(ctypes.c_long, words)) < 0
            return errno.errorcode[ctypes.get_errno()] if failed else "ok"
        say({
            "getpid": call(39),
            "x32 getpid": call(0x40000000 + 39),
            "unshare": call(272, 0),
            "setns": call(308, -1, 0),
            "clone into a namespace": call(56, 0x20000 | 0x200),
            "clone3": call(435, 0, 0),
            "ptrace": call(101, 2, 99999),
            "bpf": call(321, -1, 0, 0),
            "keyctl": call(250, -1),
            "io_uring": call(425, 0, 0),
            "openat2": call(437, -1, 0, 0, 0),
            "limits of process 1": outcome(resource.prlimit, 1, resource.RLIMIT_CORE, (0, 0)),
            "vsock": outcome(socket.socket, socket.AF_VSOCK),
            "packet": outcome(socket.socket, socket.AF_PACKET, socket.SOCK_RAW),
            "ping": outcome(socket.socket, socket.AF_INET, socket.SOCK_DGRAM, 1),
            "netfilter": outcome(socket.socket, socket.AF_NETLINK, socket.SOCK_RAW, 12),
        })
        """)
    ).said
    forbidden = {"unshare", "setns", "clone into a namespace", "ptrace", "bpf", "keyctl"}
    assert said.pop("getpid") == "ok"
    assert said == {name: "EPERM" if name in forbidden else "ENOSYS" for name in said}


async def test_32_bit_system_calls_do_not_get_round_the_filter():
    ran = await run(
        python("""
        import ctypes, mmap
        page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        page.write(bytes.fromhex("b8 14 00 00 00 cd 80 c3"))  # getpid by int 0x80, and return
        say(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))())
        """)
    )
    if ran.exit.code == 128 + signal.SIGSEGV:
        pytest.skip("this kernel has no 32-bit calls")
    assert ran.said == -errno.ENOSYS


async def test_a_terminal_can_be_printed_to_but_not_typed_on():
    ours, theirs = pty.openpty()
    code = """
        import ctypes, termios
        libc = ctypes.CDLL(None, use_errno=True)
        def request(number):
            libc.syscall(16, 1, ctypes.c_ulong(number), b"x")
            return errno.errorcode[ctypes.get_errno()]
        print(os.isatty(1), outcome(open, "/dev/tty"), outcome(open, "/dev/stdout", "w"),
              request(termios.TIOCSTI), request(termios.TIOCSTI + 2**32), file=sys.stderr)
        """
    with open(ours, "rb"), open(theirs, "rb"):
        ran = await run(python(code, stdout=theirs))
    assert ran.output.split() == ["True", "ENXIO", "ok", "ENOSYS", "ENOSYS"]


@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
async def test_a_file_given_as_input_cannot_be_reopened_for_writing(tmp_path):
    (tmp_path / "input").write_text("mine")
    code = 'say([open("/dev/stdin").read(), outcome(open, "/dev/stdin", "a")])'
    with open(tmp_path / "input") as given:
        assert (await run(python(code, stdin=given.fileno()))).said == ["mine", "EACCES"]


def test_process_1_is_out_of_reach_even_without_landlock(runners, user):
    code = """
        for number in (9, 15, 19):
            outcome(os.kill, 1, number)
        say([outcome(os.readlink, "/proc/1/fd/0"), outcome(open, "/proc/1/mem", "rb")])
        """
    assert runners(user, "no-landlock")(python(code)).said == ["EACCES", "EACCES"]


def test_listeners_are_all_the_network_there_is(jailed):
    addresses = [("127.0.0.2", 443), ("192.0.2.1", 80), ("2001:db8::1", 22), ("::1", 1)]
    with socket.create_server(("127.0.0.1", 0)) as on_the_host:
        code = f"""
            import socket
            say([
                [outcome(socket.create_connection, each, 30) for each in {addresses}],
                outcome(socket.create_connection, {on_the_host.getsockname()}),
                [name for _, name in socket.if_nameindex()],
                open("/proc/net/route").readlines()[1:],
            ])
            """
        said = jailed(python(code, listeners=[Listen(*each) for each in addresses])).said
    assert said == [["ok"] * 4, "ECONNREFUSED", ["lo"], []]


def test_ordinary_python_works(jailed):
    code = """
        import asyncio, getpass, multiprocessing, pty, shutil, sqlite3, ssl, subprocess, tempfile
        from concurrent.futures import ThreadPoolExecutor

        async def echo():
            child = await asyncio.create_subprocess_exec("/bin/cat", stdin=-1, stdout=-1)
            server = await asyncio.start_unix_server(lambda _, out: out.write(b"!"), "/tmp/own")
            reader, _ = await asyncio.open_unix_connection("/tmp/own")
            await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80)
            return (await child.communicate(await reader.read(1)))[0].decode()

        def store():
            database = sqlite3.connect("/tmp/database")
            database.executescript("pragma journal_mode=wal; create table t as select 7")
            os.mkdir("/tmp/below")
            os.rename(shutil.copy2("/tmp/database", "/tmp/copy"), "/tmp/below/copy")
            return database.execute("select * from t").fetchone()[0]

        if __name__ == "__main__":
            with multiprocessing.Manager() as manager:
                results = [manager.list([1])[0]]
            for method in ("fork", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    results.append(pool.apply(abs, [-2]))
            with ThreadPoolExecutor() as threads:
                results.append(threads.submit(store).result())
            say([*results, asyncio.run(echo()), os.isatty(pty.openpty()[1])])
        """
    assert jailed(python(code)).said == [1, 2, 2, 7, "!", True]


@pytest.mark.slow
async def test_numpy_works(tmp_path):
    wheel = next((REPOSITORY / ".cache/wheels").glob("numpy-*.whl"), None)
    if wheel is None:
        pytest.skip("needs the wheels that `make setup` fetches")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    own = [Mount(Path(sys.base_prefix), sys.base_prefix, trusted=True)]
    code = "import numpy; print((numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum())"
    mounts = [*SYSTEM, *own * (sys.base_prefix != "/usr"), Mount(tmp_path, "/site")]
    spec = JailSpec([os.path.realpath(sys.executable), "-c", code], cwd="/site", mounts=mounts)
    assert (await run(spec)).output == "27000000.0\n"


AS_NOBODY_IN_A_CONTAINER = """
import os, sys
from enclave.jail.libc import system_call
from enclave.jail.root import is_host_root
from tests.enclave.jail.harness import NOBODY, drop_root
if sys.argv[1] == "unprivileged":
    drop_root()
outside = os.geteuid()
system_call("unshare", 0x10000000)
with open("/proc/self/uid_map", "w") as ids:
    ids.write(f"{NOBODY} {outside} 1")
print(os.geteuid() == os.stat(os.devnull).st_uid, is_host_root())
"""


def test_the_true_owner_of_the_devices_is_known_though_a_namespace_calls_both_nobody(user):
    command = [sys.executable, "-c", AS_NOBODY_IN_A_CONTAINER, user]
    said = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    assert said.split() == ["True", str(user == "root")]


def test_an_owner_who_may_not_open_the_devices_at_all_still_counts_as_their_owner(monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "refused")

    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.stat(os.devnull).st_uid)
        patch.setattr(os, "open", refuse)
        assert is_host_root()
