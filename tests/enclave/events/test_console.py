"""The agent's stderr under Gramine, which comes by a connection."""

import asyncio
import errno
import socket
from contextlib import closing

import pytest

from enclave.events.console import Console
from tests.support import failing_accept


@pytest.fixture
def dialled():
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(Console()) as console:
        yield listener, console


async def written(listener, console, data):
    console.take_stderr_from(listener)
    console.handed_over()
    if data:
        with socket.create_connection(listener.getsockname()) as guest:
            guest.sendall(data)
    console.stderr.send_to(None)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ECONNABORTED, errno.EAGAIN])
async def test_a_failed_accept_loses_nothing(dialled, monkeypatch, code):
    console, failures = dialled[1], failing_accept(monkeypatch, code)
    await written(*dialled, b"Traceback")
    await console.stderr.drained()
    assert (console.stderr.captured, console.fault(), failures) == (b"Traceback", None, [])


@pytest.mark.parametrize("data", [b"Traceback", b""])
async def test_a_connection_that_is_never_accepted_is_reported(dialled, monkeypatch, data):
    console = dialled[1]
    failing_accept(monkeypatch, *[errno.EMFILE] * 1000)
    await written(*dialled, data)
    await asyncio.wait_for(console.stderr.drained(), 30)
    await console.log.drained()
    if data:
        assert console.fault().code == "stderr-lost"
        assert "Too many open files" in console.fault().reason
    else:  # the guest died before it connected
        assert console.fault() is None
