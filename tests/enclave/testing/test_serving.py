"""A newcomer's two ways to call a service: the fixture, and `enclave run --dev --publish`."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import httpx2 as httpx
import pytest

from attest.errors import Refused
from enclave.testing import Simulator
from tests.agents import write_agent
from tests.support import enclave

pytestmark = pytest.mark.slow

SERVER = """
import enclave_agent, http.server

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        name = enclave_agent.caller(self.client_address).name
        self.send_header("Content-Length", len(name))
        self.end_headers()
        self.wfile.write(name.encode())

http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
CALLER = (
    "import urllib.request as r; print(r.urlopen('http://ledger.example.com/').read().decode())"
)
LISTEN = {"port": 8000, "names": ["ledger.example.com"], "allow": ["client:ops", "agent:intake"]}


def ledger(folder, **listen):
    return write_agent(folder, SERVER, agent={"name": "ledger"}, listen=[LISTEN | listen])


def intake(folder):
    rule = {"host": "ledger.example.com", "agent": "ledger"}
    return write_agent(folder, CALLER, agent={"name": "intake"}, network=[rule])


def curl(command):
    return subprocess.check_output([*shlex.split(command), "-sS", "--noproxy", "*"], timeout=90)


def test_the_fixture_serves_clients_and_other_agents_with_no_further_step(tmp_path, capsys):
    simulator = Simulator(tmp_path / "the owner's: home", root=tmp_path)
    manifest = ledger(tmp_path / "ledger")
    with simulator.serve(manifest) as served:
        assert served.curl in capsys.readouterr().out
        assert curl(served.curl) == b"client:ops"
        with httpx.Client(verify=served.ssl_context(), trust_env=False) as client:
            assert client.get(served.url).text == "client:ops"
        route = f"ledger.example.com:443:{served.address}"
        called = simulator.run(intake(tmp_path / "intake"), connect_to=[route])
        assert called.stdout == b"agent:intake\n", called.stderr
    assert served.result.report.outcome == "interrupted"

    with pytest.raises(Refused) as refusal, simulator.serve(manifest, fault="debug-enclave"):
        pytest.fail("a debug enclave served")
    assert refusal.value.code == "debug-enclave"


def test_a_development_run_prints_a_curl_command_that_works(tmp_path):
    env = {"ENCLAVE_HOME": str(tmp_path / "home")}
    manifest, bundle = ledger(tmp_path / "ledger"), tmp_path / "ledger.bundle"
    assert enclave("build", manifest, "-o", bundle, "--dev", env=env).returncode == 0
    words = [sys.executable, "-m", "enclave", "run", bundle, "--dev", "--publish=127.0.0.1:0:8000"]
    with subprocess.Popen(words, env=os.environ | env, stderr=subprocess.PIPE, text=True) as run:
        try:
            address = next(line for line in run.stderr if "published at" in line).split()[-1]
            command = next(line for line in run.stderr if "curl" in line)
            assert curl(command) == b"client:ops"
            assert Path(shlex.split(command)[4]).stat().st_mode & 0o777 == 0o600

            asked = ("verify", "service", address, "--dev", "--json", "--bundle")
            assert json.loads(enclave(*asked, bundle, env=env).stdout)["agent"] == "ledger"
            other = tmp_path / "intake.bundle"
            enclave("build", intake(tmp_path / "intake"), "-o", other, "--dev", env=env)
            refused = json.loads(enclave(*asked, other, env=env).stdout)
            assert refused["code"] == "measurement-mismatch"

            route = f"--connect-to=ledger.example.com:443:{address}"
            called = enclave("run", other, "--dev", route, env=env)
            assert called.stdout == "agent:intake\n", called.stderr
        finally:
            run.terminate()


def test_allow_copies_the_names_shows_a_change_and_needs_a_waiver_for_a_public_port(tmp_path):
    broker, bundle = tmp_path / "broker", tmp_path / "ledger.bundle"
    assert enclave("broker", "init", "--simulated", "--dir", broker).returncode == 0

    def allow(*words, **listen):
        manifest = ledger(tmp_path / "ledger", **listen)
        enclave("build", manifest, "-o", bundle, "--broker", broker / "identity.json")
        return enclave("broker", "allow", bundle, "--dir", broker, *words)

    assert "callers      agent:intake, client:ops" in allow().stdout
    public = {"allow": [], "public": True, "names": ["ledger.example.com", "www.example.com"]}
    refused = allow(**public)
    assert (refused.returncode, "--waive public:8000" in refused.stderr) == (1, True)
    shown = allow("--waive", "public:8000", **public).stdout
    assert "new          the name www.example.com, calls from anyone" in shown
