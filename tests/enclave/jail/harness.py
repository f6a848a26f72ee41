"""Runs programs in real jails, here or in a runner of its own, which is this module as a script."""

import asyncio
import concurrent.futures.thread  # noqa: F401 (an ordinary user may be unable to import it later)
import ctypes
import json
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import msgspec

from attest.base.memfd import memfd_create
from attest.errors import Problem
from enclave.jail import landlock, limits
from enclave.jail.launch import start_jail
from enclave.jail.spec import Exit, JailSpec, Mount
from tests.support import REPOSITORY

NOBODY = 65534
MIB = 2**20
PYTHON = next(p for p in ("/usr/bin/python3", "/usr/local/bin/python3") if os.path.exists(p))
SYSTEM = [Mount(Path(path), path, trusted=True) for path in ("/usr", "/bin", "/lib", "/lib64")]

_PRELUDE = """
import errno, os, sys
def say(value):
    import json
    print(json.dumps(value), flush=True)
def outcome(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
"""


class Ran(msgspec.Struct):
    exit: Exit
    enforcement: dict
    output: str

    @property
    def said(self):
        assert self.exit.code == 0, self.output
        return json.loads(self.output)


def python(code, *, mounts=(), **fields):
    """A jail for `code`, which can `say` a value and ask for the `outcome` of a call."""
    files = {"/main.py": (_PRELUDE + textwrap.dedent(code)).encode(), **fields.pop("files", {})}
    argv = [PYTHON, "-S", "/main.py"]
    return JailSpec(argv, mounts=[*SYSTEM, *mounts], files=files, **fields)


def shell(script, *, mounts=(), **fields):
    return JailSpec(["/bin/sh", "-c", script], mounts=[*SYSTEM, *mounts], **fields)


async def run(spec):
    with open(memfd_create("output")) as output:
        streams = {"stdout": spec.stdout or output.fileno(), "stderr": output.fileno()}
        async with start_jail(msgspec.structs.replace(spec, **streams)) as jail:
            ended = await jail.wait()
        output.seek(0)
        return Ran(ended, jail.enforcement, output.read())


def processes_naming(marker):
    """bubblewrap names the jail's mounts, and is the last of its processes to end."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            words = path.read_bytes()
        except OSError:
            continue
        if marker.encode() in words:
            found.append(int(path.parent.name))
    return found


class Runner:
    """A runner in a process of its own, which may drop root or be denied a kernel feature."""

    def __init__(self, *options):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.enclave.jail.harness", *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=REPOSITORY,
        )

    def submit(self, spec):
        pickle.dump(spec, self.process.stdin)
        self.process.stdin.flush()

    def __call__(self, spec):
        self.submit(spec)
        answer = pickle.load(self.process.stdout)
        if isinstance(answer, Problem):
            raise answer
        return Ran(*answer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()


def drop_root():
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        ctypes.CDLL(None).prctl(4, 1)  # dumpable again, as after an exec
        os.chdir("/")


def _serve(options):
    if "unprivileged" in options:
        drop_root()
    if "no-cgroups" in options:
        limits.own_parents = dict
    if "no-landlock" in options:
        landlock.version = int
    while sys.stdin.buffer.peek():
        try:
            answer = msgspec.structs.astuple(asyncio.run(run(pickle.load(sys.stdin.buffer))))
        except Problem as problem:
            answer = problem
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve(sys.argv[1:])
