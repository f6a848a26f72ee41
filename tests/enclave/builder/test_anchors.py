"""A rule's `ca` vouches for that rule's host, and for no other."""

import asyncio
import json
import random
import ssl
import subprocess
from contextlib import suppress
from ipaddress import ip_network

import pytest
from cryptography import x509

from attest.base.certificates import Credential, server_extensions
from attest.errors import BadInput
from enclave.builder.anchors import rule_anchors
from tests.enclave.builder.support import MANIFEST, write_agent
from tests.support import enclave

ROOT = Credential.create("Root", ca=True)
BETWEEN = Credential.create("Between", ROOT, ca=True)
# What Python 3.13 adds to its default context.
STRICT = ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
NAMES = ["db.corp.test", "a.db.corp.test", "xdb.corp.test", "corp.test", "bank.test", "db"]
ADDRESSES = ["192.0.2.7", "192.0.2.8", "2001:db8::7", "2001:db8::8"]


def server(issuer, *names, chain=()):
    leaf = Credential.create(names[0], issuer, extensions=server_extensions(*names))
    return leaf.to_pem() + "".join(each.certificate_pem for each in chain)


@pytest.fixture
def trust(tmp_path):
    def trust(pem, *hosts):
        (tmp_path / "ca.pem").write_bytes(pem.encode() if isinstance(pem, str) else pem)
        return b"".join(rule_anchors({tmp_path / "ca.pem": hosts}, b"")).decode()

    return trust


@pytest.fixture
def refusal(tmp_path):
    """Why a client with these roots refuses that server as that host, or "" if it does not."""

    def refusal(roots, served, host, flags=0):
        (tmp_path / "server.pem").write_text(served)
        theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        theirs.load_cert_chain(tmp_path / "server.pem")
        ours = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        ours.load_verify_locations(cadata=roots)
        ours.verify_flags |= flags
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = ours.wrap_bio(down, up, server_hostname=host)
        for end in (client, theirs.wrap_bio(up, down, server_side=True)):
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
        try:
            client.do_handshake()
        except ssl.SSLCertVerificationError as error:
            return error.verify_message
        return ""

    return refusal


@pytest.mark.parametrize("flags", [0, STRICT])
@pytest.mark.parametrize(
    ("hosts", "vouched"),
    [
        (["db.corp.test"], ["db.corp.test"]),
        (["db"], ["db"]),
        (["*.corp.test"], ["db.corp.test", "a.db.corp.test", "xdb.corp.test"]),
        (["*.corp.test", "corp.test", "db.corp.test"], NAMES[:4]),
        (["192.0.2.7"], ["192.0.2.7"]),
        (["2001:db8::7"], ["2001:db8::7"]),
        (["bank.test", "192.0.2.8"], ["bank.test", "192.0.2.8"]),
    ],
)
def test_an_authority_vouches_for_its_rules_hosts_alone(trust, refusal, hosts, vouched, flags):
    roots = trust(ROOT.certificate_pem, *hosts)
    for host in NAMES + ADDRESSES:
        why = refusal(roots, server(ROOT, host), host, flags)
        assert why == "" if host in vouched else why.endswith("subtree violation"), (host, why)


@pytest.mark.parametrize("flags", [0, STRICT])
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ([ROOT], [BETWEEN]),
        ([ROOT], [BETWEEN, ROOT]),
        ([BETWEEN], []),
        ([BETWEEN], [BETWEEN, ROOT]),
        ([BETWEEN, ROOT], []),
        ([ROOT, BETWEEN], [BETWEEN, ROOT]),
    ],
)
def test_neither_an_intermediate_nor_a_sent_root_escapes(trust, refusal, given, sent, flags):
    roots = trust("".join(each.certificate_pem for each in given), "db.corp.test")
    assert not refusal(roots, server(BETWEEN, "db.corp.test", chain=sent), "db.corp.test", flags)
    for names in (["bank.test"], ["db.corp.test", "bank.test"]):
        why = refusal(roots, server(BETWEEN, *names, chain=sent), "bank.test", flags)
        assert why == "permitted subtree violation"


def test_a_self_signed_server_is_trusted_for_its_own_name_and_issues_nothing(trust, refusal):
    own = Credential.create("db", extensions=server_extensions("db.corp.test", "localhost"))
    with pytest.raises(BadInput, match=r'(?s)also vouch for localhost.*ca_names = \["localhost"\]'):
        trust(own.certificate_pem, "db.corp.test")
    roots = trust(own.certificate_pem, "db.corp.test", "localhost")
    assert not refusal(roots, own.to_pem(), "db.corp.test")
    assert refusal(roots, server(own, "bank.test"), "bank.test") == "invalid CA certificate"


@pytest.mark.parametrize("name", ["db.corp.test", "*.corp.test"])
def test_a_self_signed_server_that_could_issue_is_refused_with_the_remedy(trust, name):
    own = Credential.create("db", ca=True, extensions=server_extensions(name))
    with pytest.raises(BadInput, match=r"(?s)could vouch for every host.*CA:FALSE"):
        trust(own.certificate_pem, "db.corp.test")


@pytest.mark.parametrize("key", ["rsa:2048", "ed25519", "ec -pkeyopt ec_paramgen_curve:P-384"])
@pytest.mark.parametrize("given", ["root", "old", "between"])
@pytest.mark.slow
def test_authorities_as_openssl_makes_them(trust, refusal, tmp_path, key, given):
    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)

    def issue(name, issuer, extensions):
        (tmp_path / "extensions").write_text(extensions)
        openssl(
            f"x509 -req -in {name}.csr -CA {issuer}.pem -CAkey {issuer}.key -extfile extensions "
            f"-out {name}.pem"
        )

    small = "ec -pkeyopt ec_paramgen_curve:P-256"
    openssl(f"req -new -nodes -newkey {small} -subj /CN=leaf -keyout leaf.key -out leaf.csr")
    openssl(f"req -new -nodes -newkey {key} -subj /CN=CA -keyout ca.key -out ca.csr")
    if given == "root":
        openssl("req -x509 -key ca.key -subj /CN=CA -out ca.pem")
    elif given == "old":  # with no extension at all
        openssl("x509 -req -in ca.csr -signkey ca.key -out ca.pem")
    else:
        for suffix in ("pem", "key"):
            (tmp_path / f"top.{suffix}").write_text(ROOT.to_pem())
        issue("ca", "top", "basicConstraints=critical,CA:TRUE,pathlen:0")
    roots = trust((tmp_path / "ca.pem").read_text(), "db.corp.test")
    by_serial = "" if given == "between" else "\nauthorityKeyIdentifier=keyid,issuer:always"
    for host, why in (("db.corp.test", ""), ("bank.test", "permitted subtree violation")):
        issue("leaf", "ca", f"subjectAltName=DNS:{host}{by_serial}")
        served = "".join((tmp_path / name).read_text() for name in ("leaf.pem", "leaf.key"))
        assert refusal(roots, served, host) == why


def test_an_authoritys_own_constraints_still_hold(trust, refusal):
    permitted = [x509.DNSName("db.corp.test"), x509.IPAddress(ip_network("192.0.2.0/29"))]
    permitted += map(x509.DNSName, ADDRESSES[:2])  # as the servers' common names
    limits = x509.NameConstraints(permitted, [x509.DNSName("a.db.corp.test")])
    own = Credential.create("Own", ca=True, extensions=[(limits, True)])
    roots = trust(own.certificate_pem, "*.corp.test", "bank.test", *ADDRESSES)
    vouched = [host for host in NAMES + ADDRESSES if not refusal(roots, server(own, host), host)]
    assert vouched == ["db.corp.test", "192.0.2.7"]


def test_one_authority_in_two_files_serves_both_rules(tmp_path, refusal):
    files = {tmp_path / "a.pem": ["db.corp.test"], tmp_path / "b.pem": ["bank.test"]}
    for path, encoding in zip(files, ("utf-8", "utf-16"), strict=True):
        path.write_text(ROOT.certificate_pem, encoding=encoding, newline="\r\n")
    (roots,) = map(bytes.decode, rule_anchors(files, b""))
    vouched = [host for host in NAMES if not refusal(roots, server(ROOT, host), host)]
    assert vouched == ["db.corp.test", "bank.test"]
    assert rule_anchors(files, ROOT.certificate_pem.encode()) == []  # it is public already


def test_a_domain_and_one_of_its_subdomains_need_the_wildcard_to_be_named(trust):
    with pytest.raises(BadInput, match=r'ca_names = \["\*\.corp\.test"\]'):
        trust(ROOT.certificate_pem, "corp.test", "db.corp.test")


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_certificate_gives_a_message(trust):
    chance, refused = random.Random(4), 0
    own = Credential.create("Own", ROOT, ca=True, extensions=server_extensions("a.test"))
    for _ in range(300):
        der = bytearray(ssl.PEM_cert_to_DER_cert(own.certificate_pem))
        der[chance.randrange(len(der))] = chance.randrange(256)
        try:
            trust(bytes(der), "db.corp.test")
        except BadInput:
            refused += 1
    assert refused


CLIENTS = """
    import asyncio, json, socket, ssl, sys
    import aiohttp, httpx, requests

    def with_ssl(host):
        ssl.create_default_context().wrap_socket(
            socket.create_connection((host, 443)), server_hostname=host
        ).close()

    async def with_aiohttp(host):
        async with aiohttp.ClientSession() as session, session.get(f"https://{host}/"):
            pass

    def verdict(client, host):
        try:
            client(host)
        except Exception as error:
            return "refused" if "CERTIFICATE_VERIFY_FAILED" in str(error) else repr(error)
        return "trusted"

    clients = [
        with_ssl,
        lambda host: httpx.get(f"https://{host}/"),
        lambda host: requests.get(f"https://{host}/"),
        lambda host: asyncio.run(with_aiohttp(host)),
    ]
    print(json.dumps({host: [verdict(each, host) for each in clients] for host in sys.argv[1:]}))
"""


@pytest.mark.slow
async def test_every_client_in_a_real_run(tmp_path):
    own = Credential.create("own", extensions=server_extensions("own.test"))
    trusted = {
        "db.corp.test": server(BETWEEN, "db.corp.test", "db.alias.test", chain=[BETWEEN, ROOT]),
        "a.wild.test": server(ROOT, "*.wild.test"),
        "127.0.0.9": server(ROOT, "127.0.0.9"),
        "own.test": own.to_pem(),
    }
    refused = {
        "bank.test": server(BETWEEN, "bank.test", chain=[BETWEEN, ROOT]),
        "shop.test": server(own, "shop.test", chain=[own]),
        "127.0.0.10": server(ROOT, "127.0.0.10"),
        # OpenSSL holds neither of these common names to the constraints.
        "api.model.test": Credential.create("*.model.test", ROOT).to_pem(),
        "intranet": Credential.create("intranet", ROOT).to_pem(),
    }
    manifest = MANIFEST + f"args = {json.dumps([*trusted, *refused])}\n[attestation]\ntpm = false\n"
    rules = [
        'host = "db.corp.test"\nca = "ca.pem"\nca_names = ["db.alias.test"]',
        'host = "*.wild.test"\nca = "ca.pem"',
        'host = "127.0.0.9"\nca = "ca.pem"',
        'host = "own.test"\nca = "own.pem"',
        *(f'host = "{host}"' for host in refused),
    ]
    files = {
        "enclave.toml": manifest + "".join(f"[[network]]\n{rule}\n" for rule in rules),
        "agent.py": CLIENTS,
        "requirements.txt": "aiohttp\nhttpx\nrequests\n",
        "ca.pem": ROOT.certificate_pem,
        "own.pem": own.certificate_pem,
    }

    async def answer(reader, writer):
        with suppress(OSError, EOFError):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    words, listeners = ["run", write_agent(tmp_path / "agent", files), "--dev"], []
    for host, served in (trusted | refused).items():
        (tmp_path / "server.pem").write_text(served)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "server.pem")
        listeners.append(await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context))
        words += [
            "--connect-to",
            f"{host}:443:127.0.0.1:{listeners[-1].sockets[0].getsockname()[1]}",
        ]
    done = await asyncio.to_thread(enclave, *words)
    for listener in listeners:
        listener.close()
    assert done.returncode == 0, done.stderr
    expected = dict.fromkeys(trusted, ["trusted"] * 4) | dict.fromkeys(refused, ["refused"] * 4)
    assert json.loads(done.stdout) == expected
