"""The benchmark's children: timed commands, set-up commands and long-lived servers."""

import ctypes
import json
import marshal
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from attest.errors import Unavailable
from enclave.bench import stopwatch
from enclave.bench.rounds import Failed
from enclave.events.report import Step

MAX_RUN_SECONDS = 900
MAX_QUOTED = 300
_EXIT_SECONDS = 20
_PR_SET_PDEATHSIG = 1

Ask = Callable[..., Any]
_Process = subprocess.Popen[bytes]


class Command(msgspec.Struct, frozen=True):
    """A program to start, with its whole environment."""

    argv: Sequence[str | Path]
    env: Mapping[str, str]
    cwd: Path = Path("/")


class Timed(msgspec.Struct, frozen=True):
    """What the stopwatch saw of one command and all of its descendants."""

    code: int | None  # None if it ran out of time
    seconds: float
    stamps: list[float]  # when each of the first lines of stdout arrived
    stdout: bytes
    stderr: bytes
    cpu_seconds: float
    peak_memory: int
    steps: Sequence[Step] = ()  # as the runner reported them, if this was one of our runs


def find(program: str, package: str) -> str:
    """The program's path. Raises Unavailable, naming the package, if it is missing."""
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if path is None:
        raise Unavailable(f"{program} is not installed.", f"Install the package {package}.")
    return os.path.abspath(path)


def time_command(
    command: Command, timeout: float = MAX_RUN_SECONDS, secrets: Iterable[bytes] = ()
) -> Timed:
    """Time a command, and raise Failed unless it exits with 0. `secrets` are masked."""
    request = ([str(word) for word in command.argv], dict(command.env), str(command.cwd), timeout)
    with _child([sys.executable, "-I", "-S", stopwatch.__file__]) as watch:
        _send(watch, marshal.dumps(request))
        reply = watch.stdout.read() if watch.stdout else b""
    if not reply:
        raise Failed("the stopwatch was killed")
    fields = marshal.loads(reply)  # noqa: S302 (from our child)
    for secret in filter(None, map(bytes.strip, secrets)):
        for stream in ("stdout", "stderr"):
            fields[stream] = fields[stream].replace(secret, b"[secret]")
    timed = Timed(**fields)
    if timed.code is None:
        raise Failed(f"it was still running after {timeout:g} s")
    if timed.code:
        raise Failed(f"exit code {timed.code}: {output_tail(timed.stderr or timed.stdout)}")
    return timed


def call(command: Command, stdin: bytes = b"") -> bytes:
    """Run a step of the set-up, untimed."""
    done = subprocess.run(
        command.argv, env=command.env, cwd=command.cwd, input=stdin, capture_output=True
    )
    if done.returncode:
        raise Unavailable(output_tail(done.stderr or done.stdout).removeprefix("enclave: "))
    return done.stdout


def output_tail(output: bytes) -> str:
    """The last two lines of a program's output, shortened for an error message."""
    lines = output[-4096:].decode(errors="replace").strip().splitlines()
    return " ".join(" ".join(lines[-2:]).split())[-MAX_QUOTED:] or "it printed nothing"


@contextmanager
def _child(argv: Sequence[str | Path], **options: Any) -> Iterator[_Process]:
    """A process that ends when its stdin closes. Ctrl-C reaches only us, and we then end it."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        argv, stdin=pipe, stdout=pipe, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            try:
                process.communicate(timeout=_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def server(command: Command, stderr: int | None = None) -> Iterator[_Process]:
    """A process that ends on SIGTERM, which it gets even if we are killed."""
    end_with_us = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
    with _child(command.argv, env=command.env, stderr=stderr, preexec_fn=end_with_us) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def worker(module: str, env: Mapping[str, str] | None = None) -> Iterator[Ask]:
    """Start one of our modules, which gives an `answer` to each of its `requests`."""
    with _child([sys.executable, "-P", "-m", module], env=env) as process:

        def ask(**request: object) -> Any:
            _send(process, json.dumps(request).encode() + b"\n")
            line = process.stdout.readline() if process.stdout else b""
            reply = json.loads(line) if line else {"error": f"{module} stopped"}
            if "error" in reply:
                raise Failed(reply["error"])
            return reply

        yield ask


def requests() -> Iterator[Any]:
    """In a worker: each request from the parent, until its stdin closes."""
    return map(json.loads, sys.stdin)


def answer(**reply: object) -> None:
    """In a worker: reply to the latest request."""
    print(json.dumps(reply), flush=True)


def _send(process: _Process, data: bytes) -> None:
    if process.stdin:
        with suppress(BrokenPipeError):  # the caller notices that no reply comes
            process.stdin.write(data)
            process.stdin.flush()
