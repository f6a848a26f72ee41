"""The relay and collateral fetches, and then a whole deployment, by a real proxy."""

import asyncio
import socket
from datetime import UTC, datetime

import pytest

from attest.base.net.connect_to import ConnectTo
from attest.broker.http.listener import Certificates
from attest.collateral.service import CollateralService
from attest.errors import Unavailable
from attest.relay.upstream import Upstreams
from enclave.host.simulation import init_simulated_broker
from sim.sgx.vendor import Vendor
from tests.agents import write_agent
from tests.attest.relay.support import HOST, KEY, UPSTREAM_CA, Upstream, staged
from tests.attest.sgx.pccs import Pccs
from tests.deployment import Deployment, succeed
from tests.support import enclave


@pytest.fixture
async def stage(tmp_path):
    init_simulated_broker(tmp_path / "broker")
    async with staged(tmp_path / "broker") as stage:
        yield stage


def relay_by(monkeypatch, proxy, *routes):
    """Before the relay's first call."""
    upstreams = Upstreams([ConnectTo.parse(text) for text in routes], proxy)
    monkeypatch.setattr("attest.relay.upstream.Upstreams", lambda *_: upstreams)


async def test_the_relay_verifies_the_rules_host_through_the_tunnel(stage, tinyproxy, monkeypatch):
    port = stage.upstream.port
    relay_by(monkeypatch, tinyproxy.proxy(), f"{HOST}:443:moved.test:{port}")
    assert [await stage.outcome(), await stage.outcome()] == [200, 200]
    assert tinyproxy.asked() == [f"CONNECT moved.test:{port}"]
    headers = stage.upstream.seen[0].headers
    assert (headers["Host"], headers["Authorization"]) == (HOST, f"Bearer {KEY}")
    assert "Proxy-Authorization" not in headers

    assert await stage.outcome("POST", "/v1/other") == "call-not-allowed"
    assert tinyproxy.asked() == []


async def test_a_proxy_that_leads_elsewhere_gets_no_key(stage, tinyproxy, monkeypatch):
    async with Upstream("moved.test") as other:
        relay_by(monkeypatch, tinyproxy.proxy(), f"{HOST}:443:moved.test:{other.port}")
        assert await stage.outcome() == "upstream-unverified"
    assert other.seen == []


async def test_the_agent_learns_nothing_of_a_failing_proxy(stage, tinyproxy, monkeypatch, caplog):
    relay_by(monkeypatch, tinyproxy.proxy(password="wrong"), f"{HOST}:443:moved.test:1")
    assert await stage.outcome() == "proxy-failed"
    assert str(tinyproxy.port) not in stage.last
    assert "does not accept the user and password" in caplog.text
    assert "wrong" not in caplog.text
    async with stage.request() as response:
        assert (response.status, response.headers["X-Should-Retry"]) == (502, "true")


@pytest.mark.parametrize(("answer", "outcome"), [("127.0.0.1", "upstream-not-public"), (None, 200)])
async def test_the_relay_checks_what_it_can_look_up(stage, tinyproxy, monkeypatch, answer, outcome):
    def look_up(name, *more, usual=socket.getaddrinfo, **options):
        if name == HOST and answer is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return usual(answer if name == HOST else name, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    relay_by(monkeypatch, tinyproxy.proxy(), f"{HOST}:443::{stage.upstream.port}")
    assert await stage.outcome() == outcome
    assert len(tinyproxy.asked()) == (outcome == 200)


@pytest.mark.parametrize("secure", [True, False])
async def test_collateral(tinyproxy, secure):
    vendor, pccs = Vendor.create(), Pccs()
    pccs.serve(vendor.collateral(at=datetime.now(UTC)), vendor.root)
    await pccs.start(Certificates(UPSTREAM_CA, ["pccs.test"]).context() if secure else None)
    url, ca = pccs.url.replace("127.0.0.1", "pccs.test"), UPSTREAM_CA.certificate_pem
    try:
        fetched = await CollateralService(url, ca=ca, proxy=tinyproxy.proxy()).fetch(pccs.family)
        with pytest.raises(Unavailable, match=r"40[17]") as failure:
            await CollateralService(url, proxy=tinyproxy.proxy(password="wrong")).fetch(pccs.family)
    finally:
        await pccs.stop()
    assert fetched == pccs.collateral
    assert {line.split()[0] for line in tinyproxy.asked()} == {"CONNECT" if secure else "GET"}
    assert not any("Proxy-Authorization" in request.headers for request in pccs.requests)
    assert "wrong" not in str(failure.value)


@pytest.mark.slow
@pytest.mark.parametrize("dev", [False, True])
async def test_a_deployment_in_which_only_the_proxy_knows_any_name(tinyproxy, tmp_path, dev):
    deployment = Deployment(tmp_path)
    code = f"""
        import http.client, os
        for host in ({HOST!r}, "api.example.com"):
            connection = http.client.HTTPSConnection(host)
            connection.request("POST", "/v1/chat", headers={{"X-Api-Key": os.environ["KEY"]}})
            print(connection.getresponse().read().decode())
    """
    manifest = write_agent(
        deployment.owner / "agent",
        code,
        agent={"host_args": False},
        files_in_folder={"ca.pem": UPSTREAM_CA.certificate_pem},
        network=[{"host": host, "ca": "ca.pem"} for host in (HOST, "api.example.com")],
        secrets=[{"name": "key", "env": "KEY", "relay": {"host": HOST, "allow": ["POST /v1/*"]}}],
    )

    def with_a_broker(route):
        bundle = deployment.publish(manifest, "probe.bundle")
        deployment.as_owner("broker", "secret", "set", "probe/key", stdin=KEY)
        deployment.host_env["ENCLAVE_PROXY"] = tinyproxy.url()
        with deployment.serving("127.0.0.1:0", "--proxy", tinyproxy.url(), *route) as url:
            url = url.replace("127.0.0.1", "broker.test")
            deployment.enrol(url)
            done = deployment.as_host("run", bundle, "--broker", url, *route)
        log = (deployment.owner / "broker.log").read_text()
        assert "can read a password in --proxy" in log
        assert tinyproxy.password not in log
        return done

    def in_development(route):
        words = ["run", manifest, "--dev", "--proxy", tinyproxy.url(), *route]
        return enclave(*words, env={"KEY": KEY})

    # Two certificates: the agent trusts `ca` for the direct host alone, and the relay for its own.
    async with Upstream(HOST) as relayed, Upstream("api.example.com") as direct:
        route = ["--connect-to", f"{HOST}:443:moved.test:{relayed.port}"]
        route += ["--connect-to", f"api.example.com:443:moved.test:{direct.port}"]
        done = await asyncio.to_thread(in_development if dev else with_a_broker, route)
    assert succeed(done) == "fine\nfine\n"
    assert tinyproxy.password not in done.stderr
    assert [request.headers["X-Api-Key"] == KEY for request in relayed.seen] == [True]
    assert [request.headers["X-Api-Key"] == KEY for request in direct.seen] == [False]
    hosts = [line.split()[1].partition(":")[0] for line in tinyproxy.asked()]
    assert (hosts.count("moved.test"), "broker.test" in hosts) == (2, not dev)
