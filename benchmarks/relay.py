"""What the relay adds to a request and to a streamed chunk.

Client, broker and upstream are three processes, with TLS on loopback, which the client keeps alive.
Both budgets are set, and the audit log is on disk. Each round times the same calls direct and
relayed. A call with a body takes a new upstream connection, so it is also compared with one that
has none.
"""

import asyncio
import http.client
import multiprocessing
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from aiohttp import web

from benchmarks.harness import Bench, Figures
from enclave.bench.rounds import percentile
from enclave.host.simulation import init_simulated_broker
from tests.attest.relay import support
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, Upstream

ROUNDS = 15
PAUSE = 0.003  # between chunks, so that each travels alone
GAP = 0.01  # between spaced requests
BODY = b'{"messages": "%s"}' % (b"word " * 200)
EVENT = b'data: {"sent": %f, "choices": [{"delta": {"content": "word"}}]}\n\n'


async def _answer(request: web.Request) -> web.StreamResponse:
    await request.read()
    if "stream" not in request.query:
        return web.Response(body=BODY)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(int(request.query["stream"])):
        await asyncio.sleep(PAUSE)
        await response.write(EVENT % time.monotonic())  # every process shares this clock
    return response


async def _be_upstream(pipe: Connection) -> None:
    async with Upstream(HOST) as upstream:
        upstream.reply = _answer
        pipe.send(upstream.port)
        await asyncio.to_thread(pipe.recv)


async def _be_broker(pipe: Connection, folder: Path, upstream_port: int) -> None:
    """Answers each message with the CPU time that it has used."""
    init_simulated_broker(folder)
    async with support.running(folder, SimpleNamespace(port=upstream_port)) as stage:
        await stage.allow(max_requests=10**9, max_bytes=10**12)
        pipe.send((stage.address[1], stage.broker.identity, stage.token))
        while await asyncio.to_thread(pipe.recv):
            pipe.send(time.process_time())


@contextmanager
def _forked(part: Callable, *arguments: object) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(part(theirs, *arguments))
    )
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


class _Client(http.client.HTTPConnection):
    def __init__(self, port: int, tls: ssl.SSLContext, key: str) -> None:
        super().__init__(HOST)
        self.sock = tls.wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname=HOST
        )
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.auto_open, self._key = False, key  # a closed connection is an error

    def post(self, target: str, body: bytes = BODY) -> http.client.HTTPResponse:
        self.request("POST", target, body, {"Authorization": f"Bearer {self._key}"})
        response = self.getresponse()
        assert response.status == 200, response.read()
        return response

    def requests(self, calls: int, gap: float = 0, body: bytes = BODY) -> Iterator[float]:
        for _ in range(calls):
            began = time.monotonic()
            assert self.post("/v1/chat", body).read() == BODY
            yield time.monotonic() - began
            if gap:
                time.sleep(gap)

    def spaced(self, calls: int, body: bytes = BODY) -> Iterator[float]:
        """With a pause after each, in which the relay finishes opening its next connection."""
        return self.requests(calls, GAP, body)

    def chunks(self, calls: int) -> Iterator[float]:
        for line in self.post(f"/v1/chat?stream={calls}"):
            if line.strip():
                yield time.monotonic() - float(line.split()[2].rstrip(b","))


def _fsync_ms(folder: Path) -> float:
    times = []
    with open(folder / "probe", "wb", buffering=0) as file:
        for _ in range(50):
            file.write(bytes(4096))
            began = time.monotonic()
            os.fsync(file.fileno())
            times.append(time.monotonic() - began)
    return 1000 * median(times)


async def run(bench: Bench) -> None:
    """Each round has a hundred calls of each kind, and its figure is their median."""
    calls = 3 if bench.quick else 100

    def broker_cpu() -> float:
        broker.send(True)
        return broker.recv()

    def timed(name: str, kind: Callable[..., Iterator[float]], client: _Client) -> Figures:
        before = broker_cpu()
        times = [1000 * each for each in kind(client, calls)]
        figures = {f"{name}, ms": median(times), f"{name}, p99 ms": percentile(times, 0.99)}
        if client is relayed:
            figures[f"{name}, the broker's CPU ms"] = 1000 * (broker_cpu() - before) / calls
        return figures

    bench.note("fsync, ms", "the audit log's disk", _fsync_ms(bench.folder))
    with ExitStack() as stack:
        enter = stack.enter_context
        upstream_port = enter(_forked(_be_upstream)).recv()
        broker = enter(_forked(_be_broker, bench.folder / "broker", upstream_port))
        port, identity, token = broker.recv()
        own_tls = ssl.create_default_context(cadata=UPSTREAM_CA.certificate_pem)
        direct = enter(closing(_Client(upstream_port, own_tls, KEY)))
        relayed = enter(closing(_Client(port, support.trusting_relay(identity, HOST), token)))
        for kind in (_Client.requests, _Client.spaced, _Client.chunks):
            trial = partial(timed, kind.__name__, kind)
            await bench.compare(
                {"direct": partial(trial, direct), "relayed": partial(trial, relayed)}
            )
        kinds = {"no body": partial(_Client.spaced, body=b""), "a body": _Client.spaced}
        await bench.compare({on: partial(timed, "relayed", kinds[on], relayed) for on in kinds})
