"""Who gets in, who is shut out, and what the host is told of it."""

import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress

import pytest

from enclave.contract import service
from tests.enclave.services.ingress.conftest import with_each_key_holder
from tests.enclave.services.ingress.estate import NAME, PORT, Estate, listening
from tests.tools import tool

pytestmark = pytest.mark.slow


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except (ConnectionError, ssl.SSLError):
        return True


@with_each_key_holder
def test_only_the_callers_in_allow_get_in(estate, backend, tmp_path):
    with Estate(tmp_path) as other:
        foreign = estate.context()
        foreign.load_cert_chain(other.client_file("ops"))
    old = estate.context("ops")
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with estate.serving(estate.build(backend=backend, listen=listening())) as server:
        who = server.ask(estate.context("ops"), b"who")
        assert who.startswith("Caller(name='client:ops', spiffe_id='spiffe://")
        for context in (estate.context(), estate.context("guest"), foreign, old):
            assert server.ask(context, b"who") == ""
        assert server.refusals() == {
            ("no-certificate", ""),
            ("not-allowed", "client:guest"),
            ("bad-certificate", ""),
            ("not-tls", ""),
        }


def test_curl_works_with_the_root_and_a_clients_file(estate):
    code = """
        import http.server, enclave_agent
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(enclave_agent.caller(self.client_address).name.encode())
        http.server.HTTPServer(("0.0.0.0", 8000), Handler).serve_forever()
    """
    (root := estate.folder / "root.pem").write_text(estate.root)
    with estate.serving(estate.build(listen=listening()), code) as server:
        words = [tool("curl"), "-sS", "--noproxy", "*", "--cacert", root, f"https://{NAME}/"]
        words += ["--connect-to", "::{}:{}".format(*server.address)]
        known = subprocess.run([*words, "--cert", estate.client_file("ops")], capture_output=True)
        stranger = subprocess.run(words, capture_output=True)
    assert (known.returncode, known.stdout) == (0, b"client:ops")
    assert stranger.returncode != 0


@with_each_key_holder
def test_a_revoked_caller_loses_its_open_connection(estate, backend):
    built = estate.build(backend=backend, listen=listening(["client:ops", "client:temp"]))
    temp, ops = estate.context("temp"), estate.context("ops")
    with (
        estate.serving(built) as server,
        server.connect(temp, b"echo\nx") as revoked,
        server.connect(ops, b"echo\nx") as kept,
    ):
        assert revoked.recv(1) == kept.recv(1) == b"x"
        estate.wait(estate.broker.revoke_client("temp"))
        assert is_closed(revoked)
        assert server.ask(temp, b"who") == ""
        kept.sendall(b"y")
        assert kept.recv(1) == b"y"
        kept.close()
        assert server.refusals() == {("revoked", "client:temp")}


def test_each_port_has_its_own_callers(estate):
    code = """
        import socket, select, enclave_agent
        servers = [socket.create_server(("localhost", port)) for port in (8000, 8001)]
        while True:
            connection, peer = select.select(servers, [], [])[0][0].accept()
            connection.recv(10)
            connection.sendall(repr(enclave_agent.caller(peer)).encode())
            connection.close()
    """
    built = estate.build(listen=[*listening(), *listening((), port=8001)])
    with estate.serving(built, code, publish=["127.0.0.1:0:8000", "127.0.0.1:0:8001"]) as server:
        assert server.ask(estate.context(), b"who") == ""
        server.address = server.addresses[1]
        assert server.ask(estate.context(), b"who") == "None"


def test_the_host_is_not_told_a_callers_name_with_the_hook_off(estate):
    with estate.serving(estate.build(listen=listening(), agent={"audit_hook": False})) as server:
        assert server.ask(estate.context("guest"), b"who") == ""
        assert server.refusals() == {("not-allowed", "")}


def test_surplus_callers_are_refused_and_silent_strangers_keep_nobody_out(estate):
    ops, built = estate.context("ops"), estate.build(listen=listening(), limits={"connections": 2})
    with estate.serving(built) as server:
        with ExitStack() as held:
            silent = [
                held.enter_context(socket.create_connection(server.address, timeout=30))
                for _ in range(service.most_handshakes(2) + 20)
            ]
            for _ in range(2):
                assert held.enter_context(server.connect(ops, b"echo\nx")).recv(1) == b"x"
            assert is_closed(silent[0])
            assert server.ask(ops, b"who") == ""
        assert server.refusals() == {("crowded", ""), ("surplus", "client:ops")}


def test_replies_count_towards_the_egress_limit(estate):
    with estate.serving(estate.build(listen=listening(), limits={"egress": "1MiB"})) as server:
        with server.connect(estate.context("ops"), b"flood\n") as tls:
            received = 0
            with suppress(ConnectionResetError):
                while data := tls.recv(65536):
                    received += len(data)
        report = server.future.result(30).report
    assert report.outcome == "egress-limit"
    assert received <= report.usage.egress <= 2**20


def test_a_given_socket_serves_one_run_after_another(estate):
    ops, built = estate.context("ops"), estate.build(listen=listening())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for _ in range(2):
            with estate.serving(built, publish=[(listener, PORT)]) as server:
                assert "client:ops" in server.ask(ops, b"who")
