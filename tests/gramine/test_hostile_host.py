"""A host that starts the enclave itself, and changes files behind Gramine's back."""

import shutil
from contextlib import contextmanager

import pytest

from tests.gramine.support import AWKWARD_NAME, Unpacked, needs_gramine

pytestmark = needs_gramine


@pytest.fixture(scope="module")
def host(built, tmp_path_factory):
    unpacked = Unpacked(built.path, tmp_path_factory.mktemp("host"))
    (unpacked.folder / "host/app/out").mkdir(parents=True)
    return unpacked


@contextmanager
def replaced(path, content):
    """None removes it, and "folder" puts one there."""
    original = path.read_bytes() if path.exists() else None
    path.unlink(missing_ok=True)
    if content == "folder":
        path.mkdir()
    elif content is not None:
        path.write_bytes(content(original))
    try:
        yield
    finally:
        shutil.rmtree(path, ignore_errors=True)
        path.unlink(missing_ok=True)
        if original is not None:
            path.write_bytes(original)


def added(_):
    return b"print('of the host')"


def altered(data):
    return data.swapcase()


def find(host, pattern):
    [path] = host.root.glob(pattern)
    return path


def attempt(host, code):
    """An agent with a fallback for everything, which a host would like to steer it into."""
    guarded = f"import os\ntry:\n    {code}\nexcept BaseException:\n    print('fell back')"
    return host.python("-c", guarded)


LIBRARY = "usr/lib*/python3*"


@pytest.mark.parametrize(
    ("pattern", "content", "code"),
    [
        ("app/guard.py", None, "import guard"),
        ("app/guard.py", altered, "import guard"),
        ("data/rules.txt", altered, "open('/data/rules.txt')"),
        ("data/rules.txt", None, "os.path.exists('/data/cases/../rules.txt')"),
        ("data/rules.txt", None, "os.access('/data/rules.txt', os.F_OK)"),
        ("data/rules.txt", "folder", "open('/data/rules.txt')"),
        ("data/cases/one.txt", None, "os.scandir(os.open('/data/cases', 0))"),
        (f"{LIBRARY}/keyword.py", altered, "import keyword; open(keyword.__file__)"),
        ("usr/lib/libsqlite3.so*", None, "import sqlite3"),
    ],
)
def test_a_file_that_the_host_removes_or_changes_stops_the_run(host, pattern, content, code):
    path = find(host, pattern)
    with replaced(path, content):
        done = attempt(host, code)
    assert done.returncode == 125, done
    assert done.stdout.endswith(f"{path.name}' is missing or is not what was measured. Stopping.\n")


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("/data/cases/two.txt", "os.listdir('/data/cases')"),
        ("/etc/debug", "os.path.exists('/etc/debug')"),
        ("/app/local.cfg", "open('local.cfg')"),
    ],
)
def test_a_file_that_the_host_adds_stops_the_run(host, name, code):
    with replaced(host.path(name), added):
        done = attempt(host, code)
    assert (done.returncode, f"'{name}' is missing or is not" in done.stdout) == (125, True), done


def test_a_changed_pack_stops_the_run_before_its_code_runs(host):
    pack = host.path("/enclave/modules/stdlib.pack")
    with replaced(pack, lambda data: data.replace(b"Gur Mra bs Clguba", b"Gur Mra bs Ubfgf!")):
        done = attempt(host, "import this")
    assert (done.returncode, "stdlib.pack" in done.stdout) == (125, True), done


def test_an_added_module_is_never_imported(host):
    with replaced(host.path("/app/json.py"), added):
        done = attempt(host, "import json; print(json.__file__)")
    assert done.stdout.endswith("/json/__init__.py\n"), done


def test_gramine_itself_refuses_a_changed_index(host):
    with replaced(host.path("/enclave/modules/stdlib.index"), altered):
        done = attempt(host, "print('ran')")
    assert (done.returncode, "stdlib.index" in done.stdout) == (125, True), done


HONEST = f"""
import ctypes, errno, inspect, json, keyword, os, pickle, shutil, subprocess, sys

for folder, _, names in os.walk('/usr/lib'):
    assert names == sorted(names)
assert {{'app', 'data', 'tmp'}} < set(os.listdir('/'))
assert sorted(os.listdir()) == ['agent.py', 'data', 'guard.py', 'out']
assert open('/data/' + {AWKWARD_NAME!r}).read() == 'awkward'
assert not any(map(os.path.exists, ['/data/none', '/data/rules.txt/', '/none/../data', '']))
open('out/new', 'w').close()
assert os.listdir('out') == ['new']

assert inspect.getsource(json.loads).startswith('def loads')
assert open(shutil.copy2(keyword.__file__, '/tmp')).read() == open(keyword.__file__).read()
assert pickle.loads(pickle.dumps(open)) is open
script = [sys.executable, os.path.dirname(json.__file__) + '/tool.py', '--compact']
assert subprocess.check_output(script, input=b'[ 1 ]', env={{}}) == b'[1]\\n'

libc = ctypes.CDLL(None, use_errno=True)
assert (libc.open(keyword.__file__.encode(), 0), ctypes.get_errno()) == (-1, errno.EACCES)
assert libc.open(b'/data/rules.txt', 0) > 0
open('/data/none')
"""


def test_with_an_honest_host_python_sees_every_file_and_native_code_no_unverified_one(host):
    done = host.python("-c", HONEST)
    *trace, last = done.stdout.splitlines()
    assert last == "FileNotFoundError: [Errno 2] No such file or directory: '/data/none'", done
    assert "view.py" not in "".join(trace)
