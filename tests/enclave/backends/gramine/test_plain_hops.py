"""Unmodified servers and clients of a service, and what the host sees of their plain text.

`sim` is the control: there the same agent's hops are the kernel's loopback, and the tests see that.
"""

import http.client
import os
import re
import secrets
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from enclave.jail.sampling import children_on_host
from tests.enclave.backends.gramine.support import needs_gramine
from tests.enclave.services.ingress.estate import NAME, Estate
from tests.tools import tool

pytestmark = [needs_gramine, pytest.mark.slow]

SERVERS = {"http.server": 8000, "asyncio": 8001, "uvloop": 8002, "workers": 8003, "node": 8004}

# Each server answers a POST with its body, less the first byte.
APP = """
async def app(scope, receive, send):
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        body += (message := await receive()).get("body", b"")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body[1:]})
"""
NODE = """
require("http").createServer(async (request, reply) => {
  const parts = [];
  for await (const part of request) parts.push(part);
  reply.end(Buffer.concat(parts).subarray(1));
}).listen(8004);
"""
AGENT = f"""
import asyncio, http.server, subprocess, sys, threading, aiohttp, httpx, requests, uvicorn

async def with_aiohttp(url, data):
    async with aiohttp.ClientSession() as session:
        return await (await session.post(url, data=data)).read()

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/onward":  # to itself as another agent, and then over its own loopback
            body = httpx.post("http://{NAME}", content=body, timeout=60).content
            body = requests.post("http://{NAME}", data=body).content
            body = asyncio.run(with_aiohttp("http://{NAME}", body))
            body = requests.post("http://localhost:8004", data=body).content
        self.send_response(200), self.end_headers(), self.wfile.write(body[1:])

quiet = dict(lifespan="off", log_level="error")
for port, host, loop in (8001, "0.0.0.0", "asyncio"), (8002, "127.0.0.1", "uvloop"):
    options = dict(host=host, port=port, loop=loop, **quiet)
    threading.Thread(target=uvicorn.run, args=["app:app"], kwargs=options, daemon=True).start()
workers = "app:app --port 8003 --workers 2 --lifespan off --timeout-worker-healthcheck 99"
subprocess.Popen([sys.executable, "-m", "uvicorn", *workers.split(), "--log-level=error"])
subprocess.Popen(["node", "server.js"])
http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""


class Service:
    def __init__(self, backend, context, addresses):
        self.backend, self._context, self._addresses = backend, context, addresses

    def post(self, server, body, path="/", pause=0):
        plain = socket.create_connection(self._addresses[server], timeout=120)
        with closing(http.client.HTTPConnection(NAME)) as connection:
            connection.sock = self._context.wrap_socket(plain, server_hostname=NAME)
            connection.request("POST", path, body)
            time.sleep(pause)
            return connection.getresponse().read()


@pytest.fixture(scope="module", params=["sim", "gramine-direct"])
def service(request, tmp_path_factory):
    tool("node")
    files = {"app.py": APP, "server.js": NODE}
    files["requirements.txt"] = "aiohttp\nhttpx\nrequests\nuvicorn\nuvloop\n"
    allowed = {"names": [NAME], "allow": ["client:ops", "agent:triage"]}
    with (
        Estate(tmp_path_factory.mktemp("estate")) as estate,
        socket.create_server(("127.0.0.1", 0)) as own,
    ):
        built = estate.build(
            backend=request.param,
            grant={},
            agent={"programs": ["node"]},
            files_in_folder=files,
            listen=[{"port": port, **allowed} for port in SERVERS.values()],
            network=[{"host": NAME, "agent": "triage"}],
        )
        publish = [*(f"127.0.0.1:0:{port}" for port in SERVERS.values()), (own, 8001)]
        to_itself = ["{}:443:{}:{}".format(NAME, *own.getsockname())]
        with estate.serving(built, AGENT, publish=publish, connect_to=to_itself) as running:
            addresses = dict(zip(SERVERS, running.addresses, strict=False))
            found = Service(request.param, estate.context("ops"), addresses)
            assert [found.post(server, b".up") for server in SERVERS] == [b"up"] * len(SERVERS)
            yield found


def jailed(parent=None):
    """This test's descendants in another network namespace."""
    for pid in children_on_host(parent or os.getpid()):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"):
                yield pid
            yield from jailed(pid)


@pytest.mark.parametrize("server", SERVERS)
def test_a_reply_that_outgrows_every_buffer_waits_for_its_reader(service, server):
    body = os.urandom(1 << 20) * 12
    assert service.post(server, body, pause=0.3) == body[1:]


def test_no_socket_of_the_host_listens_for_plain_text(service):
    folder = Path(f"/proc/{next(jailed())}/net")
    rows = [line.split() for name in ("tcp", "tcp6") for line in (folder / name).open()]
    ports = {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"}
    plain = {*SERVERS.values(), 80}  # the last is where the agent reaches another
    assert ports & plain == (plain if service.backend == "sim" else set())


def test_plain_text_reaches_the_host_only_in_the_pipes_that_gramine_encrypts(service, tmp_path):
    """Under SGX those carry TLS. gramine-direct leaves them plain, so strace reads them here."""
    marker, pids = secrets.token_hex(8).encode(), list(jailed())
    options = ["-ff", "-yy", "-s", "9999", "-o", tmp_path / "calls", *(f"-p{pid}" for pid in pids)]
    with subprocess.Popen([tool("strace"), *options], stderr=subprocess.PIPE) as strace:
        try:
            assert all(b"attached" in strace.stderr.readline() for _ in pids)
            assert [service.post(each, b"." + marker) for each in SERVERS] == [marker] * len(
                SERVERS
            )
            assert service.post("http.server", b"....." + marker, "/onward") == marker
        finally:
            strace.terminate()
    calls = [line for path in tmp_path.iterdir() for line in path.open("rb") if marker in line]
    carriers = {re.search(rb"\(\d+<([A-Z]*)|$", call)[1] for call in calls}
    assert carriers == ({b"TCP"} if service.backend == "sim" else {b"UNIX"})
