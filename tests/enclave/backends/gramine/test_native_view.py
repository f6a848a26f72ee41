"""A host that changes which files exist, and native code that looks at them."""

import asyncio
import subprocess

import pytest

import enclave
from tests.agents import write_agent
from tests.enclave.backends.gramine.support import Unpacked, needs_gramine, supervised
from tests.enclave.backends.gramine.test_hostile_host import added, host, replaced
from tests.tools import tool

__all__ = ["host"]
pytestmark = [needs_gramine, pytest.mark.slow]

PRELUDE = """
import ctypes, errno, os, struct
libc, room = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(999)
def outcome(result):
    return errno.errorcode[ctypes.get_errno()] if result < 0 else 'found'
def names(folder, size=999):
    at, end, found = 0, libc.getdents64(folder, room, size), []
    while at < end:
        found.append(room.raw[at + 19 :].partition(b'\\0')[0].decode())
        at += struct.unpack_from('H', room, at + 16)[0]
    return found
"""
RULES = "/data/rules.txt"


def natively(host, code):
    return host.python("-c", supervised(f"{PRELUDE}\n{code}"))


@pytest.mark.parametrize(
    ("name", "content", "call"),
    [
        (RULES, None, "stat(b'../data/cases/../rules.txt', room)"),
        (RULES, "folder", f"lstat(b'/tmp/..{RULES}', room)"),
        (RULES, added, "fstatat(libc.open(b'/data', 0), b'rules.txt', room, 0)"),
        (RULES, None, f"access(b'{RULES}', os.R_OK)"),
        (RULES, None, f"readlink(b'{RULES}', room, 99)"),
        (RULES, "folder", f"open(b'{RULES}', 0)"),
        ("/data/cases", None, "open(b'/data/cases', os.O_DIRECTORY)"),
        ("/data/cases", None, "chdir(b'/data/cases')"),
        ("/data/more", "folder", "stat(b'/data/more', room)"),
        ("/data/more", added, "open(b'/data/more', 0)"),
        ("/bin/sh", None, "execv(b'/bin/sh', None)"),
    ],
)
def test_native_code_stops_at_a_file_that_the_host_hides_adds_or_swaps(host, name, content, call):
    with replaced(host.path(name), content):
        done = natively(host, f"print(outcome(libc.{call}))")
    said = f"enclave: '{name}' is missing or is not what was measured. Stopping.\n"
    assert (done.returncode, done.stdout) == (125, said), done


def test_with_an_honest_host_native_code_gets_the_errors_of_linux(host):
    code = f"""
for path in b'{RULES}', b'{RULES}/', b'/data/none', b'/none/../data', b'/data/cases/..', b'/':
    print(outcome(libc.stat(path, room)), outcome(libc.access(path, 0)), end=' ')
    print(outcome(libc.readlink(path, room, 9)), outcome(libc.open(path, os.O_DIRECTORY)))
print(outcome(libc.chdir(b'{RULES}')), outcome(libc.access(b'{RULES}', os.X_OK)))
print(outcome(libc.stat(b'{RULES}', None)), outcome(libc.open(b'{RULES}', os.O_PATH)))
"""
    assert natively(host, code).stdout.splitlines() == [
        "found found EINVAL ENOTDIR",
        "ENOTDIR ENOTDIR ENOTDIR ENOTDIR",
        *["ENOENT ENOENT ENOENT ENOENT"] * 2,
        *["found found EINVAL found"] * 2,
        "ENOTDIR EACCES",
        "EFAULT found",
    ]


def test_a_native_listing_of_a_measured_folder_owes_nothing_to_the_host(host):
    code = """
folder = libc.open(b'/data/cases', 0)
print(outcome(libc.getdents64(folder, room, 1)), names(folder, 50), names(folder), names(folder))
print(os.lseek(folder, 0, os.SEEK_CUR), os.lseek(folder, 1, os.SEEK_SET), names(folder))
"""
    cases = host.path("/data/cases")
    with replaced(cases / "one.txt", None), replaced(cases / "two.txt", added):
        done = natively(host, code)
    assert done.stdout == "EINVAL ['.', '..'] ['one.txt'] []\n3 1 ['..', 'one.txt']\n", done


@pytest.mark.parametrize(("name", "is_read"), [("/etc/hosts", True), (RULES, False)])
def test_the_host_cannot_fail_a_read_of_the_names_and_so_answer_a_look_up(host, name, is_read):
    """It can for a file that Gramine opens, which is the control."""
    code = f"file = libc.open(b'{name}', 0); input('open\\n'); print(libc.read(file, room, 5) == 5)"
    command = host.command("test", "-c", supervised(PRELUDE + code))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    path, measured = host.path(name), host.path(name).read_bytes()
    with subprocess.Popen(command, cwd=host.folder, **pipes) as process:
        assert process.stdout.readline() == "open\n"
        try:
            path.write_bytes(measured.swapcase())
            said, _ = process.communicate("\n")
        finally:
            path.write_bytes(measured)
    assert said.split()[-1] == str(is_read)


def test_the_host_cannot_make_node_load_another_copy_of_a_package(tmp_path):
    tool("node")
    files = {
        "tool/main.js": "console.log(require('guard'))",
        "tool/node_modules/guard/index.js": "module.exports = 'strict'",
        "node_modules/guard/index.js": "module.exports = 'lax'",
    }
    manifest = write_agent(tmp_path / "a", agent={"programs": ["node"]}, files_in_folder=files)
    built = asyncio.run(enclave.build(manifest, tmp_path / "b", dev=True, gramine=True))
    host = Unpacked(built.path, tmp_path / "host")
    code = supervised("import os; os.execl('/usr/bin/node', 'node', '/app/tool/main.js')")
    assert host.python("-c", code).stdout == "strict\n"
    with replaced(host.path("/app/tool/node_modules"), None):
        done = host.python("-c", code)
    assert (done.returncode, "'/app/tool/node_modules' is missing" in done.stdout) == (125, True), (
        done
    )
