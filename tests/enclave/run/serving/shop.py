"""A service, its owner and its host, driven by the commands that users type."""

import asyncio
import http.client
import json
import os
import socket
import ssl
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from itertools import count

import httpx2
import msgspec

from attest.broker import open_broker
from attest.policy.parse import read_grant
from enclave.building import build as build_bundle
from tests.agents import write_agent
from tests.deployment import Deployment
from tests.support import ENCLAVE, eventually

# It dies at once of SIGTERM, so only the drain can save a request that is under way.
SERVER = """
import http.server, os, sqlite3, sys, threading, time

BUILD = os.environ["BUILD"]
if BUILD == "crashes":
    sys.exit(7)
if BUILD == "hangs":
    time.sleep(3600)
place = "/state/notes.db" if os.path.isdir("/state") else ":memory:"
notes = sqlite3.connect(place, check_same_thread=False, isolation_level=None)
turn = threading.Lock()
notes.execute("CREATE TABLE IF NOT EXISTS notes (word)")

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        word = self.rfile.read(int(self.headers["Content-Length"])).decode()
        with turn:
            notes.execute("INSERT INTO notes VALUES (?)", [word])
        if self.path == "/kept":
            __import__("enclave_agent").checkpoint()
        self.answer(BUILD)

    def do_GET(self):
        if self.path.startswith("/slow/"):
            print("slow", flush=True)
            time.sleep(float(self.path[6:]))
        with turn:
            self.answer(" ".join(word for word, in notes.execute("SELECT word FROM notes")))

    def answer(self, text):
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass

http.server.ThreadingHTTPServer.request_queue_size = 64
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
STATE = [{"path": "/state", "mode": "write", "sealed": True}]
PATIENCE = 120  # seconds


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Shop(Deployment):
    @contextmanager
    def opened(self):
        self._built, self._runners, self._numbers = {}, [], count()
        self.as_owner("broker", "ca", "-o", "ca.pem")
        self.as_owner("broker", "client", "add", "ops", "-o", "ops.pem")
        self.tls = ssl.create_default_context(cafile=self.owner / "ca.pem")
        self.tls.load_cert_chain(self.owner / "ops.pem")
        with self.serving() as self.url:
            self.enrol(self.url)
            yield

    def build(self, name, build, *, files=(), backend=None, limits=None, **agent):
        """An allowed bundle, and its measurement."""
        if (name, build) not in self._built:
            manifest = write_agent(
                self.owner / f"{name}-{build}",
                SERVER,
                agent={"name": "shop", "host_args": False, "env": {"BUILD": build}, **agent},
                listen=[{"port": 8000, "names": ["127.0.0.1"], "allow": ["client:ops"]}],
                attestation={"tpm": False},
                files=list(files),
                limits=limits or {},
            )
            file, identity = self.host / f"{name}-{build}.bundle", self.broker / "identity.json"
            made = asyncio.run(build_bundle(manifest, file, broker=identity, backend=backend))
            self.admin("allow", read_grant(made.config.grant_table(made.measurement)))
            self._built[name, build] = file, made.measurement
        return self._built[name, build]

    def admin(self, operation, *positional, **named):
        """In this process, since each command costs most of a second."""

        async def call():
            async with open_broker(self.broker) as broker:
                return await getattr(broker, operation)(*positional, **named)

        return asyncio.run(call())

    def order(self, *builds, options=()):
        codes = [word for _, measurement in builds for word in ("--measurement", measurement)]
        return self.as_owner("broker", "order", "create", "shop", *codes, *options).strip()

    def runs_of(self, order):
        return msgspec.to_builtins(self.admin("order", order).runs)

    def start(self, bundle, *words, **options):
        self._runners.append(Runner(self, next(self._numbers), bundle, words, **options))
        return self._runners[-1]

    def end_runners(self):
        while self._runners:
            runner = self._runners.pop()
            runner.process.kill()
            runner.process.wait()
            print(runner.log.read_text())


class Runner:
    """`enclave run`, at a port of its own or on a socket that is passed as systemd passes it."""

    def __init__(self, shop, number, bundle, words, *, port=None, listener=None):
        self.shop, self.probes = shop, free_port()
        self.port = listener.getsockname()[1] if listener else port or free_port()
        self.log, self._report = (shop.host / f"{number}.{kind}" for kind in ("log", "json"))
        publish = "systemd:8000" if listener else f"127.0.0.1:{self.port}:8000"
        command = [*ENCLAVE, "run", bundle, "--broker", shop.url, "--publish", publish, *words]
        command += ["--health", f"127.0.0.1:{self.probes}", "--report", self._report]
        if listener:
            activate = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'
            command = ["sh", "-c", activate, "sh", *command]
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | {name: str(value) for name, value in shop.host_env.items()},
                stdin=listener or subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def probe(self, path="/ready"):
        with closing(http.client.HTTPConnection("127.0.0.1", self.probes)) as connection:
            try:
                connection.request("GET", path)
                return connection.getresponse().status
            except ConnectionError:
                return None

    def ready(self, path="/ready"):
        def is_settled():
            time.sleep(0.05)
            return self.process.poll() is not None or self.probe(path) == 200

        eventually(is_settled, PATIENCE)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def report(self):
        self.process.wait(PATIENCE)
        return json.loads(self._report.read_text())

    def stop(self):
        self.process.terminate()
        return self.report()

    def connection(self):
        return http.client.HTTPSConnection(
            "127.0.0.1", self.port, context=self.shop.tls, timeout=PATIENCE
        )

    def ask(self, method="GET", path="/", body=None):
        connection = self.connection()
        try:
            connection.request(method, path, body)
            return connection.getresponse().read().decode()
        finally:
            connection.close()


class Load:
    """Clients that write all the time and never retry. Two keep their connections alive."""

    def __init__(self, runner):
        self.runner = runner  # a test may point this elsewhere, as a Service's endpoints change
        self.written, self.failures, self.builds = [], [], []
        self._stop, self._words = threading.Event(), count()
        clients = self._with_httpx, self._with_http_client, self._with_new_connections
        self._threads = [threading.Thread(target=client) for client in clients]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.goes_on()
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.goes_on()
        finally:
            self._stop.set()
            for thread in self._threads:
                thread.join()

    def goes_on(self):
        enough = len(self.written) + 30
        eventually(lambda: len(self.written) >= enough or self.failures, PATIENCE)

    def _repeat(self, post):
        while not self._stop.is_set():
            word = f"w{next(self._words)}"
            try:
                self.builds.append(post(word))
                self.written.append(word)
            except Exception as error:  # noqa: BLE001
                self.failures.append(repr(error))
            time.sleep(0.01)

    def _with_httpx(self):
        with httpx2.Client(verify=self.runner.shop.tls, timeout=PATIENCE, trust_env=False) as own:

            def post(word):
                reply = own.post(f"https://127.0.0.1:{self.runner.port}/", content=word)
                return reply.raise_for_status().text

            self._repeat(post)

    def _with_http_client(self):
        connection = self.runner.connection()

        def post(word):
            connection.port = self.runner.port  # for its next connection
            connection.request("POST", "/", word)
            return connection.getresponse().read().decode()

        self._repeat(post)
        connection.close()

    def _with_new_connections(self):
        self._repeat(lambda word: time.sleep(0.05) or self.runner.ask("POST", "/", word))
