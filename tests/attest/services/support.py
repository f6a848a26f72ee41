"""Attested holders of TLS keys, which ask a real broker for their certificates."""

import asyncio
import os
import ssl
from contextlib import asynccontextmanager

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from attest.base.certificates import Credential
from attest.wire import certification, statements
from attest.wire.keys import CURVE, from_jwk
from enclave.cli.main import main
from tests.attest.broker.harness import MEASUREMENT, OTHER_MEASUREMENT, grant

NAME = "triage.example.com"
SERVICE = {"names": ("localhost", NAME), "callers": ("agent:intake", "client:ops")}
INTAKE = {"agent": "intake", "measurements": (OTHER_MEASUREMENT,), "secrets": ()}


class Holder:
    def __init__(self, guest, measurement=MEASUREMENT):
        self.guest, self.measurement = guest, measurement
        self.key = ec.generate_private_key(CURVE)

    def request(self, key=None, lease=None, lease_key=None):
        broker, lease = self.guest.identity.fingerprint, lease or self.guest.lease["id"]
        asked = certification.ask(key or self.key, broker, lease, os.urandom(16).hex())
        signer = lease_key or self.guest.key
        return certification.as_holder(
            asked, broker, lease, lambda kind, claims: statements.sign(kind, claims, signer)
        )

    async def certify(self, request=None):
        request = request or self.request()
        self.statement = (await self.guest.ask(certification.PATH, request))["certification"]
        key = from_jwk(self.guest.identity.statement_key)
        self.got = certification.Certification(self.statement, key, request)
        self.certificate = x509.load_pem_x509_certificate(self.got.certificate.encode())
        return self.got

    async def renew(self):
        await self.guest.attest(measurement=self.measurement)
        return await self.certify()

    @property
    def credential(self):
        return Credential(self.certificate, self.key)


async def service(site, **fields):
    await site.broker.allow(grant(**SERVICE | fields))
    holder = Holder(site.guest())
    await holder.renew()
    return holder


async def intake(site, **claims):
    await site.broker.allow(grant(**INTAKE, calls=("triage",)))
    holder = Holder(site.guest(agent="intake", secrets=[], **claims), OTHER_MEASUREMENT)
    await holder.renew()
    return holder


def context(side, root, credential=None):
    """With the flags that Python 3.13 sets by default."""
    made = ssl.SSLContext(side)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_verify_locations(cadata=root)
    if credential:
        credential.load_into(made)
    return made


def handshake(root, server, client, name=NAME):
    """Mutual TLS in memory. Return what the server and the client see of each other."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    calling = context(ssl.PROTOCOL_TLS_CLIENT, root, client)
    calling.check_hostname = name is not None
    ends = (
        context(ssl.PROTOCOL_TLS_SERVER, root, server).wrap_bio(up, down, server_side=True),
        calling.wrap_bio(down, up, server_hostname=name),
    )
    for end in [*reversed(ends)] * 2:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            continue
    return [end.getpeercert() for end in ends]


def peer(server, credential):
    return server.got.caller(handshake(server.got.root, server.credential, credential)[0])


async def client(site, name="ops", **options):
    return Credential.from_pem((await site.broker.add_client(name, **options)).pem)


class Server:
    """Demands a client's certificate, and notes each request's connection."""

    def __init__(self, root, credential):
        self.root, self.requests, self.open = root, [], 0
        self.present(credential)

    def present(self, credential):
        self.context = context(ssl.PROTOCOL_TLS_SERVER, self.root, credential)

    async def answer(self, reader, writer):
        self.open += 1
        try:
            await writer.start_tls(self.context)
            while await reader.readuntil(b"\r\n\r\n"):
                self.requests.append(writer)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")
        except (OSError, asyncio.IncompleteReadError):
            return
        finally:
            self.open -= 1
            writer.transport.abort()


@asynccontextmanager
async def serving(root, credential):
    server = Server(root, credential)
    async with await asyncio.start_server(server.answer, "127.0.0.1", 0) as listening:
        server.port = listening.sockets[0].getsockname()[1]
        server.url = f"https://localhost:{server.port}"
        yield server


async def enclave(capsys, *words):
    code = await asyncio.to_thread(main, [*map(str, words)])
    return code, "".join(capsys.readouterr())
