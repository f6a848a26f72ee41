"""A service of the host that restarts while a jail is using its socket, as AESM may."""

import asyncio
import os
import shutil
import tempfile
from contextlib import asynccontextmanager

import pytest

from enclave.jail import forwarding, landlock
from enclave.jail.launch import start_jail
from enclave.jail.spec import Mount
from tests.enclave.jail.harness import python

# Like Gramine's loader, it connects anew for each request.
CLIENT = """
    import socket
    for line in sys.stdin:
        with socket.socket(socket.AF_UNIX) as service:
            try:
                service.connect("/var/run/service/socket")
                service.sendall(b"x" * int(line))
                service.shutdown(socket.SHUT_WR)
                print(service.makefile().read() or "closed", flush=True)
            except OSError:
                print("closed", flush=True)
    """


@asynccontextmanager
async def service(path, name):
    """As under systemd's RuntimeDirectory, its folder goes with it."""

    async def answer(reader, writer):
        writer.write(f"{name} {len(await reader.read())}".encode())
        writer.close()

    path.parent.mkdir()
    async with await asyncio.start_unix_server(answer, path):
        yield
    shutil.rmtree(path.parent)


@asynccontextmanager
async def client_of(path):
    (their_input, requests), (answers, their_output) = os.pipe(), os.pipe()
    mounts = [Mount(path, "/var/run/service/socket", service=True)]
    spec = python(CLIENT, mounts=mounts, stdin=their_input, stdout=their_output)
    with open(their_input), open(requests, "w"), open(answers) as heard, open(their_output, "w"):

        async def ask(size):
            os.write(requests, b"%d\n" % size)
            return (await asyncio.to_thread(heard.readline)).strip()

        async with start_jail(spec):
            yield ask


@pytest.mark.parametrize("with_landlock", [True, False])
async def test_a_service_is_reached_after_it_restarts(folder, monkeypatch, with_landlock):
    if not with_landlock:
        monkeypatch.setattr(landlock, "version", int)
    path = folder / "run/socket"
    async with client_of(path) as ask:
        async with service(path, "first"):
            assert await ask(1_000_000) == "first 1000000"
        meanwhile = asyncio.create_task(ask(2))
        await asyncio.sleep(0.15)
        async with service(path, "second"):
            assert await meanwhile == "second 2"
            assert {await ask(3) for _ in range(3 * forwarding.MAX_CONNECTIONS)} == {"second 3"}


async def test_a_service_that_stays_away_fails_one_request_and_no_more(folder, monkeypatch):
    monkeypatch.setattr(forwarding, "RESTART_SECONDS", 0.05)
    async with client_of(folder / "run/socket") as ask:
        assert await ask(1) == "closed"
        async with service(folder / "run/socket", "back"):
            assert await ask(1) == "back 1"


async def test_the_runners_socket_has_no_name_once_the_jail_runs(folder, monkeypatch):
    temporary = folder / ("long" * 40)
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    async with service(folder / "run/socket", "up"), client_of(folder / "run/socket") as ask:
        assert (await ask(1), os.listdir(temporary)) == ("up 1", [])
