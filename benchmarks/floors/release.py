"""What no broker can leave out of a release.

That is a TLS handshake and three replies; the verification of two quotes; the signatures of a lease
and a token; the secret's encryption; and two signed, durable records, whose commits are shared by
the requests that arrive together. `bare` and `on_listener` do no more. `with_formats` adds what the
protocol and the store's format require. None has a policy, or acts on what it reads.
"""

import asyncio
import gc
import hashlib
import os
import selectors
import socket
import sqlite3
import ssl
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from attest.base.certificates import Credential
from attest.broker.http.listener import Certificates, Listener, Peer
from attest.broker.store.batches import Batches
from attest.broker.store.encryption import digest
from attest.broker.store.schema import json_text
from attest.broker.store.sqlite import PRAGMAS
from attest.evidence.binding import read_additional
from attest.evidence.messages import Attestation, Hello, decode
from attest.wire import jwe, kbs
from attest.wire.encoding import b64, b64url, unb64url
from attest.wire.keys import from_jwk
from benchmarks.floors import ES256, KEY, LOOPBACK, Log, read_message

_PUBLIC, _SIGNATURE = KEY.public_key(), KEY.sign(b"quote", ES256)


def _answer(path: str, body: bytes, session: dict, secret: bytes) -> bytes:
    if path == kbs.AUTH_PATH:
        return b'{"nonce": "0"}'
    if path != kbs.ATTEST_PATH:
        return msgspec.json.encode(jwe.encrypt(secret, session.pop("key")))
    session["key"] = from_jwk(msgspec.json.decode(body)["runtime-data"]["tee-pubkey"])
    for _ in range(2):
        _PUBLIC.verify(_SIGNATURE, b"quote", ES256)
        KEY.sign(b"statement", ES256)
    return b"{}"


def _certificates() -> tuple[Certificates, str]:
    ca = Credential.create("Floor", ca=True)
    gc.freeze()  # as the broker does
    return Certificates(ca, [kbs.BROKER_NAME]), ca.certificate_pem


def bare(announce: Callable, path: Path, secret: bytes) -> None:
    """With no event loop and no HTTP parser."""
    (certificates, root), log = _certificates(), Log(path)
    listener, waiting = socket.create_server(LOOPBACK), selectors.DefaultSelector()
    waiting.register(listener, selectors.EVENT_READ)
    announce((listener.getsockname(), root))
    tls = certificates.context()
    while True:
        replies, must_commit = [], False
        for (ready, _, _, session), _ in waiting.select():
            if ready is listener:
                (plain := listener.accept()[0]).setblocking(False)
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                new = tls.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
                waiting.register(new, selectors.EVENT_READ, {})
                continue
            with suppress(ssl.SSLWantReadError):  # reading also does the handshake
                head, body = read_message(ready)
                if not head:
                    waiting.unregister(ready).fileobj.close()
                    continue
                target = head.split()[1].decode()
                must_commit |= target != kbs.AUTH_PATH
                replies.append((ready, _answer(target, body, session, secret)))
        if must_commit:
            log.commit()
        for ready, reply in replies:
            ready.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply))


def on_listener(announce: Callable, path: Path, secret: bytes) -> None:
    """On asyncio's TLS and aiohttp, within the limits of the broker's listener."""
    log = Log(path)
    _listen(announce, partial(_answer, secret=secret), lambda _: log.commit())


def with_formats(announce: Callable, path: Path, secret: bytes, store: Path, reply: dict) -> None:
    """On that listener too. `store` is a broker's, after the release in which it sent `reply`."""
    formats = _Formats(path, secret, store, reply)
    _listen(announce, formats.answer, formats.commit)


def _listen(announce: Callable, answer: Callable, commit: Callable[[list], None]) -> None:
    async def commit_batch(sessions: list) -> list:
        commit(sessions)
        return [(None, None)] * len(sessions)

    async def handle(request: web.BaseRequest, peer: Peer) -> web.Response:
        body = await peer.read_body(request, kbs.MAX_MESSAGE_BYTES)
        reply = answer(request.path, body, vars(peer))
        if request.path != kbs.AUTH_PATH:
            await commits.submit(vars(peer))
        return web.Response(body=reply)

    async def serve() -> None:
        announce((await Listener(handle, certificates).start(LOOPBACK), root))
        await asyncio.Event().wait()

    (certificates, root), commits = _certificates(), Batches(commit_batch, 256)
    gc.set_threshold(5000)
    asyncio.run(serve())


class _Formats:
    """Parses and hashes the evidence, and writes a release's rows to a copy of a real store.

    Its rows and claims are a real release's, encoded again. It reads nothing from the store, and
    has no savepoints or cookies, since a broker could get by with few of those.
    """

    def __init__(self, path: Path, secret: bytes, store: Path, reply: dict) -> None:
        self._db = db = sqlite3.connect(path, isolation_level=None)
        with closing(sqlite3.connect(store)) as source:
            source.backup(db)
        for pragma in PRAGMAS:
            db.execute(f"PRAGMA {pragma}")
        self._secret, read = secret, msgspec.json.decode
        [(_, _, self._agent, _, lease, self._platform)] = db.execute("SELECT * FROM leases")
        self._lease = read(lease)
        self._opening = read(db.execute("SELECT opening FROM runs").fetchone()[0])
        release, attest = db.execute("SELECT * FROM audit ORDER BY number DESC LIMIT 2")
        self._records = {"attest": read(attest[1]), "release": read(release[1])}
        self._number, _, self._hash = release
        signed = reply["token"], reply[kbs.EXTENSION]["lease"]
        self._claims = [read(unb64url(statement.split(".")[1])) for statement in signed]

    def answer(self, path: str, body: bytes, session: dict) -> bytes:
        if path == kbs.AUTH_PATH:
            decode(body, Hello)
            return msgspec.json.encode({"nonce": b64(os.urandom(32))})
        if path != kbs.ATTEST_PATH:
            session["step"] = "release"
            return _answer(path, body, session, self._secret)
        sent = decode(body, Attestation)
        nonce, key = sent.runtime_data.nonce, sent.runtime_data.tee_pubkey
        text = sent.tee_evidence.additional_evidence
        session.update(step="attest", nonce=nonce, key=from_jwk(key), id=os.urandom(16).hex())
        hashlib.sha256(bytes.fromhex("".join(read_additional(text).tpm.tpm_quote.pcrs))).digest()
        kbs.tee_report_data(nonce, key, text)
        kbs.tpm_qualifying_data(nonce, key)
        for _ in range(2):
            _PUBLIC.verify(_SIGNATURE, b"quote", ES256)
        return msgspec.json.encode([_signed(claims) for claims in self._claims])

    def commit(self, sessions: list[dict]) -> None:
        run, now = self._db.execute, time.time()
        run("BEGIN IMMEDIATE")
        for session in sessions:
            lease, content = session["id"], json_text(self._lease)
            if session["step"] == "attest":
                run("INSERT INTO burnt VALUES (?, ?)", (session["nonce"], now))
                digest(opening := json_text(self._opening))  # which the lease holds
                run("INSERT INTO runs VALUES (?, ?, NULL, NULL)", (lease, opening))
                row = lease, digest(session["nonce"]), self._agent, now, content, self._platform
                run("INSERT INTO leases VALUES (?, ?, ?, ?, ?, ?)", row)
            else:  # the lease notes what it holds. SQLite would skip a write that changed nothing
                run("UPDATE leases SET content = ? WHERE id = ?", (content + " ", lease))
            record = json_text(self._records[session["step"]])
            self._number, self._hash = self._number + 1, digest(self._hash + record)
            run("INSERT INTO audit VALUES (?, ?, ?)", (self._number, record, self._hash))
        head = _signed({"number": self._number, "hash": self._hash})
        run("UPDATE settings SET value = ? WHERE name = 'audit-head'", (head,))
        run("COMMIT")


def _signed(claims: object) -> str:
    text = b64url(msgspec.json.encode(claims))
    r, s = decode_dss_signature(KEY.sign(text.encode(), ES256))
    return f"{text}.{b64url(r.to_bytes(32) + s.to_bytes(32))}"
