"""A real broker and relay, a guest that attests to it, and an upstream that tests can script."""

import asyncio
import json
import ssl
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from attest.base.certificates import Credential
from attest.base.net.connect_to import ConnectTo
from attest.base.net.relayed import RelayRule
from attest.broker import open_broker, serve
from attest.broker.http.listener import Certificates
from attest.relay.authority import anchor_pem
from attest.wire import jwe, kbs
from enclave.host.simulation import simulation_kit
from sim.sgx.platform import Platform
from tests.attest.broker.harness import AGENT, Clock, Guest, Machine, grant
from tests.support import until

HOST = "api.model.test"
KEY = "sk-real/5d41402abc4b2a76+b9719d911017c592"
LOOPBACK = ("127.0.0.1", 0)
UPSTREAM_CA = Credential.create("The upstream's CA", ca=True)


def rule(**changes):
    usual = {
        "host": HOST,
        "allow": ("POST /v1/chat", "* /v1/files/**"),
        "ca": UPSTREAM_CA.certificate_pem,
    }
    return RelayRule(**usual | changes)


def relaying(**changes):
    return grant(tpm=False, relay={"key": rule(**changes)})


def trusting_relay(identity, *hosts):
    anchors = b"".join(anchor_pem(identity.relay_key, host) for host in hosts)
    context = ssl.create_default_context(cadata=anchors.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


class Upstream:
    """Answers with `reply`, and keeps each request in `seen`."""

    def __init__(self, *hosts, ca=UPSTREAM_CA):
        self._tls = Certificates(ca, hosts).context()
        self.seen, self.bodies = [], []
        self.chunks = asyncio.Queue()
        self.hung_up = asyncio.Event()

    async def __aenter__(self):
        self._web = web.Server(self._handle, access_log=None, handler_cancellation=True)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(self._web, *LOOPBACK, ssl=self._tls)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._web.connections:
            if connection.transport:
                connection.transport.abort()
        await self._web.shutdown(1)

    async def _handle(self, request):
        self.seen.append(request)
        return await self.reply(request)

    async def reply(self, request):
        self.bodies.append(await request.content.read())
        return web.Response(text="fine")

    async def stream(self, request):
        """A reply that sends whatever is put in `chunks`, up to None."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            while (chunk := await self.chunks.get()) is not None:
                await response.write(chunk)
        except asyncio.CancelledError:
            self.hung_up.set()
            raise
        return response

    def reply_with(self, raw):
        async def reply(request):
            request.transport.write(raw)
            request.transport.close()
            return web.Response()

        self.reply = reply


class Stage:
    def __init__(self, folder, upstream, hosts="*.test"):
        self._hosts = hosts  # those that lead to `upstream`; "" for all
        self.folder, self.upstream, self.clock = folder, upstream, Clock()
        platform = Platform.from_json(simulation_kit(folder)["platform"])
        self._machine = Machine(None, None, None, platform)
        self._running = AsyncExitStack()

    async def start(self):
        enter = self._running.enter_async_context
        routes = [ConnectTo.parse(f"{self._hosts}:443:127.0.0.1:{self.upstream.port}")]
        self.broker = await enter(open_broker(self.folder, clock=self.clock))
        self.server = await enter(
            serve(self.broker, LOOPBACK, relay_listen=LOOPBACK, connect_to=routes)
        )
        self.address = self.server.address
        self.tls = trusting_relay(self.broker.identity, HOST, "other.test", "localhost")
        connector = aiohttp.TCPConnector(ssl=self.tls)
        self.client = await enter(aiohttp.ClientSession(connector=connector))

    async def stop(self):
        await self._running.aclose()

    async def allow(self, **changes):
        await self.broker.allow(relaying(**changes))

    async def guest(self, secrets=("key",), **lies):
        guest = Guest(self.server.address, self.broker.identity, self._machine, secrets=secrets)
        await guest.attest(tpm=False, **lies)
        return guest

    async def lease(self, **lies):
        """Attest afresh, and use the new token from now on."""
        self.holder = await self.guest(**lies)
        self.token = await token_of(self.holder)

    def request(self, method="POST", path="/v1/chat", *, host=HOST, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        return self.client.request(
            method,
            URL(f"https://127.0.0.1:{self.address[1]}{path}", encoded=True),
            headers={"Host": host, **headers},
            server_hostname=host.partition(":")[0],
            allow_redirects=False,
            **options,
        )

    async def outcome(self, *words, **options):
        """The relay's code if it refuses, and else the upstream's status."""
        async with self.request(*words, **options) as response:
            body = await response.read()
        self.last = body.decode()
        return json.loads(body)["error"]["code"] if b"relay_refusal" in body else response.status

    @asynccontextmanager
    async def connection(self):
        reader, writer = await asyncio.open_connection(
            *self.address, ssl=self.tls, server_hostname=HOST
        )
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    def raw(self, text):
        """A request as typed, with TOKEN and HOST filled in."""
        filled = text.replace("TOKEN", self.token).replace("HOST", HOST)
        return filled.replace("\n", "\r\n").encode("latin-1")

    async def exchange(self, text):
        """All that comes back before the relay closes the connection."""
        async with self.connection() as (reader, writer):
            writer.write(self.raw(text))
            return await reader.read()

    async def records(self, action):
        entries = await self.broker.audit_page()
        return [entry.fields for entry in entries if entry.fields["action"] == action]

    async def ended(self, count=1):
        """The closing records, once there are this many."""

        async def enough():
            return len(found := await self.records("relay-end")) >= count and found

        return await until(enough)

    async def spent(self):
        [budget] = await self.broker.budgets()
        return msgspec.structs.astuple(budget)[3:5]


async def token_of(guest, name="key"):
    return jwe.decrypt(await guest.ask(kbs.RELAY_PATH, {"secret": name}), guest.key).decode()


@asynccontextmanager
async def running(folder, upstream, **options):
    stage = Stage(folder, upstream, **options)
    try:
        await stage.start()
        await stage.broker.set_secret(AGENT, "key", KEY.encode())
        await stage.allow()
        await stage.lease()
        yield stage
    finally:
        await stage.stop()


@asynccontextmanager
async def staged(folder):
    async with (
        Upstream(HOST, "other.test", "localhost") as upstream,
        running(folder, upstream) as stage,
    ):
        yield stage
