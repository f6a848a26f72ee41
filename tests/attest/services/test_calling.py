"""Stock clients and the caller's own check, against TLS servers with real certificates."""

import asyncio
import http.client
import json
import socket
import ssl
import subprocess
import time
import urllib.request
from contextlib import closing

import aiohttp
import httpx2 as httpx
import msgspec
import pytest
from asn1crypto.core import UTF8String
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from attest.base.certificates import Credential, server_extensions
from attest.broker.leases.authority import authority_of
from attest.errors import BadInput, Unavailable
from attest.services import Service, ServiceRefused
from attest.services.expected import Expected
from attest.services.statement import OID, verify_certificate
from attest.wire import certification, statements
from attest.wire.keys import CURVE, to_jwk
from tests.attest.broker.harness import MEASUREMENT, OTHER_MEASUREMENT, grant, refused
from tests.attest.services.support import NAME, SERVICE, Holder, enclave, intake, service, serving


@pytest.fixture
async def server(site, tmp_path):
    holder = await service(site)
    (tmp_path / "ops.pem").write_text((await site.broker.add_client("ops")).pem)
    async with serving(holder.got.root, holder.credential) as server:
        server.holder, server.identity = holder, site.folder / "identity.json"

        def expecting(url=server.url, **options):
            usual = {"broker": server.identity, "client": tmp_path / "ops.pem", "simulated": True}
            return asyncio.to_thread(Service, url, **usual | options)

        server.expecting = expecting
        yield server


async def other_build(site):
    await site.broker.allow(grant(**SERVICE, measurements=(OTHER_MEASUREMENT,)))
    holder = Holder(site.guest(), OTHER_MEASUREMENT)
    await holder.renew()
    return holder


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
async def test_stock_curl_and_httpx_work_with_the_owners_files(
    site, server, tmp_path, capsys, remote
):
    where = ["--dir", site.folder]
    if remote:
        (tmp_path / "admin").write_bytes((await site.broker.add_credential("me")).to_json())
        where = ["--admin", site.server.admin_url, "--credential", tmp_path / "admin"]
    ca, pem = tmp_path / "ca.pem", tmp_path / "new.pem"
    assert (await enclave(capsys, "broker", "ca", "-o", ca, *where))[0] == 0
    code, said = await enclave(capsys, "broker", "client", "add", "ops", "-o", pem, *where)
    assert (code, pem.stat().st_mode & 0o777) == (0, 0o600)
    assert "Earlier files of ops stay valid" in said

    curl = ["curl", "-sS", "--noproxy", "*", "--cacert", ca, "--cert", pem, server.url]
    assert await asyncio.to_thread(subprocess.check_output, curl) == b"hello"
    strict = ssl.create_default_context(cafile=ca)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    strict.load_cert_chain(pem)
    async with httpx.AsyncClient(verify=strict, trust_env=False) as client:
        assert (await client.get(server.url)).text == "hello"

    code, said = await enclave(capsys, "broker", "client", "revoke", "client:ops", *where)
    assert (code, "Revoked 2" in said) == (0, True)
    assert (await enclave(capsys, "broker", "client", "list", *where))[1].count("revoked") == 2


@pytest.mark.slow
async def test_the_command_says_what_answers_though_it_has_no_clients_file(server, capsys):
    command = ["verify", "service", server.url, "--broker", server.identity]
    code, said = await enclave(capsys, *command)
    assert code == 0
    for words in ("OK (SIMULATED)", MEASUREMENT, "SIMULATED sgx", "s ago", "agent could read it"):
        assert words in said
    shown = json.loads((await enclave(capsys, *command, "--json"))[1])
    assert (shown["agent"], shown["host"], shown["agent_can_read_key"]) == (
        "triage",
        "node-1",
        True,
    )
    assert server.requests == []

    elsewhere = ["--connect-to", f"::127.0.0.1:{server.port}", "--broker", server.identity]
    for words, wanted in [
        ([*command, "--measurement", MEASUREMENT.upper()], None),
        ([*command, "--measurement", OTHER_MEASUREMENT], "measurement-mismatch"),
        ([*command, "--agent", "ledger"], "wrong-agent"),
        ([*command, "--boot", f"mrtd={'0' * 96}"], "boot-mismatch"),
        ([*command, "--max-age", "1ms"], "attestation-stale"),
        (["verify", "service", NAME, *elsewhere], None),
        (["verify", "service", "bank.example.com", *elsewhere], "wrong-name"),
    ]:
        code, said = await enclave(capsys, *words, "--json")
        assert (code, json.loads(said).get("code")) == (1 if wanted else 0, wanted)


async def test_a_statement_holds_only_for_its_own_key_root_broker_and_time(site):
    holder, identity, now = await service(site), site.broker.identity, time.time()
    lifted = (holder.certificate.extensions.get_extension_for_oid(OID).value, False)
    der, key = holder.credential.certificate_der, ec.generate_private_key(CURVE)
    forged = Credential.create(NAME, extensions=[*server_extensions(NAME), lifted])
    for certificate in (forged.certificate_der, Credential.create(NAME).certificate_der, b""):
        with refused("not-attested"):
            verify_certificate(certificate, identity, now)
    with refused("not-attested"):
        verify_certificate(der, replace(identity, statement_key=to_jwk(key.public_key())), now)
    with refused("wrong-broker"):
        verify_certificate(der, replace(identity, simulated=False), now)
    # Not even the root's own key can move a statement to another TLS key.
    moved = authority_of(site.broker.core).certify(
        key.public_key(), "spiffe://a/b", 1, now, int(now) + 60, serves=True, extensions=[lifted]
    )
    with refused("key-mismatch"):
        verify_certificate(Credential(moved, key).certificate_der, identity, now)
    with refused("not-a-service"):
        verify_certificate((await intake(site)).credential.certificate_der, identity, now)
    with refused("certificate-expired"):
        verify_certificate(der, identity, now + 301)
    with refused("boot-mismatch"):
        Expected(broker=identity, simulated=True, boot={"mrtd": "00"}).judge(der, None, now)
    assert x509.load_der_x509_certificate(der).not_valid_after_utc.timestamp() <= now + 300


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Parsed a serial number")
async def test_a_damaged_certificate_is_refused_and_nothing_else_is_raised(site):
    der, identity = (await service(site)).credential.certificate_der, site.broker.identity
    for at in [*range(400), *range(len(der) - 70, len(der))]:
        damaged = der[:at] + bytes([der[at] ^ 1 << at % 8]) + der[at + 1 :]
        with refused("not-attested"):
            verify_certificate(damaged, identity, time.time())


async def test_a_services_statement_passes_for_no_other_kind_nor_another_for_it(site):
    holder, core, now = await service(site), site.broker.core, time.time()
    said = verify_certificate(holder.credential.certificate_der, core.identity, now)
    carried = holder.certificate.extensions.get_extension_for_oid(OID).value.public_bytes()
    for kind in (statements.LEASE, statements.CLOSED, certification.CERTIFICATION):
        with pytest.raises(ValueError, match="not a statement of type"):
            statements.verify(
                kind, UTF8String.load(carried).native, core.statement_key.public_key()
            )
        other = UTF8String(statements.sign(kind, msgspec.to_builtins(said), core.statement_key))
        extensions = [(x509.UnrecognizedExtension(OID, other.dump()), False)]
        made = authority_of(core).certify(
            holder.key.public_key(), "a:b", 1, now, said.expires, serves=True, extensions=extensions
        )
        with refused("not-attested"):
            verify_certificate(Credential(made, holder.key).certificate_der, core.identity, now)


@pytest.mark.slow
async def test_the_command_and_the_api_go_by_a_proxy(site, server, tinyproxy, capsys):
    server.present((await service(site, names=("api.example.com",))).credential)
    url = f"https://api.example.com:{server.port}"  # which the proxy finds on loopback
    command = ["verify", "service", url, "--broker", server.identity, "--proxy"]
    assert (await enclave(capsys, *command, tinyproxy.url()))[0] == 0
    code, said = await enclave(capsys, *command, tinyproxy.url("mistyped"))
    assert (code, "does not accept the user" in said, "mistyped" in said) == (2, True, False)
    expected = await server.expecting(url, proxy=tinyproxy.url(), measurements=MEASUREMENT)

    async def call():
        transport = await asyncio.to_thread(expected.async_transport, httpx)
        async with httpx.AsyncClient(transport=transport) as client:
            return (await client.get(url)).text

    assert await call() == "hello"
    server.present((await other_build(site)).credential)
    with pytest.raises(httpx.ConnectError, match=f"has measurement {OTHER_MEASUREMENT}"):
        await call()
    assert len(server.requests) == 1


async def test_the_api_accepts_a_simulation_only_when_told_to(server):
    with refused("simulated-evidence"):
        await asyncio.to_thread((await server.expecting(simulated=False)).ssl_context)
    assert (await asyncio.to_thread((await server.expecting()).verify)).measurement == MEASUREMENT


async def test_every_new_connection_is_checked_before_a_byte_is_sent(site, server):
    expected = await server.expecting(measurements=MEASUREMENT)
    tls = await asyncio.to_thread(expected.ssl_context)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )

    def by_httpx():
        with httpx.Client(transport=expected.transport(httpx)) as client:
            return client.get(server.url).content

    async def by_async_httpx():
        async with httpx.AsyncClient(transport=expected.async_transport(httpx)) as client:
            return (await client.get(server.url)).content

    async def by_aiohttp():
        async with aiohttp.ClientSession() as session, session.get(server.url, ssl=tls) as reply:
            return await reply.read()

    def by_http_client():
        with closing(http.client.HTTPSConnection("localhost", server.port, context=tls)) as web:
            web.request("GET", "/")
            return web.getresponse().read()

    def with_no_explicit_handshake():
        plain = socket.create_connection(("127.0.0.1", server.port))
        with tls.wrap_socket(plain, do_handshake_on_connect=False) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
            return connection.recv(100)[-5:]

    callers = [
        lambda: asyncio.to_thread(by_httpx),
        by_async_httpx,
        by_aiohttp,
        lambda: asyncio.to_thread(by_http_client),
        lambda: asyncio.to_thread(lambda: opener.open(server.url).read()),
        lambda: asyncio.to_thread(with_no_explicit_handshake),
    ]
    assert [await call() for call in callers] == [b"hello"] * 6

    server.present((await other_build(site)).credential)  # the same agent, root and names
    failures = (httpx.ConnectError, aiohttp.ClientError, urllib.error.URLError, ServiceRefused)
    for call in callers:
        with pytest.raises(failures, match=f"has measurement {OTHER_MEASUREMENT}"):
            await call()
    assert len(server.requests) == 6


async def test_a_transport_leaves_a_connection_whose_statement_has_run_out(server, monkeypatch):
    expected = await server.expecting()
    transport = await asyncio.to_thread(expected.async_transport, httpx)
    async with httpx.AsyncClient(transport=transport) as client:
        await client.get(server.url)
        async with client.stream("GET", server.url) as unread:
            assert server.requests[0] is server.requests[1]  # it is kept alive until then
            monkeypatch.setattr(time, "time", lambda real=time.time: real() + 301)
            with pytest.raises(httpx.ConnectError, match="not valid now"):
                await client.get(server.url)
            assert await unread.aread() == b"hello"  # what was under way is not cut
        monkeypatch.undo()
        await client.get(server.url)
        assert server.requests[2] is not server.requests[0]
        while server.open > 1:  # the old pool is closed
            await asyncio.sleep(0.01)
        with pytest.raises(httpx.UnsupportedProtocol):
            await client.get(server.url.replace("https", "http"))
    assert len(server.requests) == 3


async def test_an_address_will_do_only_if_the_service_is_named_otherwise(server):
    url = f"https://127.0.0.1:{server.port}"
    with refused("wrong-name"):
        await asyncio.to_thread((await server.expecting(url)).verify)
    named = await server.expecting(url, agent="triage")
    transport = await asyncio.to_thread(named.async_transport, httpx)
    async with httpx.AsyncClient(transport=transport) as client:
        assert (await client.get(url)).text == "hello"
    with refused("measurement-mismatch"):
        await asyncio.to_thread((await server.expecting(url, measurements=[])).verify)


async def test_unusable_input_and_a_closed_port_get_a_cause(server, tmp_path):
    (tmp_path / "ca.pem").write_text("\ufeff" + server.root, newline="\r\n")
    for client, cause in [("ca.pem", "no certificate with its key"), ("none", "No such file")]:
        expected = await server.expecting(client=tmp_path / client, ca=tmp_path / "ca.pem")
        with pytest.raises(BadInput, match=cause):
            expected.ssl_context()
    with pytest.raises(BadInput, match="must begin with https"):
        await server.expecting("http://localhost")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        expected = await server.expecting(f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(Unavailable, match="Connection refused"):
            expected.verify()
