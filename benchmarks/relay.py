"""What the relay adds to a request and to a streamed chunk: `python -m benchmarks.relay`.

Client, broker and upstream are three processes, with TLS on loopback, which the client keeps alive.
Both budgets are set, and the audit log is on disk. Each round times the same calls direct and
relayed. An optional argument is the number of rounds. Exits 1 if a target is missed.
"""

import asyncio
import http.client
import multiprocessing
import os
import socket
import ssl
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from aiohttp import web

from enclave.bench.stats import paired_ratio, percentile
from enclave.host.simulation import init_simulated_broker
from tests.attest.relay import support
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, Upstream

TARGET_MS = 2.0
CALLS = 100  # requests, and chunks, in each round
PAUSE = 0.003  # between chunks, so that each travels alone
GAP = 0.01  # between spaced requests
BODY = b'{"messages": "%s"}' % (b"word " * 200)
EVENT = b'data: {"sent": %f, "choices": [{"delta": {"content": "word"}}]}\n\n'


async def answer(request):
    await request.read()
    if "stream" not in request.query:
        return web.Response(body=BODY)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(CALLS):
        await asyncio.sleep(PAUSE)
        await response.write(EVENT % time.monotonic())  # every process shares this clock
    return response


async def be_upstream(pipe):
    async with Upstream(HOST) as upstream:
        upstream.reply = answer
        pipe.send(upstream.port)
        await asyncio.to_thread(pipe.recv)


async def be_broker(pipe, folder, upstream_port):
    """Answers each message with the CPU time that it has used."""
    init_simulated_broker(folder)
    async with support.running(folder, SimpleNamespace(port=upstream_port)) as stage:
        await stage.allow(max_requests=10**9, max_bytes=10**12)
        pipe.send((stage.address[1], stage.broker.identity, stage.token))
        while await asyncio.to_thread(pipe.recv):
            pipe.send(time.process_time())


@contextmanager
def forked(part, *arguments):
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


class Client(http.client.HTTPConnection):
    def __init__(self, port, tls, key):
        super().__init__(HOST)
        self.sock = tls.wrap_socket(
            socket.create_connection(("127.0.0.1", port)), server_hostname=HOST
        )
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.auto_open, self._key = False, key  # a closed connection is an error

    def post(self, target, body=BODY):
        self.request("POST", target, body, {"Authorization": f"Bearer {self._key}"})
        response = self.getresponse()
        assert response.status == 200, response.read()
        return response

    def requests(self):
        for _ in range(CALLS):
            began = time.monotonic()
            assert self.post("/v1/chat").read() == BODY
            yield time.monotonic() - began

    def spaced(self):
        """With a pause after each, in which the relay finishes opening its next connection."""
        for each in self.requests():
            yield each
            time.sleep(GAP)

    def chunks(self):
        for line in self.post("/v1/chat?stream"):
            if line.strip():
                yield time.monotonic() - float(line.split()[2].rstrip(b","))


def fsync_ms(folder):
    times = []
    with open(folder / "probe", "wb", buffering=0) as file:
        for _ in range(50):
            file.write(bytes(4096))
            began = time.monotonic()
            os.fsync(file.fileno())
            times.append(time.monotonic() - began)
    return 1000 * median(times)


def compare(kind, direct, relayed, cpu, rounds):
    """Print one line, and return the milliseconds added."""
    straight, through, spent = [], [], []
    for _ in range(rounds + 1):
        straight.append([1000 * each for each in kind(direct)])
        before = cpu()
        through.append([1000 * each for each in kind(relayed)])
        spent.append(1000 * (cpu() - before) / CALLS)
    base, ours = ([median(each) for each in times[1:]] for times in (straight, through))
    added = median(a - b for a, b in zip(ours, base, strict=True))
    slow = percentile([each for times in through[1:] for each in times], 0.99)
    print(
        f"{kind.__name__:9} direct {median(base):.2f} ms, relayed {median(ours):.2f} ms "
        f"({paired_ratio(ours, base).median:.1f}x, p99 {slow:.2f}), added {added:.2f} ms; "
        f"the broker's CPU {median(spent[1:]):.2f} ms each"
    )
    return added


def cost_of_a_body(relayed, cpu, rounds):
    """A call with a body gives up its upstream connection. One with none, in turn, keeps it."""
    times, spent = {BODY: [], b"": []}, {BODY: [], b"": []}
    for _ in range(rounds):
        for body in times:
            before, taken = cpu(), []
            for _ in range(CALLS // 5):
                began = time.monotonic()
                assert relayed.post("/v1/chat", body).read() == BODY
                taken.append(time.monotonic() - began)
                time.sleep(GAP)
            times[body].append(median(taken))
            spent[body].append(cpu() - before)
    latency, work = (paired_ratio(each[BODY], each[b""]) for each in (times, spent))
    print(f"a body    {latency.median:.2f}x the time of none, {work.median:.2f}x the broker's CPU")


def main(rounds="15"):
    with tempfile.TemporaryDirectory() as top, forked(be_upstream) as upstream:
        folder, upstream_port = Path(top), upstream.recv()
        print(
            f"{rounds} rounds of {CALLS}, {os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}, "
            f"fsync {fsync_ms(folder):.2f} ms"
        )
        with forked(be_broker, folder / "broker", upstream_port) as broker:
            port, identity, token = broker.recv()

            def cpu():
                broker.send(True)
                return broker.recv()

            own_tls = ssl.create_default_context(cadata=UPSTREAM_CA.certificate_pem)
            with (
                closing(Client(upstream_port, own_tls, KEY)) as direct,
                closing(Client(port, support.trusting_relay(identity, HOST), token)) as relayed,
            ):
                kinds = Client.requests, Client.spaced, Client.chunks
                worst = max(compare(kind, direct, relayed, cpu, int(rounds)) for kind in kinds)
                cost_of_a_body(relayed, cpu, 5 * int(rounds))
    print(f"Adds under {TARGET_MS:g} ms to each: {'yes' if worst < TARGET_MS else 'NO'}")
    return int(worst >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
