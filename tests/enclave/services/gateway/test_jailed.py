"""Unmodified clients in a real jail, with the gateway as their only way out."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from enclave.config import NetworkRule
from sim.model_api import ModelApi
from tests.enclave.services.gateway.jailed import jailed
from tests.enclave.services.gateway.support import echo, serving
from tests.support import until


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


async def test_raw_sockets_reach_names_wildcards_and_addresses_and_nothing_else():
    rules = [
        NetworkRule("db.example.com", 5432),
        NetworkRule("api.example.com"),
        NetworkRule("*.files.example.com"),
        NetworkRule("192.0.2.7"),  # on the wildcard's port
        NetworkRule("10.9.8.7", 22),
        NetworkRule("localhost", 8080),
    ]
    allowed = [(rule.host.replace("*", "a.b"), rule.port) for rule in rules]
    others = {
        ("other.example.com", 443): "no such name",
        ("files.example.com", 443): "no such name",
        ("api.example.com", 80): "ECONNREFUSED",
        ("db.example.com", 443): "ECONNRESET",
        ("10.9.8.7", 443): "ECONNRESET",
        ("192.0.2.8", 443): "ENETUNREACH",
    }
    program = f"report(*(outcome(ping, *each) for each in {[*allowed, *others]}))"
    async with serving(echo) as port:
        results, blocked = await jailed(program, rules, connect_to=[f"::127.0.0.1:{port}"])
    assert results == ["ping"] * len(allowed) + list(others.values())
    assert blocked == [
        ("lookup", "other.example.com"),
        ("lookup", "files.example.com"),
        ("connect", "db.example.com"),
        ("connect", "10.9.8.7"),
    ]


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
async def test_an_ipv6_rule_works_and_leaves_names_resolvable():
    program = """
found = socket.getaddrinfo("api.example.com", 443, flags=socket.AI_ADDRCONFIG)
report(ping("fd00::7", 443), ping(*found[0][4]), outcome(ping, "fd00::8", 443))
"""
    rules = [NetworkRule("fd00::7"), NetworkRule("api.example.com")]
    async with serving(echo, "::1") as port:
        results, _ = await jailed(program, rules, connect_to=[f"::[::1]:{port}"])
    assert results == ["ping", "ping", "ENETUNREACH"]


async def test_an_agents_own_servers_and_names_need_no_rule():
    program = """
with socket.create_server(("localhost", 0)) as server:
    socket.create_connection(("localhost", server.getsockname()[1]))
report(socket.getfqdn(), socket.gethostbyname(socket.gethostname()))
"""
    assert await jailed(program, []) == (["enclave", "127.0.1.1"], [])


async def test_no_dns_query_udp_or_icmp_leaves():
    with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as outside:
        async with serving(echo) as port:
            outside.bind(("127.0.0.1", port))
            program = f"""
def send(host):
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.connect((host, {port}))
        udp.send(b"leak")
        return udp.recv(9)
def icmp(kind):
    echo_request = bytes.fromhex("0800f7ff00000000")
    socket.socket(type=kind, proto=socket.IPPROTO_ICMP).sendto(echo_request, ("192.0.2.8", 0))
report(
    ping("127.0.0.1", {port}),
    [outcome(send, host) for host in ("127.0.0.1", "a.example.com", "192.0.2.8")],
    [outcome(icmp, kind) for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW)],
    outcome(socket.gethostbyname, "stolen-data.example.net"),
    socket.gethostbyname("stolen-data.example.com"),
    open("/proc/net/route").readlines()[1:],
)
"""
            rules = [NetworkRule("127.0.0.1", port), NetworkRule("*.example.com", port)]
            (tcp, udp, icmp, unlisted, listed, routes), blocked = await jailed(program, rules)
        assert tcp == "ping", "the same address and port are open to TCP"
        assert udp == ["ECONNREFUSED", "ECONNREFUSED", "ENETUNREACH"]
        assert set(icmp) <= {"ENOSYS", "EPERM", "EACCES"}, "it cannot even make the socket"
        assert (unlisted, blocked) == ("no such name", [("lookup", "stolen-data.example.net")])
        assert listed.startswith("127.77.")
        assert routes == []
        with pytest.raises(BlockingIOError):
            outside.recv(9)


async def test_openai_and_aiohttp_work_with_no_proxy_setting():
    program = """
import asyncio, aiohttp, openai
request = {"model": "any", "messages": [{"role": "user", "content": "one two"}]}
chunks = openai.OpenAI(api_key="key").chat.completions.create(**request, stream=True)
streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
async def post(**options):
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer key"}) as session:
        url = "https://api.openai.com/v1/chat/completions"
        try:
            async with session.post(url, json=request, **options) as response:
                return (await response.json())["choices"][0]["message"]["content"]
        except aiohttp.ClientError as error:
            return str(error)
report(streamed, asyncio.run(post()), asyncio.run(post(server_hostname="other.example.com")))
"""
    async with ModelApi("key") as api:
        (streamed, whole, fronted), blocked = await jailed(
            program,
            [NetworkRule("*.openai.com")],
            connect_to=[f"api.openai.com:443:127.0.0.1:{api.port}"],
            ca_pem=api.ca_pem,
        )
    assert api.requests == 2
    assert "one two" in streamed
    assert streamed == whole
    assert "ACCESS_DENIED" in fronted
    assert blocked == [("tls", "api.openai.com")]


@pytest.fixture
async def postgresql(pki):
    """The port of a PostgreSQL server that speaks TLS."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if programs is None:
        pytest.skip("PostgreSQL is not installed under /usr/lib/postgresql")
    owner = pwd.getpwnam("nobody") if os.getuid() == 0 else pwd.getpwuid(os.getuid())
    as_owner = {"user": owner.pw_uid, "cwd": "/"}  # it refuses to run as root
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        key = Path(shutil.copy(pki.key_file, folder))
        key.chmod(0o600)
        for path in (folder, key):
            os.chown(path, owner.pw_uid, -1)
        create = [programs, "--no-sync", "--no-locale", "-Atrust", "-Uagent", folder / "data"]
        subprocess.run(create, check=True, capture_output=True, **as_owner)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        settings = [f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        settings += ["--fsync=off", "--ssl=on", f"--ssl_cert_file={key}", f"--ssl_key_file={key}"]
        command = [programs.with_name("postgres"), "-D", folder / "data", *settings]
        server = stack.enter_context(subprocess.Popen(command, **as_owner))
        stack.callback(server.terminate)
        state = folder / "data" / "postmaster.pid"
        await until(lambda: state.exists() and "ready" in state.read_text())
        yield port


async def test_psycopg_works_and_its_late_tls_is_checked(postgresql, pki):
    program = """
import psycopg
def encrypted(**options):
    try:
        with psycopg.connect(user="agent", dbname="postgres", **options) as database:
            query = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
            return database.execute(query).fetchone()[0]
    except psycopg.OperationalError as error:
        return str(error)
verified = {"sslmode": "verify-full", "sslrootcert": "/etc/ca.pem"}
address = socket.gethostbyname("db.example.com")
report(
    encrypted(host="db.example.com", sslmode="disable"),
    encrypted(host="db.example.com", **verified),
    encrypted(host="other.example.com", hostaddr=address, **verified),
)
"""
    (plain, verified, fronted), blocked = await jailed(
        program,
        [NetworkRule("db.example.com", 5432)],
        connect_to=[f"::127.0.0.1:{postgresql}"],
        ca_pem=pki.ca_pem,
    )
    assert (plain, verified) == (False, True)
    assert "access denied" in fronted
    assert blocked == [("tls", "db.example.com")]
