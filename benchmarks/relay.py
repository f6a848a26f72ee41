"""What the relay adds to a request and to a streamed chunk.

Client, broker and upstream are three processes, with TLS on loopback, which the client keeps alive.
Both budgets are set, and the audit log is on disk. Each round times the same calls direct and
relayed. A call with a body takes a new upstream connection, so it is also compared with one that
has none.

A chat completion is also relayed in turn plainly, with its tokens counted, and signed for AWS. The
last two may each add at most 1 ms to the first.
"""

import asyncio
import http.client
import json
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
from enclave.bench.results import Target
from enclave.bench.rounds import percentile
from enclave.host.simulation import init_simulated_broker
from tests.attest.broker.harness import AGENT, grant
from tests.attest.relay import support
from tests.attest.relay.meaning.providers import chat
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, Upstream

ROUNDS = 15
PAUSE = 0.003  # between chunks, so that each travels alone
GAP = 0.01  # between spaced requests
BODY = b'{"messages": "%s"}' % (b"word " * 200)
EVENT = b'data: {"sent": %f, "choices": [{"delta": {"content": "word"}}]}\n\n'
CHAT = "/v1/chat/completions"
ASK = {
    "model": "small",
    "max_tokens": 200,
    "messages": [{"role": "user", "content": "word " * 200}],
}
[COMPLETION] = chat(ASK, "word " * 200)[1]
SECRETS = {  # each with its value, and what its rule has besides the budgets
    "key": (KEY, {}),
    "counted": (KEY, {"models": ("small",), "max_tokens": 10**12}),
    "signed": (
        json.dumps({"AccessKeyId": "AKID" + "A" * 16, "SecretAccessKey": KEY}),
        {"kind": "aws-sigv4", "region": "eu-central-1", "service": "bedrock"},
    ),
}
ADDED = Target("", "at most", 1.0)  # ms


async def _answer(request: web.Request) -> web.StreamResponse:
    await request.read()
    if request.path == CHAT:
        return web.Response(body=COMPLETION, content_type="application/json")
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
        usual = {"allow": ("POST /v1/**",), "max_requests": 10**9, "max_bytes": 10**12}
        rules = {name: support.rule(**usual, **keys) for name, (_, keys) in SECRETS.items()}
        # Nothing renews the lease, and a whole run outlasts the usual one.
        await stage.broker.allow(grant(tpm=False, secrets=tuple(rules), relay=rules, lifetime=3600))
        for name, (value, _) in SECRETS.items():
            await stage.broker.set_secret(AGENT, name, value.encode())
        guest = await stage.guest(secrets=tuple(rules))
        tokens = {name: await support.token_of(guest, name) for name in rules}
        pipe.send((stage.address[1], stage.broker.identity, tokens))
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
    def __init__(self, port: int, tls: ssl.SSLContext, authorization: str) -> None:
        super().__init__(HOST)
        self.sock = tls.wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname=HOST
        )
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.auto_open, self._authorization = (
            False,
            authorization,
        )  # a closed connection is an error

    def post(self, target: str, body: bytes = BODY) -> http.client.HTTPResponse:
        headers = {"Authorization": self._authorization, "Content-Type": "application/json"}
        self.request("POST", target, body, headers)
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

    def completions(self, calls: int) -> Iterator[float]:
        body = json.dumps(ASK).encode()
        for _ in range(calls):
            began = time.monotonic()
            assert self.post(CHAT, body).read() == COMPLETION
            yield time.monotonic() - began
            time.sleep(GAP)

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


async def run(bench: Bench, *, added: bool = False) -> None:
    """Each round has a hundred calls of each kind, and its figure is their median.

    With `added`, measure only what signing and counting tokens add.
    """
    calls = 3 if bench.quick else 100

    def broker_cpu() -> float:
        broker.send(True)
        return broker.recv()

    def timed(name: str, kind: Callable[..., Iterator[float]], client: _Client) -> Figures:
        before = broker_cpu()
        times = [1000 * each for each in kind(client, calls)]
        figures = {f"{name}, ms": median(times), f"{name}, p99 ms": percentile(times, 0.99)}
        if client is not direct:
            figures[f"{name}, the broker's CPU ms"] = 1000 * (broker_cpu() - before) / calls
        return figures

    bench.note("fsync, ms", "the audit log's disk", _fsync_ms(bench.folder))
    with ExitStack() as stack:
        enter = stack.enter_context
        upstream_port = enter(_forked(_be_upstream)).recv()
        broker = enter(_forked(_be_broker, bench.folder / "broker", upstream_port))
        port, identity, tokens = broker.recv()
        own_tls = ssl.create_default_context(cadata=UPSTREAM_CA.certificate_pem)
        direct = enter(closing(_Client(upstream_port, own_tls, f"Bearer {KEY}")))
        tls = support.trusting_relay(identity, HOST)
        relayed = enter(closing(_Client(port, tls, f"Bearer {tokens['key']}")))
        if not added:
            for kind in (_Client.requests, _Client.spaced, _Client.chunks):
                trial = partial(timed, kind.__name__, kind)
                await bench.compare(
                    {"direct": partial(trial, direct), "relayed": partial(trial, relayed)}
                )
            kinds = {"no body": partial(_Client.spaced, body=b""), "a body": _Client.spaced}
            await bench.compare({on: partial(timed, "relayed", kinds[on], relayed) for on in kinds})

        scope = f"{tokens['signed']}/20300101/eu-central-1/bedrock/aws4_request"
        signature = f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature={0:064}"
        clients = {
            "plain": relayed,
            "token-counted": enter(closing(_Client(port, tls, f"Bearer {tokens['counted']}"))),
            "aws-sigv4": enter(closing(_Client(port, tls, signature))),
        }
        trial = partial(timed, "completions", _Client.completions)
        taken = await bench.take({on: partial(trial, client) for on, client in clients.items()})
    for measure, samples in taken.items():
        bench.report(measure, samples)
    plain = taken["completions, ms"].pop("plain")
    for on, times in taken["completions, ms"].items():
        more = median(ours - theirs for ours, theirs in zip(times, plain, strict=True))
        bench.report("added to a plain relayed call, ms", {on: [more]}, ADDED)
