"""What tests of every part share."""

import asyncio
import inspect
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
ENCLAVE = [sys.executable, "-m", "enclave"]


def enclave(*words, env=None, stdin="", cwd=None):
    """Run the command as a user would. No outcome may be a traceback of ours."""
    done = subprocess.run(
        [*ENCLAVE, *map(str, words)],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        input=stdin,
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert "enclave/cli/main.py" not in done.stderr, done.stderr
    return done


def without_next(stderr):
    """Less the line that names the next command."""
    return re.sub(r"(?m)^enclave: next[:,].*\n", "", stderr)


async def until(condition, timeout=20):
    """Return the first true answer of `condition`, which may be async."""
    async with asyncio.timeout(timeout):
        while True:
            found = condition()
            if inspect.isawaitable(found):
                found = await found
            if found:
                return found
            await asyncio.sleep(0.005)


def eventually(condition, timeout=30):
    """As `until`, for a test with no event loop."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def failing_accept(monkeypatch, *codes, at=None):
    """Make `accept` fail once with each code, `at` one address or any. Return those to come."""
    accept, left = socket.socket.accept, list(codes)

    def failing(listener):
        if left and at in (None, listener.getsockname()):
            code = left.pop(0)
            raise OSError(code, os.strerror(code))
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing)
    return left
