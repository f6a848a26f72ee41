"""What no relay can leave out: TLS on both sides, and a signed, durable record before a call.

There is no token, lease, rule or budget, and nothing is screened or scrubbed.
"""

import asyncio
import gc
import socket
import sqlite3
import ssl
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from attest.base.certificates import Credential
from attest.base.net.connect_to import ConnectTo
from attest.base.net.relayed import RelayRule
from attest.broker.http.listener import Certificates, Listener, Peer
from attest.relay.body import MAX_WHOLE
from attest.relay.screening import DROPPED, HOP_BY_HOP, Screened
from attest.relay.upstream import Upstreams
from benchmarks.floors import ES256, KEY, LOOPBACK, Log, read_message
from enclave.bench.broker.upstream import HOST
from enclave.guest.link import connect

_YIELD = 0.0002  # seconds, so that the client need not wait for this CPU
_SPARES = 2  # so that our half of one handshake overlaps the upstream's half of another


def bare(announce: Callable, path: Path, port: int, root: str, reuses: bool = False) -> None:
    """For one client, with no event loop, no HTTP parser and no database.

    Unless it `reuses` one, each upstream connection is replaced in a thread, while calls go on.
    """
    ca, log = Credential.create("Floor", ca=True), Log(path)
    listener, trust = socket.create_server(LOOPBACK), ssl.create_default_context(cadata=root)

    def open_upstream(used: ssl.SSLSocket | None = None) -> ssl.SSLSocket:
        if used:
            time.sleep(_YIELD)
            used.close()
        return trust.wrap_socket(connect((LOOPBACK[0], port), None), server_hostname=HOST)

    threads = ThreadPoolExecutor(_SPARES)
    spares = deque(threads.submit(open_upstream) for _ in range(_SPARES))
    announce((listener.getsockname()[1], ca.certificate_pem))
    plain = listener.accept()[0]
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client = Certificates(ca, [HOST]).context().wrap_socket(plain, server_side=True)
    while (request := read_message(client))[0]:
        log.commit()
        upstream = spares[0].result()
        upstream.sendall(b"\r\n\r\n".join(request))
        client.sendall(b"\r\n\r\n".join(read_message(upstream)))
        if not reuses:
            spares.append(threads.submit(open_upstream, spares.popleft().result()))


def on_libraries(announce: Callable, path: Path, port: int, root: str) -> None:
    """On the broker's listener and the relay's aiohttp client, with one row committed to SQLite."""
    ca, log = Credential.create("Floor", ca=True), sqlite3.connect(path, isolation_level=None)
    log.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE log (head)")
    # Past the first checkpoint the WAL is written in place, which is quicker than extending it.
    log.execute("INSERT INTO log VALUES (zeroblob(5000000))")
    rule = RelayRule(host=HOST, allow=("POST /**",), ca=root)
    upstreams = Upstreams([ConnectTo(HOST, rule.port, LOOPBACK[0], port)])

    async def handle(request: web.BaseRequest, peer: Peer) -> web.Response:
        body = await peer.read_body(request, MAX_WHOLE)
        log.execute("INSERT INTO log VALUES (?)", [KEY.sign(b"head", ES256)])
        headers = [each for each in request.headers.items() if each[0].lower() not in DROPPED]
        call = Screened(HOST, rule.port, request.method, request.raw_path, "", headers, len(body))
        async with await upstreams.send(rule, call, body, lambda: None) as reply:
            passed = [each for each in reply.headers.items() if each[0].lower() not in HOP_BY_HOP]
            return web.Response(status=reply.status, headers=passed, body=await reply.read())

    async def serve() -> None:
        _, listening = await Listener(handle, Certificates(ca, [HOST])).start(LOOPBACK)
        announce((listening, ca.certificate_pem))
        await asyncio.Event().wait()

    gc.freeze()  # as the broker does
    gc.set_threshold(5000)
    asyncio.run(serve())
