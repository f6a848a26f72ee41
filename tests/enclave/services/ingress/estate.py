"""A real broker and a runner on a loop of their own, so that tests can use blocking clients."""

import asyncio
import socket
import ssl
import threading
from contextlib import AsyncExitStack, contextmanager
from functools import cached_property
from itertools import count

from msgspec.structs import replace

from attest.broker import open_broker, serve
from attest.policy.parse import read_grant
from enclave.backends.seam import Signing
from enclave.builder.build import build
from enclave.dev.first_run import enrol_this_machine
from enclave.host.identity import Enrolment
from enclave.host.simulation import SIMULATED_CHIP_TERMS, init_simulated_broker, simulated_chip
from enclave.host.vm.paravisor import paravisor_of
from enclave.manifest import load_manifest
from enclave.run.runner import Runner
from tests.agents import probe, write_agent
from tests.enclave.vm.processes import UNBOOTED, rented_vms

NAME = "triage.example.com"
PORT = 8000
QUICK = {"renew": "1s", "lifetime": "20s"}

# Each connection's first line chooses what the server does. It tells of each ending on stdout.
SERVER = """
import socket, sys, threading, time, enclave_agent

def talk(connection, peer):
    with connection, connection.makefile("rb") as lines:
        try:
            word = lines.readline().strip()
            if word == b"who":
                connection.sendall(repr(enclave_agent.caller(peer)).encode())
            elif word == b"peer":
                connection.sendall(repr(peer).encode())
            elif word == b"count":
                connection.sendall(b"%d" % len(lines.read()))
            elif word == b"first":
                connection.sendall(b"done")
                connection.shutdown(socket.SHUT_WR)
                print("then", lines.read())
            elif word.startswith(b"GET "):
                connection.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 2\\r\\n\\r\\nok")
                print(word.decode(), "ended", len(lines.read()))
            elif word == b"flood":
                while True:
                    connection.sendall(bytes(65536))
            elif word == b"last":
                connection.sendall(bytes(3_000_000))
                __import__("os")._exit(0)
            else:
                while data := lines.read1():
                    connection.sendall(data)
        except OSError as error:
            print(word.decode(), type(error).__name__)

time.sleep(float(sys.argv[1]) if sys.argv[1:] else 0)
with socket.create_server(("127.0.0.1", 8000), backlog=1024) as server:
    while True:
        threading.Thread(target=talk, args=server.accept(), daemon=True).start()
"""


class Running:
    """A run that goes on until `stop`."""

    def __init__(self, estate):
        self.estate, self.stopping = estate, asyncio.Event()
        self.published, self.output = threading.Event(), bytearray()

    def write(self, data):
        self.output += data
        return len(data)

    def flush(self):
        pass

    def note(self, published):
        self.addresses = [each.address for each in published]
        self.address = self.addresses[0]
        self.published.set()

    def stop(self):
        self.estate.loop.call_soon_threadsafe(self.stopping.set)
        return self.future.result(60)

    def connect(self, context, first=b"", **options):
        plain = socket.create_connection(self.address, timeout=60)
        tls = context.wrap_socket(plain, server_hostname=NAME, **options)
        tls.sendall(first)
        return tls

    def ask(self, context, word):
        """All that the server answers, or nothing if the connection is refused."""
        try:
            with self.connect(context, word + b"\n") as tls, tls.makefile("rb") as reply:
                return reply.read().decode()
        except (ssl.SSLError, ConnectionError):
            return ""

    def refusals(self):
        """Stop, and give the denials' reasons and subjects."""
        return {(each.name, each.host) for each in self.stop().report.denials if each.name}


class Estate:
    def __init__(self, folder):
        self.folder, self.loop, self._numbers = folder, asyncio.new_event_loop(), count()
        self._thread = threading.Thread(target=self.loop.run_forever)
        self._held = AsyncExitStack()
        self.identity = init_simulated_broker(folder / "broker")

    def __enter__(self):
        self._thread.start()
        self.wait(self._open())
        return self

    def __exit__(self, *_):
        self.wait(self._held.aclose())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _open(self):
        folder, enter = self.folder / "broker", self._held.enter_async_context
        await enrol_this_machine(self.folder, folder, has_platform=False)
        self.broker = await enter(open_broker(folder, own_key=True))
        self.url = (await enter(serve(self.broker, ("127.0.0.1", 0)))).url
        self.root = await self.broker.services_root()

    def wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()

    @cached_property
    def vms(self):
        """Each is the VM's own runner, as a process that never boots."""
        folder, enrolment = self.folder / "broker", Enrolment(self.folder, self.identity)
        enrolment.save(replace(enrolment.load(), chip=self.wait(simulated_chip(folder))))
        vms = self._held.enter_context(rented_vms(self.folder, folder / "identity.json"))
        self.boot = {**UNBOOTED, "paravisor": paravisor_of(vms.options.firmware)}
        return vms

    def client_file(self, name):
        path = self.folder / f"{name}-{next(self._numbers)}.pem"
        pem = self.wait(self.broker.add_client(name)).pem
        path.write_bytes(pem if isinstance(pem, bytes) else pem.encode())
        return path

    def context(self, client=None):
        context = ssl.create_default_context(cadata=self.root)
        if client:
            context.load_cert_chain(self.client_file(client))
        return context

    def build(self, name="triage", backend="sim", grant=QUICK, agent=None, **sections):
        folder = self.folder / f"agent-{next(self._numbers)}"
        head = {"name": name, **(agent or {})}
        manifest = write_agent(folder, agent=head, attestation={"tpm": False}, **sections)
        options = {"broker": self.identity, "backend": "sim" if backend == "vm" else backend}
        signing = Signing(default_key=self.folder / "signing-key.pem")
        path = folder.with_suffix(".bundle")
        built = self.wait(build(load_manifest(manifest), path, signing=signing, **options))
        table = built.config.grant_table(built.measurement) | grant
        if backend == "vm":
            self.vms  # noqa: B018 (enrols the chip)
            table |= {"tee": "azure-snp", **self.boot, **SIMULATED_CHIP_TERMS}
        self.wait(self.broker.allow(read_grant(table)))
        return built.path, backend

    def start(self, built, code=SERVER, *args, publish=(), connect_to=(), **options):
        (bundle, backend), running = built, Running(self)

        async def run():
            where = {"brokers": [self.url], "home": self.folder, "backend": backend}
            if backend == "vm":
                where["vm"] = self.vms.options
            async with Runner(connect_to=connect_to, **where) as running.runner:
                return await running.runner.run(
                    bundle,
                    args=[*probe(code), *args],
                    publish=publish,
                    on_published=running.note,
                    stop=running.stopping,
                    stdout=running,
                    **options,
                )

        running.future = asyncio.run_coroutine_threadsafe(run(), self.loop)
        running.future.add_done_callback(lambda _: running.published.set())
        return running

    @contextmanager
    def serving(self, built, *words, publish=(f"127.0.0.1:0:{PORT}",), **options):
        running = self.start(built, *words, publish=publish, **options)
        try:
            running.published.wait()
            yield running
        finally:
            result = running.stop()
            print(result.report.reason, result.stderr.decode(), running.output.decode())


def listening(allow=("client:ops",), **keys):
    who = {"allow": list(allow)} if allow else {"public": True}
    return [{"port": PORT, "names": [NAME], **who, **keys}]
